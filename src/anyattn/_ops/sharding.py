"""A call on DTensors: each rank attends to its own batch rows and heads.

q's placements decide. Whatever else they split, such as the tokens, is gathered first. A plain tensor counts as the
same on every rank.
"""

from __future__ import annotations

import math
from typing import Any, Callable

from torch import Tensor

from .._call import NAMED, Call, Term, join, split
from .._features.arguments import is_distributed, plain
from .._features.dropout import salted
from .._score.programs import substituted, variable
from . import axes


def attend(call: Call, run: Callable[[Call], tuple[Tensor, Tensor | None]]) -> tuple[Tensor, Tensor | None]:
    from torch.distributed._tensor import DTensor, Partial, Replicate, Shard  # type: ignore[attr-defined]

    tensors, spec = split(call)
    given: list[Any] = [x for x in tensors if is_distributed(x)]
    mesh, (batch, rows, heads, _), kv_heads = given[0].device_mesh, call.q.shape, call.k.shape[2]
    everywhere = [Replicate()] * mesh.ndim

    def spread(x: Any) -> Any:
        return x if is_distributed(x) else DTensor.from_local(x, mesh, everywhere, run_check=False)

    cuts: list[str | None] = []  # what each dim of the mesh splits
    ways, own_rows, own_heads, shard = 1, (0, batch), (0, heads), 0
    for dim, placement in enumerate(spread(call.q).placements):
        axis, size, rank = placement.dim if type(placement) is Shard else None, mesh.size(dim), mesh.get_local_rank(dim)
        if axis == 0 and batch > 1:
            cuts.append("batch")
            own_rows, shard = _chunk(own_rows, size, rank), shard * size + rank
        elif axis == 2 and heads > 1 and heads % (ways * size) == 0:
            cuts.append("heads")
            ways, own_heads, shard = ways * size, _chunk(own_heads, size, rank), shard * size + rank
        else:
            cuts.append(None)

    def placements(along: axes.Axes, shape: Any) -> list[Any]:
        chosen = [along.batch if cut == "batch" else along.heads if cut == "heads" else None for cut in cuts]
        return [Replicate() if axis is None or shape[axis] == 1 else Shard(axis) for axis in chosen]

    def local(role: str, x: Any) -> Tensor:
        x, along = spread(x), axes.BY_ROLE[role]
        if role in ("k", "v"):
            along = along if call.pages is None else axes.Axes(None, along.heads)
            if kv_heads > 1 and kv_heads % ways:  # ranks that share a KV head each get a copy
                x = x.redistribute(mesh, placements(axes.Axes(along.batch), x.shape))
                x = x.unsqueeze(3).expand(-1, -1, -1, ways // math.gcd(kv_heads, ways), -1).flatten(2, 3)
        if role in ("selected", "k_scale", "v_scale") and x.shape[1] > 1 and kv_heads % ways:  # and of these
            x = x.redistribute(mesh, placements(axes.Axes(along.batch), x.shape))
            x = x.unsqueeze(2).expand(-1, -1, ways // math.gcd(kv_heads, ways), *x.shape[2:]).flatten(1, 2)
        wanted = placements(along, x.shape)
        gradients = [Partial() if cut and each.is_replicate() else each for cut, each in zip(cuts, wanted)]
        x = plain(role, x.redistribute(mesh, wanted).to_local(grad_placements=gradients if x.requires_grad else None))
        return x.contiguous() if x.dim() <= 2 else x

    def whole(x: Tensor, along: axes.Axes, shape: Any) -> Tensor:
        strides = tuple([math.prod(shape[n + 1 :]) for n in range(len(shape))])
        return DTensor.from_local(x, mesh, placements(along, shape), run_check=False, shape=shape, stride=strides)

    parts = [None if x is None else local(role, x) for role, x in zip(axes.roles(call), tensors)]
    if call.seed is not None:  # ranks with the same part must drop the same weights, and no others
        seed = DTensor.from_local(call.seed, mesh, everywhere, run_check=True).to_local()
        parts[Call._fields.index("seed")] = salted(seed, shard)
    own = join(parts, spec)
    first = own_rows[0], own_heads[0]
    terms = tuple([_from(term, *first) if term.kind == "predicate" else term for term in own.terms])
    own = Call._make((*parts[:NAMED], terms, own.score and _from(own.score, *first), *spec[2:]))
    out, lse = run(own)
    out = whole(out, axes.BY_ROLE["out"], (batch, rows, heads, call.v.shape[3]))
    return out, None if lse is None else whole(lse, axes.Axes(0, 1), (batch, heads, rows))


def _chunk(span: tuple[int, int], parts: int, n: int) -> tuple[int, int]:
    """Part n of a range, as `torch.chunk` cuts it."""
    start, stop = span
    step = (stop - start + parts - 1) // parts
    return min(start + n * step, stop), min(start + (n + 1) * step, stop)


def _from(term: Term, row: int, head: int) -> Term:
    """For a call that starts at this batch row and head."""
    shifts = {"batch": row, "sequence": row, "head": head}
    return substituted(term, {name: variable(name) + shift for name, shift in shifts.items()})
