"""The slab backward: after a score pass, dK, dV and dQ are plain matrix products over the stored tiles, in one launch.

In each slab, one program computes each result tile, so nothing is atomic. A sum that continues in a later slab is kept
in a float32 `carry` buffer.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .. import descriptors
from ..arguments import Job, output
from ..launch import launch
from ..records import Inputs, Lists, Operand, Output, Parameters, PerToken, RowFacts, Slab, Store, Tiles
from ..slabs import cut
from ..tile.memory import carried, load, load_values, store
from ..tile.products import Sum, add_weighted, anchor, power_below, scaled, zeros
from ..tile.ranges import tile_at
from ..tile.sequence import Extent, Sequence, find_tile, first_slot, locate
from ..tile.slab import key_piece, piece_walk, query_piece, read_stored, stored_at, sums_of
from ..tile.softmax import recentred
from . import overlong, slab_scores
from .bound import d_scores_bound
from .tile_lists import key_lists, query_lists


class Target(NamedTuple):
    out: Output
    carry: Output
    zero_at: int  # the gradient is exactly zero in a sequence with this many keys


class Keys(NamedTuple):
    """The key slots and KV heads that a slab may touch."""

    slot_first: int
    slots: int
    heads: int


@triton.jit
def _row_sums(stored: Store, slab: Slab, head: tl.tensor, slot: tl.tensor, block: tl.constexpr) -> tl.tensor:
    """The sum of each row of a query tile's dS, over this slab."""
    sums = tl.zeros((8, block), tl.float32)
    for first in range(0, slab.sharers, 8):
        n = (first + tl.arange(0, 8))[:, None]
        pointers = sums_of(stored, slab, head, slot, n, block) + tl.arange(0, block)[None, :]
        sums += tl.load(pointers, mask=n < slab.sharers, other=0.0)
    return tl.sum(sums, 0)


@triton.jit
def _finished(total: Sum, factor: tl.tensor, target: Target, seq: Sequence) -> Sum:
    return scaled(total, tl.where(seq.kv.length == target.zero_at, 0.0, factor))


