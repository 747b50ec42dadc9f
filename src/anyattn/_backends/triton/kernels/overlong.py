"""Both passes for sequences that are longer than the hint `max_kv_len`, and so do not fit the slabs.

These kernels need no scratch memory, because each slice of a result recomputes its scores. That is slow, but usually
they find no such sequence and return at once.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ...._device import describe
from ..arguments import Job
from ..launch import launch
from ..records import Dims, Inputs, Output, Parameters, PerToken, Planes, RowFacts, Tiles
from ..tile.mask import Place, place
from ..tile.memory import load, store, streamed
from ..tile.products import add_weighted, scaled, zeros
from ..tile.ranges import band_keys, band_queries
from ..tile.scores import scores
from ..tile.sequence import Sequence, extent, find_tile, locate, row_address
from ..tile.softmax import (
    absorb,
    begin,
    conclude,
    gained,
    gradient,
    rebuild,
    recentred,
    row_term,
    row_terms,
    store_pair,
    surviving,
)

_BLOCK, _SLICE = 32, 32


@triton.jit
def _items(params: Parameters, max_len: tl.tensor, items: tl.tensor) -> tl.tensor:
    """`items`, or none if no sequence is too long."""
    longest = max_len
    for first in range(0, params.kv.sequences, 512):
        numbers = tl.minimum(first + tl.arange(0, 512), params.kv.sequences - 1)
        longest = tl.maximum(longest, tl.max(extent(params.kv, numbers).length + numbers * 0, 0))
    return tl.where(longest > max_len, items, 0)


@triton.jit
def _scores(x: Inputs, params: Parameters, seq: Sequence, at: Place, spec: tl.constexpr) -> tl.tuple:
    queries, keys = (x.q, None, seq.q, at.head, at.top), (x.k, None, seq.kv, at.head // params.group, at.left)
    return scores(streamed(queries, keys, spec.k_dims, spec), None, params, seq, at, spec)


@triton.jit
def _rebuilt(x: Inputs, terms: PerToken, params: Parameters, seq: Sequence, at: Place, spec: tl.constexpr) -> tl.tuple:
    """A tile of P after dropout, and of dS."""
    masked, derivative = _scores(x, params, seq, at, spec)
    d_out, values = (x.d_out, None, seq.q, at.head, at.top), (x.v, None, seq.kv, at.head // params.group, at.left)
    shift, log2_sum, delta = row_terms(terms, seq, at.head, at.top, spec)
    weights = rebuild(masked, shift, log2_sum, params, spec)
    d_scores = gradient(weights * derivative, streamed(d_out, values, spec.v_dims, spec), delta, params, seq, at)
    return surviving(weights, params, seq, at), d_scores


@triton.jit
def overlong_forward(
    x: Inputs, out: Output, stats: Planes, params: Parameters, max_len: tl.tensor, slots: tl.tensor, spec: tl.constexpr
) -> None:
    block: tl.constexpr = spec.block_q
    for item in range(tl.program_id(0), _items(params, max_len, slots * params.heads), tl.num_programs(0)):
        number, tile = find_tile(params.q, item // params.heads, block)
        seq, head, top = locate(params, number), item % params.heads, tile * block
        if (seq.kv.length > max_len) & (top < seq.q.length):
            i = top + tl.arange(0, block)
            start, stop = band_keys(seq, top, block)
            for feature in range(0, spec.v_dims.dim, spec.v_dims.main):
                state = begin(block, spec.v_dims)
                for left in range(start // block * block, stop, block):
                    at = place(head, top, left, left >= 0, spec)
                    values = load(x.v, None, seq.kv, head // params.group, left, block, feature, spec.v_dims, spec)
                    state = absorb(state, _scores(x, params, seq, at, spec)[0], values, params, seq, at, spec)
                factor, shift, log_sum = conclude(state.row_max, state.row_sum, params, head)
                total = scaled(state.total, gained(factor, params, seq, head, spec))
                store(out, seq.q, head, i, feature, total, spec.v_dims)
                store_pair(stats, row_address(params, seq, head, i), i < seq.q.length, shift, log_sum)


@triton.jit
def overlong_queries(
    x: Inputs,
    terms: PerToken,
    centres: tl.tensor,
    dq: Output,
    params: Parameters,
    max_len: tl.tensor,
    slots: tl.tensor,
    spec: tl.constexpr,
) -> None:
    block: tl.constexpr = spec.block_q
    for item in range(tl.program_id(0), _items(params, max_len, slots * params.heads), tl.num_programs(0)):
        number, tile = find_tile(params.q, item // params.heads, block)
        seq, head, top = locate(params, number), item % params.heads, tile * block
        if (seq.kv.length > max_len) & (top < seq.q.length):
            start, stop = band_keys(seq, top, block)
            for feature in range(0, spec.k_dims.dim, spec.k_dims.main):
                total = zeros(block, spec.k_dims)
                excess = -row_term(terms, None, 3, seq, head, top, spec)
                for left in range(start // block * block, stop, block):
                    d_scores = _rebuilt(x, terms, params, seq, place(head, top, left, left >= 0, spec), spec)[1]
                    keys = load(x.k, None, seq.kv, head // params.group, left, block, feature, spec.k_dims, spec)
                    total = add_weighted(total, d_scores, keys, spec.k_dims, spec)
                    excess += tl.sum(d_scores, 1)
                if centres is not None:
                    total = recentred(total, excess, centres, params, seq, head, feature, spec.k_dims)
                store(
                    dq, seq.q, head, top + tl.arange(0, block), feature, scaled(total, params.slope_factor), spec.k_dims
                )


@triton.jit
def overlong_keys(
    x: Inputs,
    terms: PerToken,
    dk: Output,
    dv: Output,
    params: Parameters,
    max_len: tl.tensor,
    slots: tl.tensor,
    spec: tl.constexpr,
) -> None:
    block: tl.constexpr = spec.block_q
    gain = 1.0 if params.dropout is None else params.dropout.gain
    for item in range(tl.program_id(0), _items(params, max_len, slots * dk.heads), tl.num_programs(0)):
        number, tile = find_tile(params.kv, item // dk.heads, block)
        seq, kv_head, left = locate(params, number), item % dk.heads, tile * block
        if (seq.kv.length > max_len) & (left < seq.kv.length):
            j = left + tl.arange(0, block)
            start, stop = band_queries(seq, left, block)
            for n in range(max(spec.k_dims.slices, spec.v_dims.slices)):
                k_feature = n % spec.k_dims.slices * spec.k_dims.main
                v_feature = n % spec.v_dims.slices * spec.v_dims.main
                k_total, v_total = zeros(block, spec.k_dims), zeros(block, spec.v_dims)
                for head in range(kv_head * params.group, (kv_head + 1) * params.group):
                    for top in range(start // block * block, tl.where(start < stop, stop, 0), block):
                        at = place(head + kv_head * 0, top + tile * 0, left, left >= 0, spec)
                        weights, d_scores = _rebuilt(x, terms, params, seq, at, spec)
                        queries = load(x.q, None, seq.q, at.head, at.top, block, k_feature, spec.k_dims, spec)
                        k_total = add_weighted(k_total, d_scores.T, queries, spec.k_dims, spec)
                        d_out = load(x.d_out, None, seq.q, at.head, at.top, block, v_feature, spec.v_dims, spec)
                        v_total = add_weighted(v_total, weights.T, d_out, spec.v_dims, spec)
                store(dk, seq.kv, kv_head, j, k_feature, scaled(k_total, params.slope_factor), spec.k_dims)
                store(dv, seq.kv, kv_head, j, v_feature, scaled(v_total, gain), spec.v_dims)


def forward(job: Job, max_len: int, x: Inputs, out: Output, stats: Planes) -> None:
    """Runs after the slabs, which have covered the sequences of up to `max_len` keys."""
    if max_len < job.params.kv.size:
        arguments = (x, out, stats, job.params, max_len, job.params.q.slots(_BLOCK))
        launch(overlong_forward, job.recorder, _programs(job), (_tiles(job), job.traits), *arguments)


def backward(job: Job, max_len: int, x: Inputs, rows: RowFacts, outs: tuple[Output, ...]) -> None:
    if max_len < (params := job.params).kv.size:
        facts, programs = (_tiles(job), job.traits), _programs(job)
        arguments = (x, rows.terms, rows.centres, outs[0], params, max_len, params.q.slots(_BLOCK))
        launch(overlong_queries, job.recorder, programs, facts, *arguments)
        arguments = (x, rows.terms, outs[1], outs[2], params, max_len, params.kv.slots(_BLOCK))
        launch(overlong_keys, job.recorder, programs, facts, *arguments)


def _tiles(job: Job) -> Tiles:
    return Tiles(_BLOCK, _BLOCK, Dims(job.call.k.shape[3], _SLICE), Dims(job.call.v.shape[3], _SLICE), 4, 1)


def _programs(job: Job) -> int:
    return 4 * describe(job.recorder.device).processors
