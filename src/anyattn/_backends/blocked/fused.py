"""A group on torch's own fused kernel. Either pass returns None for input on which that kernel is not exact.

The kernel hides NaN as zeros, mishandles a scale that is not positive, and keeps one LSE, which loses the normaliser
at huge logits. It knows top-left causality; any other mask reaches it strip by strip, as an additive one.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._call import stats_dtype
from ..._problem import Feature, Problem, Stage
from .. import scratch
from . import torch_kernels
from .groups import Given, Group
from .strips import Strip, chunks, reach, strips

_LARGEST_LSE = 256.0  # up to here, rounding the LSE moves a weight by less than 8e-6
_SILENCING_LSE = 1e30  # makes every weight of a row zero
_LEARNING = {Feature.BIAS_GRAD, Feature.SCORE_GRAD}
_BYTES_A_SCORE = 24  # the additive mask, its copy for grouped heads, and what it is made from


def takes(problem: Problem, stage: Stage) -> bool:
    backward = stage is Stage.BACKWARD
    # On real activations, the CPU kernel's 16-bit gradients have up to 4 times plain attention's error.
    if backward and problem.device.kind == "cpu" and problem.dtype in (torch.float16, torch.bfloat16):
        return False
    return torch_kernels.takes(problem, backward) and not (backward and problem.features & _LEARNING)


def forward(group: Group, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    if not _fits(group, dtype):
        return None
    q, k, v = (x if x.dtype is dtype else x.to(dtype) for x in (group.q, group.k, group.v))
    if (causal := _as_one_launch(group)) is not None:
        out, lse = torch_kernels.forward(q, k, v, None, causal, group.call.scale)
        stats = torch.stack((lse, torch.zeros_like(lse)))
    elif (found := _forward_in_strips(group, q, k, v)) is not None:
        out, stats = found
        lse = stats[0]
    else:
        return None
    if not (q.is_cpu and causal is False and k.shape[2] >= torch_kernels.CPU_KEYS_THAT_SHOW_NAN):
        lse = lse + _nan_unless_finite(group.q, group.k)  # so that a GPU is waited for once
    return (out, stats) if _moderate(lse) else None


def _forward_in_strips(group: Group, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor] | None:
    out = stats = None
    for strip in _strips(group):
        if (additive := _additive(strip, q.dtype)) is None:
            return None
        (mask, empty), rows, keys = additive, strip.queries, strip.keys
        part, lse = torch_kernels.forward(q[rows], k[keys], v[keys], mask, False, group.call.scale)
        part_stats = torch.stack((lse, torch.zeros_like(lse)))
        if empty is not None:
            part.masked_fill_(empty[..., None], 0)
            part_stats[0].masked_fill_(empty, 0)
            part_stats[1].masked_fill_(empty, -torch.inf)
        if strip.is_whole:
            return part, part_stats
        if out is None or stats is None:
            out = q.new_zeros((q.shape[0], q.shape[2], q.shape[1], v.shape[3])).transpose(1, 2)
            stats = lse.new_zeros((2, *q.shape[:3]))
            stats[1] = -torch.inf
        out[rows], stats[(slice(None), *rows)] = part, part_stats
    return None if out is None or stats is None else (out, stats)


def backward(group: Group, given: Given, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor] | None:
    lse, unused = given.stats.sum(0), given.stats[1] == -torch.inf
    # With one key dS is exactly zero. The kernel leaves a rounding in each row, and dk would sum them all.
    if given.d_lse is not None or group.k.shape[2] == 1:
        return None
    if not _fits(group, dtype) or not _moderate(lse.masked_fill(unused, 0)):
        return None
    q, k, v, out, d_out = (tensor.to(dtype) for tensor in (group.q, group.k, group.v, given.out, given.d_out))
    call, scale = group.call, group.call.scale
    # The rounded output leaves each row of dS with a sum that is not quite zero, and in dq that multiplies the mean
    # key. Moving all keys by one vector changes only the LSE, unless there is a sink. Keys that a mask hides may hold
    # anything, so they would spoil the mean.
    movable = call.sinks is None and call.bias is None and call.score is None and not call.masks and not call.predicates
    if (movable or given.out.element_size() == 2) and not given.partial and (offset := _key_offset(k)) is not None:
        if not movable:
            return None
        k = k - offset
        along = q.unflatten(1, (k.shape[1], -1)).to(lse.dtype) * offset[:, :, None]
        lse = lse - scale * along.sum(-1).flatten(1, 2)
    if (causal := _as_one_launch(group)) is not None:
        return torch_kernels.backward(q, k, v, None, causal, scale, out, lse, d_out)
    sums = None
    for strip in _strips(group):
        if (additive := _additive(strip, dtype)) is None:
            return None
        (mask, empty), rows, keys = additive, strip.queries, strip.keys
        strip_lse, strip_d_out = lse[rows], d_out[rows]
        if empty is not None:
            strip_lse = strip_lse.masked_fill(empty, _SILENCING_LSE)
            strip_d_out = strip_d_out.masked_fill(empty[..., None], 0)
        parts = torch_kernels.backward(q[rows], k[keys], v[keys], mask, False, scale, out[rows], strip_lse, strip_d_out)
        if strip.is_whole:
            return parts
        dq, dk, dv = sums = sums or (torch.zeros_like(q), lse.new_zeros(k.shape), lse.new_zeros(v.shape))
        dq[rows] = parts[0]
        dk[keys] += parts[1]
        dv[keys] += parts[2]
    return sums


def _fits(group: Group, dtype: torch.dtype) -> bool:
    call = group.call
    exact_terms = group.q.is_cpu or (
        call.alibi is call.score is None and (call.bias is None or call.bias.dtype == dtype)
    )
    exact_terms = exact_terms and group.rules.only_adds
    return call.scale > 0 and group.k.shape[2] > 0 and exact_terms and torch_kernels.fits(group.q, group.k)


def _nan_unless_finite(q: Tensor, k: Tensor) -> Tensor:
    """Otherwise zero."""
    # A float16 sum could overflow. The others may too, but only from values that no kernel here should be given.
    dtype = torch.float32 if q.dtype == torch.float16 else None
    return (q.sum(dtype=dtype) + k.sum(dtype=dtype)) * 0


def _moderate(lse: Tensor) -> bool:
    return float(torch.linalg.vector_norm(lse, torch.inf)) <= _LARGEST_LSE


def _key_offset(k: Tensor) -> Tensor | None:
    """The mean key, in the features where it stands out from the spread of the keys; None if there are none."""
    sample = k[:, :, :: 1 + k.shape[2] // 256].to(stats_dtype(k.dtype))
    mean = sample.mean(2, keepdim=True)
    large = (
        mean.square() * sample.shape[2] > (sample - mean).square().mean(2, keepdim=True) * 25
    )  # five standard errors
    return (mean * large).to(k.dtype) if large.any() else None


def _as_one_launch(group: Group) -> bool | None:
    """The kernel's causal flag, if the group needs no other mask."""
    call, low, high = group.call, group.low, group.high
    if call.terms or group.intervals is not None or group.rules.changes_scores:
        return None
    if low > 1 - group.q.shape[2]:
        return None
    return False if high >= group.k.shape[2] - 1 else True if high == 0 else None


