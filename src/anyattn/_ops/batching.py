"""A pass under vmap: as one pass with a larger batch where that means the same, and otherwise item by item."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._call import Spec, Tensors, join
from .._features import chains
from . import axes
from .operator import Kernel
from .passes import empty_outputs

_OLD_LEVELS = range(1, 64)


def vmap(apply: Kernel, size: int, dims: Sequence[int | None], spec: Spec, chain: str, tensors: Tensors) -> list[Any]:
    """`dims` are the mapped axes of the tensors. Each output has its own first."""
    mapped = [x if x is None or dim is None else x.movedim(dim, 0) for x, dim in zip(tensors, dims)]
    if not size:
        shaped = tuple(x if x is None or dim is None else x.sum(0) for x, dim in zip(mapped, dims))
        return [x if x is None else x.new_empty((0, *x.shape)) for x in empty_outputs(spec, chain, shaped)]

    def item(n: int) -> Tensors:
        return tuple(x if x is None or dim is None else x[n] for x, dim in zip(mapped, dims))

    call = join(item(0), spec)
    batch, outputs = call.q.shape[0], chains.output_roles(call, chain)
    roles = [*axes.roles(call), *chains.extra_roles(chain)]
    # Dropout and functions know their batch row, pages belong to no row, and packed sequences all have the same.
    knows_its_row = call.dropout or call.predicates or call.score
    joins = not (knows_its_row or call.q_packed or call.pages is not None or "sinks" in outputs)
    varying = {*outputs, *(role for role, dim in zip(roles, dims) if dim is not None)}
    joined: list[Any] = []
    for role, x, dim in zip(roles, mapped, dims):
        axis = axes.BY_ROLE[role].batch
        if x is None or not joins or (dim is None and axis is None):
            joined.append(x)
        elif axis is None:
            joins = False
        elif x.shape[axis] == 1 and role in ("bias", "alibi", "tensor") and role not in varying:
            joined.append(x)
        else:
            x = (x.expand(size, *x.shape) if dim is None else x).movedim(0, axis)
            # A broadcast row would be copied, as would a shared bias or mask, whose size is quadratic.
            joins = x.shape[axis + 1] == batch and (dim is not None or batch == 1 or role not in ("bias", "tensor"))
            x = x.flatten(axis, axis + 1) if joins else x
            joined.append(x.contiguous() if joins and x.dim() <= 2 else x)
    if not joins:
        found = [apply(spec, chain, tuple(map(_small_contiguous, item(n)))) for n in range(size)]
        return [None if parts[0] is None else torch.stack(parts) for parts in zip(*found)]
    found_at = [(x, role and axes.BY_ROLE[role].batch) for x, role in zip(apply(spec, chain, tuple(joined)), outputs)]
    return [x if x is None else x.unflatten(at, (size, batch)).movedim(at, 0) for x, at in found_at]


def old_level(tensors: Tensors) -> int:
    """Of the older vmap behind `is_grads_batched` and `vectorize`, which asks no Function for a rule. 0 if absent."""
    batched = [x for x in tensors if x is not None and not torch._C._has_storage(x) and _is_old_batched(x)]
    return next((level for level in _OLD_LEVELS for x in batched if len(_unbatched(x, level))), 0) if batched else 0


def old_vmap(apply: Kernel, level: int, spec: Spec, chain: str, tensors: Tensors) -> list[Any]:
    bare = [None if x is None else _unbatched(x, level) for x in tensors]
    dims = [0 if x is not None and len(x) else None for x in bare]
    size = max(len(x) for x in bare if x is not None)
    given = tuple(x if dim is None else mapped for x, mapped, dim in zip(tensors, bare, dims))
    found = vmap(apply, size, dims, spec, chain, given)
    return [x if x is None else torch._add_batch_dim(x.contiguous(), 0, level) for x in found]


def _is_old_batched(x: Tensor) -> bool:
    return " Batched" in str(torch._C._dispatch_keys(x))


def _unbatched(x: Tensor, level: int) -> Tensor:
    """With the axis of that level first. It is empty if the tensor has none."""
    return torch._remove_batch_dim(x, level, 0, 0)


def _small_contiguous(x: Tensor | None) -> Tensor | None:
    """As a `Call` has its lengths, slopes, sinks and seed."""
    return x.contiguous() if x is not None and x.dim() <= 2 else x
