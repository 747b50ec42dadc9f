"""The forward pass for decoding. A sequence's keys are split into shares, and a program takes one share of one KV head.

A tile's rows are the pairs of a query and a query head that read this KV head, so the cache is read once. With several
shares, each stores its unnormalised output, maximum and sum, and `merge_shares` finishes the softmax.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ...._call import INVARIANT_SHARES
from ...._device import describe
from ... import scratch
from ..arguments import Job
from ..launch import launch
from ..records import Operand, Output, Parameters, Planes, Tiles
from ..tile.mask import Place, key_interval
from ..tile.memory import load, load_rows, read, store
from ..tile.operations import LOG2E
from ..tile.products import inner, scaled
from ..tile.ranges import covering
from ..tile.scores import INF, scores
from ..tile.sequence import locate, row_address
from ..tile.softmax import absorb, begin, conclude, gained, store_pair

_LEAST_TILES = 4  # in a share
_SMALL_TILES = 32 * 1024  # bytes of a step's keys and values


class _Merging(NamedTuple):
    dim: int
    width: int = 128
    chunk: int = 16
    warps: int = 1
    stages: int = 1


@triton.jit
def attention_decode(
    q: Operand,
    k: Operand,
    v: Operand,
    out: Output,
    stats: Planes,
    totals: Output,
    sums: Planes,
    params: Parameters,
    row_tiles: tl.tensor,
    shares: tl.tensor,
    spec: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) // row_tiles % k.heads
    rest = tl.program_id(0) // row_tiles // k.heads
    share = rest % shares
    seq = locate(params, rest // shares)
    # This loop runs once, unless the hint `max_q_len` was too small.
    for tile in range(tl.program_id(0) % row_tiles, tl.cdiv(seq.q.length * params.group, spec.block_q), row_tiles):
        pair = tile * spec.block_q + tl.arange(0, spec.block_q)
        i = pair // params.group
        head = kv_head * params.group + pair % params.group
        queries = load_rows(q, None, seq.q, head, tile * 0, i, i < seq.q.length, 0, spec.k_dims, spec)
        starts, stops = key_interval(params, seq, i)
        start = tl.min(tl.where(starts < stops, starts, seq.kv.length), 0)
        first, end = covering(start, tl.max(tl.where(starts < stops, stops, 0), 0), spec.block_kv)
        each = tl.cdiv(end - first, shares)
        state = begin(spec.block_q, spec.v_dims)
        for n in range(first + share * each, tl.minimum(first + share * each + each, end)):
            left = n * spec.block_kv
            j = left + tl.arange(0, spec.block_kv)
            at = Place(head[:, None], i[:, None], j[None, :], tl.min(i, 0), left, n >= 0)
            keys = load(k, None, seq.kv, kv_head, left, spec.block_kv, 0, spec.k_dims, spec)
            x = scores(inner(queries, keys, spec.k_dims, spec), None, params, seq, at, spec)[0]
            values = load(v, None, seq.kv, kv_head, left, spec.block_kv, 0, spec.v_dims, spec)
            state = absorb(state, x, values, params, seq, at, spec)
        if shares == 1:
            factor, shift, log_sum = conclude(state.row_max, state.row_sum, params, head)
            store(out, seq.q, head, i, 0, scaled(state.total, gained(factor, params, seq, head, spec)), spec.v_dims)
            store_pair(stats, row_address(params, seq, head, i), i < seq.q.length, shift, log_sum)
        else:
            column = head * shares + share
            gain = gained(tl.full((spec.block_q,), 1.0, tl.float32), params, seq, head, spec)
            store(totals, seq.q, column, i, 0, scaled(state.total, gain), spec.v_dims)
            address = (seq.q.batch.to(tl.int64) * totals.size + seq.q.start + i) * totals.heads + column
            store_pair(sums, address, i < seq.q.length, state.row_max, state.row_sum)


@triton.jit
def merge_shares(
    out: Output, stats: Planes, totals: Output, sums: Planes, params: Parameters, shares: tl.tensor, spec: tl.constexpr
) -> None:
    slices: tl.constexpr = (spec.dim + spec.width - 1) // spec.width
    feature = tl.program_id(0) % slices * spec.width
    row = (tl.program_id(0) // slices).to(tl.int64)  # of [batch, rows, heads]
    first = row * shares
    chunk = tl.arange(0, spec.chunk)
    maxima = tl.full((spec.chunk,), -INF, tl.float32)
    for at in range(0, shares, spec.chunk):
        maxima = tl.maximum(maxima, tl.load(sums.data + first + at + chunk, mask=at + chunk < shares, other=-INF))
    row_max = tl.max(maxima, 0, keep_dims=True)
    shift = tl.where(row_max == -INF, 0.0, row_max)
    row_sum = tl.zeros((1,), tl.float32)
    total = tl.zeros((spec.width,), tl.float32)
    for at in range(0, shares, spec.chunk):
        real = at + chunk < shares
        maxima = tl.load(sums.data + first + at + chunk, mask=real, other=-INF)
        weights = tl.exp2((maxima - shift) * (params.unit * LOG2E))
        row_sum += tl.sum(weights * tl.load(sums.data + sums.plane + first + at + chunk, mask=real, other=0.0), 0)
        parts = read(totals.data + (first + at + chunk) * spec.dim, real, feature, spec.width, spec.dim)
        total += tl.sum(weights[:, None] * parts, 0)
    head = row % params.heads
    token = row // params.heads
    factor, shift, log_sum = conclude(row_max, row_sum, params, head)
    features = feature + tl.arange(0, spec.width)
    result = (total * factor).to(out.data.dtype.element_ty)
    tl.store(out.data + row * spec.dim + features, result, mask=features < spec.dim)
    address = (token // out.size * params.heads + head) * out.size + token % out.size + tl.arange(0, 1)
    store_pair(stats, address, feature == 0, shift, log_sum)


def run(job: Job, tiles: Tiles, q: Operand, k: Operand, v: Operand, out: Output, stats: Planes) -> None:
    """The results in padding are arbitrary: `padding.run` must follow."""
    (params, k, v), dim = _for_any_length(job, k, v), tiles.v_dims.dim
    row_tiles = max(1, -(-job.call.q_side.max_len * params.group // tiles.block_q))
    programs = params.q.sequences * k.heads * row_tiles
    rows = out.data.shape[0] * out.size * out.heads
    shares = _shares(job, tiles, programs, rows * dim * 4)
    if shares == 1:
        totals, sums = Output(stats.data, 0, 0), stats
    else:
        memory = job.recorder.buffer((rows * shares * (dim + 2),))
        totals = Output(memory, out.size, out.heads * shares)
        sums = Planes(memory[rows * shares * dim :], rows * shares)
    results = (out, stats, totals, sums, params)
    facts = (tiles.indirect(k.pages is not None), job.traits)
    launch(attention_decode, job.recorder, programs * shares, facts, q, k, v, *results, row_tiles, shares)
    if shares > 1:
        shape = _Merging(dim)
        launch(merge_shares, job.recorder, rows * -(-dim // shape.width), (shape, job.traits), *results, shares)


def _for_any_length(job: Job, k: Operand, v: Operand) -> tuple[Parameters, Operand, Operand]:
    """Lets one tape serve a cache as it grows."""
    call, params = job.call, job.params
    plain = call.kv_side.plain and call.checked and call.pages is None and not call.terms
    if not (plain and job.recorder.measures and k.data is call.k and v.data is call.v):
        return params, k, v
    measures = job.recorder.variable_measures()
    k, v = (
        x._replace(size=size, batch=batch, row=row, head=head)
        for x, (size, batch, row, head) in ((k, measures[:4]), (v, measures[4:]))
    )
    return params._replace(kv=params.kv._replace(size=k.size, whole=k.size)), k, v


def _shares(job: Job, tiles: Tiles, programs: int, bytes_each: int) -> int:
    if job.call.batch_invariant:
        return INVARIANT_SHARES
    side = job.call.kv_side
    length = 1 << side.max_len.bit_length() >> 1  # the same for all the lengths that share a tape
    most = min(length, job.call.band.width()) // (_LEAST_TILES * tiles.block_kv)
    # Two programs fit a multiprocessor if their tiles are small. If lengths may differ, shorter shares balance better.
    small = tiles.block_kv * (tiles.k_dims.dim + tiles.v_dims.dim) * job.call.q.element_size() <= _SMALL_TILES
    places = (describe(job.recorder.device).processors) * (2 if small else 1)
    wanted = min(_filling(programs, places, 1 if side.plain else 2), most)
    return 1 if wanted < 2 else max(1, min(wanted, scratch.cap(job.recorder.device) // bytes_each))


def _filling(programs: int, places: int, waves: int) -> int:
    """The fewest shares that give about `waves` waves of `places` programs, with at least 85% of the places in use."""
    shares = max(1, waves * places // programs)
    while programs * shares < 0.85 * places * max(waves, -(-programs * shares // places)):
        shares += 1
    return shares