def _strips(group: Group) -> Iterator[Strip]:
    """Only the mask takes memory, so a strip spans all the members and heads that share one."""
    call, (members, kv_heads) = group.call, group.k.shape[:2]
    share, most = (
        group.q.shape[1] // kv_heads,
        scratch.cap(group.q.device) // (_BYTES_A_SCORE + group.rules.bytes_a_score),
    )
    tensors = [tensor for tensor in (call.bias, *(mask.tensors[0] for mask in call.masks)) if tensor is not None]
    anywhere = bool(call.predicates) or call.alibi is not None or call.score is not None
    by_head = anywhere or any(tensor.shape[1] > 1 for tensor in tensors)
    gathered = isinstance(group.numbers, Tensor)
    by_member = by_head or group.intervals is not None or any(gathered or tensor.shape[0] > 1 for tensor in tensors)
    rows = min(group.q.shape[2], max(64, 256 // share) if group.q.is_cpu else 1024)
    rows = max(1, min(rows, most // (share * reach(group, rows))))
    masks = max(1, most // (share * rows * reach(group, rows)))
    if by_member:
        members = max(1, masks // kv_heads) if by_head else masks
    for chunk in chunks(group, members, masks if by_head else kv_heads):
        yield from strips(group, chunk, rows)


def _additive(strip: Strip, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None] | None:
    """The strip's mask at rank 4, and the rows that see no key. Those are left open, or they would come back as NaN.

    None if a row's largest term is NaN or huge: the kernel may turn that row into zeros with a harmless LSE.
    """
    dtype = stats_dtype(dtype) if strip.group.q.is_cpu else dtype
    rules, hidden = strip.group.rules, list(strip.hidden())
    terms = []
    if rules.changes_scores:
        terms = strip.evaluate([rules.score], dtype, score=strip.group.q.new_zeros((), dtype=dtype))
    if not terms and not hidden:
        return None, None
    i, j = strip.indices()
    shape = [1, 1, len(i), len(j)]
    for part in (*terms, *(part for _, part in hidden)):
        for axis in range(-part.dim(), -2):
            shape[axis] = max(shape[axis], part.shape[axis])
    mask = i.new_zeros(shape, dtype=dtype)
    for term in terms:
        mask += term
    for columns, part in hidden:
        mask[..., columns].masked_fill_(part, -torch.inf)
    if not (terms or strip.group.call.terms or strip.group.intervals is not None):
        return mask, None  # under a band alone, every row of a strip sees a key
    top = mask.amax(-1)
    empty = top == -torch.inf
    if terms and not _moderate(top.masked_fill(empty, 0)):
        return None
    if not empty.any():
        return mask, None
    return mask.masked_fill_(empty[..., None], 0), empty
