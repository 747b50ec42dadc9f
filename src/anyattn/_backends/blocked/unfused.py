"""Both passes from matrix products and a softmax, strip by strip. The query heads of one KV head share a product."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._call import stats_dtype
from ..._features import dropout
from ..._features.statistics import add_sinks
from .. import scratch
from .chain_rule import through_score
from .groups import Given, Group
from .strips import Chunk, Strip, chunks, reach, strips

_BYTES_A_SCORE = 40  # in the worst case: float64 scores, weights and gradients beside a dropout hash
_CPU_SCORES_A_THREAD = 1 << 19  # 2 MiB of float32, which stays in the cache between operations
_FLOAT16_ROOM = 60000.0
_BETA = int(torch.__version__ < "2.1")  # at 0, torch 2.0's baddbmm multiplies unwritten memory by it


def forward(group: Group, operands: torch.dtype) -> tuple[Tensor, Tensor]:
    """The output `[members, heads, q_len, value_dim]` and its statistics, sinks aside."""
    call, (members, heads, q_len, _), wide = group.call, group.q.shape, stats_dtype(group.q.dtype)
    is_final = call.sinks is None and not call.scales_v
    out = group.q.new_zeros((members, q_len, heads, group.v.shape[3]), dtype=None if is_final else wide)
    out, stats = out.transpose(1, 2), group.q.new_zeros((2, members, heads, q_len), dtype=wide)
    stats[1] = -torch.inf
    operands = _without_overflow(operands, (group.q, group.k, call.scale))
    for strip, q, k, v in _work(group, operands):
        weights, strip_stats, _ = _softmax(strip, q, k)
        if call.dropout:
            weights.masked_fill_(strip.dropped(), 0)
        part = _product(_folded(weights, k), v, dropout.keep_scale(call.dropout)).view(*weights.shape[:3], -1)
        out[strip.queries] = part.masked_fill_(strip_stats[1, ..., None] == -torch.inf, 0)
        stats[(slice(None), *strip.queries)] = strip_stats
    return out, stats


def backward(
    group: Group, given: Given, operands: torch.dtype, delta: Tensor | None, *learned: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv. It adds to the gradients `learned`, of the bias and the captured tensors, and refines
    `delta`, which a partial result needs.

    A strip holds whole rows, so it takes delta from its own weights and not from the rounded output. Each row of dS
    then sums to what it should, and an offset common to the keys cannot leak into dq.
    """
    call, wide, boost = group.call, stats_dtype(group.q.dtype), dropout.keep_scale(group.call.dropout)
    dq = torch.zeros_like(group.q)
    dk, dv = (tensor.new_zeros(tensor.shape, dtype=wide) for tensor in (group.k, group.v))
    operands = wide if call.score is not None and operands == torch.float16 else operands  # its slope has no bound
    operands = _without_overflow(operands, (group.q, group.k, call.scale), (given.d_out, group.v, 2 * boost))
    for strip, q, k, v in _work(group, operands):
        weights, stats, scaled = _softmax(strip, q, k)
        empty = stats[1, ..., None] == -torch.inf
        d_out = given.d_out[strip.queries].to(wide).masked_fill(empty, 0)
        share = _share(strip, stats, given)
        d_out = _folded(d_out if share is None else d_out * share, k)
        d_scores = _product(d_out, v.mT, boost).to(wide).view_as(weights)
        dropped = strip.dropped() if call.dropout else None
        if dropped is not None:
            d_scores.masked_fill_(dropped, 0)
        d_scores *= weights
        if given.partial:
            assert delta is not None
            row_delta = delta[strip.queries]
        else:
            row_delta = d_scores.sum(-1) if given.d_lse is None else d_scores.sum(-1) - given.d_lse[strip.queries]
            if delta is not None:
                delta[strip.queries] = row_delta
        row_delta = row_delta[..., None].masked_fill(empty, 0)
        d_scores.addcmul_(weights, row_delta if share is None else row_delta * share, value=-1)
        if dropped is not None:
            weights.masked_fill_(dropped, 0)
        dv[strip.keys] += _product(_folded(weights, k).mT, d_out, boost).unflatten(0, (weights.shape[0], -1))
        if group.rules.changes_scores:
            d_scores = through_score(strip, scaled, d_scores, *learned)
        d_scores = _folded(d_scores, k)
        dq[strip.queries] = _product(d_scores, k, call.scale).view(*weights.shape[:3], -1)
        dk[strip.keys] += _product(d_scores.mT, q, call.scale).unflatten(0, (weights.shape[0], -1))
    return dq, dk, dv


