"""The gradient of the bias: a program owns one stored tile of it, and sums dS over all that the bias broadcasts to.

Recomputing dS costs two matrix products. In return the sum is deterministic and in float32, and dS is never stored.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...._device import describe
from .. import descriptors
from ..arguments import Job
from ..launch import launch
from ..records import Aligned, Inputs, Parameters, PerToken, Tiles
from ..tile.mask import place, visible
from ..tile.memory import streamed_pair
from ..tile.ranges import is_whole
from ..tile.scores import scores
from ..tile.sequence import Sequence, locate, sequence_at
from ..tile.softmax import gradient, rebuild, row_terms

_WAVES = 8  # of programs


class Target(NamedTuple):
    """A contiguous [batches, heads, rows, columns]. Its batch rows take turns at those of the call."""

    data: Aligned
    batches: int
    heads: int


class _Summing(NamedTuple):
    over_rows: bool


@triton.jit
def _any_visible(
    params: Parameters, seq: Sequence, head: tl.tensor, i: tl.tensor, j: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Whether any score is visible in the tile that starts at (i, j). It may start before the sequence."""
    some = (i + spec.block_q > 0) & (i < seq.q.length) & (j + spec.block_kv > 0) & (j < seq.kv.length)
    some &= (seq.q.length > 0) & (seq.kv.length > 0)
    some &= (j + spec.block_kv - 1 - i >= seq.low) & (j - i - spec.block_q + 1 <= seq.high)
    if params.masks is not None or params.intervals is not None or spec.has_predicate:  # noqa: SIM102 (at compile time)
        if some:
            shown = visible(params, seq, place(head, i, j, some, spec), spec)
            some = tl.max(shown.to(tl.int32)) > 0
    return some


@triton.jit
def bias_gradient(
    x: Inputs,
    q_tma: tl.tensor,
    k_tma: tl.tensor,
    v_tma: tl.tensor,
    d_out_tma: tl.tensor,
    terms: PerToken,
    target: Target,
    params: Parameters,
    spec: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(params.kv.size, spec.block_kv)
    row_tiles = 1 if spec.over_rows else tl.cdiv(params.q.size, spec.block_q)
    column = tl.program_id(0) % column_tiles * spec.block_kv
    row = tl.program_id(0) // column_tiles % row_tiles * spec.block_q
    owner = tl.program_id(0) // column_tiles // row_tiles
    if params.kv.offsets is not None:
        first = sequence_at(params.kv, column)
        count = sequence_at(params.kv, column + spec.block_kv - 1) + 1 - first
    else:
        first = owner // target.heads
        count = tl.cdiv(params.q.sequences - first, target.batches)
    heads = params.heads // target.heads
    total = tl.zeros((spec.block_q, spec.block_kv), tl.float32)
    for n in range(count * heads):
        seq = locate(params, first + n // heads * target.batches)
        head = owner % target.heads + n % heads
        top = row * 0 if spec.over_rows else row - seq.q.start
        left = column if spec.bias_layout == "vectors" else column - seq.kv.start
        for at in range(top, seq.q.length if spec.over_rows else top + 1, spec.block_q):
            if _any_visible(params, seq, head, at, left, spec):
                queries = (x.q, q_tma, seq.q, head, at)
                keys = (x.k, k_tma, seq.kv, head // params.group, left)
                values = (x.v, v_tma, seq.kv, head // params.group, left)
                products, d_weights = streamed_pair(queries, keys, (x.d_out, d_out_tma, seq.q, head, at), values, spec)
                shift, log2_sum, delta = row_terms(terms, seq, head, at, spec)
                plain: tl.constexpr = params.masks is None and params.intervals is None and not spec.has_predicate
                whole = is_whole(seq, at, left, spec.block_q, spec.block_kv) & (at >= 0) & (left >= 0) & plain
                here = place(head, at, left, ~whole, spec)
                weights = rebuild(scores(products, None, params, seq, here, spec)[0], shift, log2_sum, params, spec)
                d_scores = gradient(weights, d_weights, delta, params, seq, here)
                # Tokens before a sequence hold anything.
                total += tl.where((here.i >= 0) & (here.j >= 0), d_scores, 0.0)
    columns = column + tl.arange(0, spec.block_kv)
    if spec.over_rows:
        sums = tl.sum(total, 0)
        tl.store(target.data + owner.to(tl.int64) * params.kv.size + columns, sums, mask=columns < params.kv.size)
    else:
        stored = (row + tl.arange(0, spec.block_q))[:, None]
        starts = (owner.to(tl.int64) * params.q.size + stored) * params.kv.size
        result = total.to(target.data.dtype.element_ty)
        if (params.kv.size % 8 == 0) & (column + spec.block_kv <= params.kv.size):
            tl.store(target.data + starts // 8 * 8 + columns[None, :], result, mask=stored < params.q.size)
        else:
            real = (stored < params.q.size) & (columns < params.kv.size)[None, :]
            tl.store(target.data + starts + columns[None, :], result, mask=real)


def run(job: Job, tiles: Tiles, x: Inputs, terms: PerToken, bias: Tensor) -> Tensor:
    """The gradient, shaped like the bias, or float32 parts of it that are still to be summed over batch and heads."""
    params, batch = job.params, job.call.q.shape[0]
    over_rows = bias.shape[2] == 1
    tile_count = -(-bias.shape[2] // tiles.block_q) * -(-params.kv.size // tiles.block_kv)
    parts = min(batch, _WAVES * describe(job.recorder.device).processors // (bias.shape[1] * tile_count))
    if over_rows:  # a sum for each batch row and head keeps the card busy, and is linear in length
        found = job.recorder.buffer((batch, params.heads, 1, params.kv.size))
    elif parts > bias.shape[0]:  # a small bias has too few tiles
        found = job.recorder.buffer((parts, *bias.shape[1:]))
    else:
        found = job.recorder.buffer(bias.shape, bias.dtype)
    programs = found.shape[0] * found.shape[1] * tile_count
    fetchers = (
        descriptors.of_rows(x.q, tiles, tiles.block_q, tiles.k_dims),
        descriptors.of_rows(x.k, tiles, tiles.block_kv, tiles.k_dims),
        descriptors.of_rows(x.v, tiles, tiles.block_kv, tiles.v_dims),
        descriptors.of_rows(x.d_out, tiles, tiles.block_q, tiles.v_dims),
    )
    arguments = (x, *fetchers, terms, Target(found, *found.shape[:2]), params)
    launch(bias_gradient, job.recorder, programs, (tiles, job.traits, _Summing(over_rows)), *arguments)
    return found