@triton.jit
def _query_product(
    program: tl.tensor,
    k: Operand,
    k_tma: tl.tensor,
    stored: Store,
    store_tma: tl.tensor,
    terms: PerToken,
    centres: tl.tensor,
    factor: tl.tensor,
    target: Target,
    params: Parameters,
    lists: Lists,
    slab: Slab,
    spec: tl.constexpr,
) -> None:
    """One tile of `dS @ K`."""
    block: tl.constexpr = spec.block_q
    steps: tl.constexpr = block // spec.step
    feature = program % spec.k_dims.slices * spec.k_dims.main
    rest = program // spec.k_dims.slices
    head = slab.head_first + rest % slab.heads
    slot = slab.slot_first + slab.slots - 1 - rest // slab.heads
    number, tile = find_tile(params.q, slot, block)
    seq = locate(params, number)
    piece = key_piece(slab, seq, tile, block)
    if piece.due:
        walk = piece_walk(piece, lists, slot, head)
        rows = tl.arange(0, block)
        own = Extent(rest, 0, block, 0)
        total = zeros(block, spec.k_dims)
        if not piece.opens:
            total = carried(target.carry, own, 0, rows, feature, spec.k_dims)
        zero = anchor(block, spec.step)
        for n in range(walk.tiles * steps):
            kv_tile = tile_at(walk, lists, n // steps)[0]
            first = kv_tile * block + n % steps * spec.step
            row = stored_at(slab, seq, head, slot, tile, kv_tile, block) * block
            weights = read_stored(stored.memory, store_tma, row, n % steps * spec.step, block, spec.step, block)
            keys = load(k, k_tma, seq.kv, head // params.group, first, spec.step, feature, spec.k_dims, spec)
            total = add_weighted(total, weights + zero if spec.parts else weights, keys, spec.k_dims, spec)
        if centres is not None:
            excess = _row_sums(stored, slab, head, slot, block)
            if piece.closes:
                excess -= load_values(terms, None, 3, seq.q, head, tile * block, block)
            if stored.bound is not None:
                excess *= power_below(tl.load(stored.bound))[1]
            total = recentred(total, excess, centres, params, seq, head, feature, spec.k_dims)
        if piece.closes:
            total = _finished(total, factor, target, seq)
            store(target.out, seq.q, head, tile * block + rows, feature, total, spec.k_dims)
        else:
            store(target.carry, own, 0, rows, feature, total, spec.k_dims)


@triton.jit
def _key_product(
    program: tl.tensor,
    feature: tl.tensor,
    x: Operand,
    x_tma: tl.tensor,
    stored: Store,
    store_tma: tl.tensor,
    plane: tl.tensor,
    factor: tl.tensor,
    target: Target,
    params: Parameters,
    lists: Lists,
    slab: Slab,
    keys: Keys,
    dims: tl.constexpr,
    spec: tl.constexpr,
) -> None:
    """One tile of `dS.T @ Q` or `P.T @ dO`, summed over the group's heads."""
    block: tl.constexpr = spec.block_q
    steps: tl.constexpr = block // spec.step
    kv_head = slab.head_first // params.group + program % keys.heads
    slot = keys.slot_first + program // keys.heads
    number, tile = find_tile(params.kv, slot, block)
    seq = locate(params, number)
    piece = query_piece(slab, params, seq, tile, block)
    if piece.due:
        j = tile * block + tl.arange(0, block)
        base = first_slot(params.q, number, block)
        total = zeros(block, dims)
        if not piece.opens:
            total = carried(target.carry, seq.kv, program % keys.heads, j, feature, dims)
        zero = anchor(block, spec.step)
        heads = tl.minimum(slab.heads, params.group)
        # Heads that visit the same tiles share one pipelined loop.
        together = 1 if spec.by_head else heads
        for turn in range(heads if spec.by_head else 1):
            head = tl.maximum(kv_head * params.group, slab.head_first) + turn
            walk = piece_walk(piece, lists, slot, head)
            n = tile * 0
            for _ in range(walk.tiles * steps * together):
                q_tile = tile_at(walk, lists, n // steps)[0]
                index = plane * stored.tiles + stored_at(slab, seq, head, base + q_tile, q_tile, tile, block)
                row = index * block + n % steps * spec.step
                weights = read_stored(stored.memory, store_tma, row, 0, spec.step, block, block)
                rows = load(
                    x, x_tma, seq.q, head, q_tile * block + n % steps * spec.step, spec.step, feature, dims, spec
                )
                total = add_weighted(total, weights.T + zero if spec.parts else weights.T, rows, dims, spec)
                head = tl.where(n + 1 == walk.tiles * steps, head + 1, head)
                n = tl.where(n + 1 == walk.tiles * steps, 0, n + 1)
        if piece.closes:
            store(target.out, seq.kv, kv_head, j, feature, _finished(total, factor, target, seq), dims)
        else:
            store(target.carry, seq.kv, program % keys.heads, j, feature, total, dims)


@triton.jit
def slab_products(
    x: Inputs,
    q_tma: tl.tensor,
    k_tma: tl.tensor,
    d_out_tma: tl.tensor,
    rows_tma: tl.tensor,
    columns_tma: tl.tensor,
    stored: Store,
    terms: PerToken,
    centres: tl.tensor,
    dq: Target,
    dk: Target,
    dv: Target,
    params: Parameters,
    by_query: Lists,
    by_key: Lists,
    slab: Slab,
    keys: Keys,
    rotation: tl.tensor,
    spec: tl.constexpr,
) -> None:
    scale = params.slope_factor
    gain = 1.0 if params.dropout is None else params.dropout.gain
    if stored.bound is not None:
        scale *= power_below(tl.load(stored.bound))[0] * 2.0**-14
        gain *= 2.0**-14
    slices: tl.constexpr = spec.k_dims.slices + spec.v_dims.slices
    program = (tl.program_id(0) + rotation) % tl.num_programs(0)
    key_programs = keys.slots * keys.heads * slices
    owner = program // slices
    part = program % slices
    if program >= key_programs:
        _query_product(
            program - key_programs,
            x.k,
            k_tma,
            stored,
            columns_tma,
            terms,
            centres,
            scale,
            dq,
            params,
            by_query,
            slab,
            spec,
        )
    elif spec.k_dims.dim == spec.v_dims.dim:  # one copy of the code serves both, and compiles sooner
        plane = part // spec.k_dims.slices
        rows, tma, factor, target = x.q, q_tma, scale, dk
        if plane == 1:
            rows, factor, target = x.d_out, gain, dv
            if tma is not None:
                tma = d_out_tma
        at = part % spec.k_dims.slices * spec.k_dims.main
        _key_product(
            owner, at, rows, tma, stored, rows_tma, plane, factor, target, params, by_key, slab, keys, spec.k_dims, spec
        )
    elif part < spec.k_dims.slices:
        at = part * spec.k_dims.main
        _key_product(
            owner, at, x.q, q_tma, stored, rows_tma, 0, scale, dk, params, by_key, slab, keys, spec.k_dims, spec
        )
    else:
        at = (part - spec.k_dims.slices) * spec.v_dims.main
        _key_product(
            owner, at, x.d_out, d_out_tma, stored, rows_tma, 1, gain, dv, params, by_key, slab, keys, spec.v_dims, spec
        )


def run(job: Job, score_tiles: Tiles, tiles: Tiles, x: Inputs, rows: RowFacts, outs: tuple[Output, ...]) -> None:
    params, block, dtype = job.params, tiles.block_q, job.traits.dtype
    by_query = by_key = None
    if job.is_masked or params.intervals is not None:
        by_query, by_key = key_lists(job, tiles), query_lists(job, tiles)
    bounded = dtype == torch.float16 and rows.gentle
    bound = d_scores_bound(job, x, rows.delta, tiles.v_dims.dim) if bounded else None
    pieces = cut(job, block, 2, dtype, tiles.k_dims.slices + tiles.v_dims.slices)
    first = pieces.slabs[0]
    slots = first.heads * first.slots
    sums = None if rows.centres is None else job.recorder.buffer((slots, first.sharers, block))
    stored = Store(pieces.memory, pieces.tiles, bound, sums)
    carries = [Output(rows.terms.data, 0, 0)] * 3  # never touched, unless sums go on in another slab
    if pieces.rows_span_slabs:
        carries[0] = output(job.recorder.buffer((slots, block, 1, tiles.k_dims.dim)))
    if pieces.keys_span_slabs:
        keys_shape = (*outs[1].data.shape[:2], -(-first.heads // params.group))
        carries[1:] = (output(job.recorder.buffer((*keys_shape, dims.dim))) for dims in (tiles.k_dims, tiles.v_dims))
    # With one key, dS is only the rounding of dP against delta, and dK would sum that over all the queries.
    lone = int(rows.sum_to_zero)
    fixed = (
        x,
        descriptors.of_rows(x.q, tiles, tiles.step, tiles.k_dims),
        descriptors.of_rows(x.k, tiles, tiles.step, tiles.k_dims),
        descriptors.of_rows(x.d_out, tiles, tiles.step, tiles.v_dims),
        descriptors.of_matrix(pieces.memory, tiles, tiles.step, block),
        descriptors.of_matrix(pieces.memory, tiles, block, tiles.step),
        stored,
        rows.terms,
        rows.centres,
        *map(Target, outs, carries, (lone, lone, 0)),
        params,
        by_query,
        by_key,
    )
    facts = (tiles.visiting(by_key).indirect(by_key is not None), job.traits)
    for slab in pieces.slabs:
        slab_scores.run(job, score_tiles, block, x, stored, rows.terms, by_query, slab)
        keys = _keys(params, slab, block)
        key_programs = keys.slots * keys.heads * (tiles.k_dims.slices + tiles.v_dims.slices)
        programs = key_programs + slab.heads * slab.slots * tiles.k_dims.slices
        # Start with the programs that have the longer sums: those of dK and dV, or those of dQ.
        longest = min(slab.slots, slab.columns) * min(slab.heads, params.group)
        rotation = 0 if longest >= slab.columns else key_programs
        launch(slab_products, job.recorder, programs, facts, *fixed, slab, keys, rotation)
    overlong.backward(job, first.max_len, x, rows, outs)


def _keys(params: Parameters, slab: Slab, block: int) -> Keys:
    heads = -(-slab.heads // params.group)
    if params.q.offsets is not None or slab.slot_first == 0:  # the first slab also zeroes the keys that nobody sees
        return Keys(0, params.kv.slots(block), heads)
    q_each, kv_each = -(-params.q.size // block), -(-params.kv.size // block)
    first, last = slab.slot_first // q_each, (slab.slot_first + slab.slots - 1) // q_each
    return Keys(first * kv_each, (last + 1 - first) * kv_each, heads)