def _work(group: Group, operands: torch.dtype) -> Iterator[tuple[Strip, Tensor, Tensor, Tensor]]:
    """Each strip with its q, k and v as batches of matrices, one for each member and KV head."""
    (_, kv_heads, kv_len, dim), device = group.k.shape, group.q.device
    share, most = group.q.shape[1] // kv_heads, scratch.cap(device) // (_BYTES_A_SCORE + 2 * group.rules.bytes_a_score)
    on_cpu = device.type == "cpu"
    rows = min(group.q.shape[2], max(32, 256 // share) if on_cpu else max(128, 1024 // share))
    rows = max(1, min(rows, most // (share * reach(group, rows))))
    if on_cpu:
        most = min(most, _CPU_SCORES_A_THREAD * torch.get_num_threads())
    pairs = max(1, most // (share * rows * (reach(group, rows) + dim) + kv_len * dim // 4))
    for chunk in chunks(group, max(1, pairs // kv_heads), pairs):
        k, v = (_matrices(tensor, chunk, operands) for tensor in (group.k, group.v))
        for strip in strips(group, chunk, rows):
            yield strip, _folded(group.q[strip.queries], k), k[:, strip.columns], v[:, strip.columns]


def _matrices(tensor: Tensor, chunk: Chunk, dtype: torch.dtype) -> Tensor:
    return tensor[chunk.members, chunk.kv_heads].to(dtype, memory_format=torch.contiguous_format).flatten(0, 1)


def _folded(tensor: Tensor, k: Tensor) -> Tensor:
    """`[members, heads, rows, n]` as a left operand for k."""
    return tensor.to(k.dtype).reshape(k.shape[0], -1, tensor.shape[3])


def _product(left: Tensor, right: Tensor, factor: float) -> Tensor:
    if factor == 0:  # baddbmm would leave its result unwritten
        return torch.bmm(left, right).zero_()
    return torch.bmm(left, right) if factor == 1 else left.new_zeros(()).baddbmm(left, right, beta=_BETA, alpha=factor)


def _softmax(strip: Strip, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weights `[members, heads, rows, columns]`, their statistics, and `scale * q.k` if a step changes that.

    A row that sees no key gets finite weights that mean nothing.
    """
    call, wide = strip.group.call, stats_dtype(q.dtype)
    scores = _product(q, k.mT, call.scale)
    if scores.dtype != wide:
        # A 16-bit product rounds its float32 sums. A second one, less the first, returns what was rounded away.
        scores = scores.to(wide).add_(scores.baddbmm_(q, k.mT, beta=-1, alpha=call.scale))
    scaled = scores = scores.view(*(part.stop - part.start for part in strip.queries), -1)
    if strip.group.rules.changes_scores:
        (scores,) = strip.evaluate([strip.group.rules.score], wide, score=scaled)
        if strip.group.call.score is not None:  # it may give back its argument, or something smaller
            scores = scores.expand_as(scaled).clone(memory_format=torch.contiguous_format)
    for columns, hidden in strip.hidden():
        scores[..., columns].masked_fill_(hidden, -torch.inf)
    shift = scores.amax(-1)
    empty = shift == -torch.inf
    scores[..., 0].masked_fill_(empty, 0)
    weights = scores.softmax(-1)
    log_sum = weights.amax(-1).log_().neg_()  # the largest weight is 1 / sum
    return weights, torch.stack((shift.masked_fill_(empty, 0), log_sum.masked_fill_(empty, -torch.inf))), scaled


def _share(strip: Strip, stats: Tensor, given: Given) -> Tensor | None:
    """The part of each row's probability that falls on the strip's keys, where that is not all of it."""
    if given.partial:
        apart = stats - given.stats[(slice(None), *strip.queries)]
        return apart.sum(0).clamp(max=0).exp().masked_fill(stats[1] == -torch.inf, 0)[..., None]
    sinks = strip.group.call.sinks
    return None if sinks is None else add_sinks(stats, sinks[strip.chunk.heads])[1][..., None]


def _without_overflow(operands: torch.dtype, *products: tuple[Tensor, Tensor, float]) -> torch.dtype:
    """float32 in place of float16, if any of these scaled products of rows could leave its range."""
    if operands != torch.float16:
        return operands
    for left, right, factor in products:
        if left.numel() and right.numel():
            lengths = [float(torch.linalg.vector_norm(t, dim=-1, dtype=torch.float32).max()) for t in (left, right)]
            if not lengths[0] * lengths[1] * abs(factor) < _FLOAT16_ROOM:
                return torch.float32
    return operands
