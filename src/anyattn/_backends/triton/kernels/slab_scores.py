"""A slab's score pass. It streams over the head dim, so it serves any width, and stores only visible tiles.

Forward, it stores masked scores in float32. Backward, it stores dS in the first plane and P in the second.
If its tiles are smaller than the slab's, the backward pass keeps Q and dO in registers and streams over the keys.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from .. import descriptors
from ..arguments import Job
from ..launch import launch
from ..records import Inputs, Lists, Parameters, PerToken, Slab, Store, Tiles
from ..tile.mask import place
from ..tile.memory import load, streamed, streamed_pair
from ..tile.products import in_registers, inner, power_below
from ..tile.ranges import is_whole, tile_at
from ..tile.scores import scores
from ..tile.sequence import find_tile, locate
from ..tile.slab import key_piece, piece_walk, stored_at, sums_of, write_stored
from ..tile.softmax import gradient, rebuild, row_terms, surviving


class _Pass(NamedTuple):
    block: int  # of the slab's tiles


@triton.jit
def slab_scores(
    x: Inputs,
    q_tma: tl.tensor,
    k_tma: tl.tensor,
    v_tma: tl.tensor,
    d_out_tma: tl.tensor,
    store_tma: tl.tensor,
    store: Store,
    terms: PerToken,
    params: Parameters,
    lists: Lists,
    slab: Slab,
    spec: tl.constexpr,
) -> None:
    block: tl.constexpr = spec.block
    row = tl.program_id(0) % (block // spec.block_q) * spec.block_q
    program = tl.program_id(0) // (block // spec.block_q)
    sharer = program % slab.sharers
    rest = program // slab.sharers
    head = slab.head_first + rest // slab.slots
    slot = slab.slot_first + slab.slots - 1 - rest % slab.slots
    number, tile = find_tile(params.q, slot, block)
    seq = locate(params, number)
    piece = key_piece(slab, seq, tile, block)
    if not piece.due:
        return
    walk = piece_walk(piece, lists, slot, head)
    kv_head = head // params.group
    top = tile * block + row
    queries = (x.q, q_tma, seq.q, head, top)
    d_out = (x.d_out, d_out_tma, seq.q, head, top)
    steps: tl.constexpr = block // spec.block_kv
    each = tl.cdiv(walk.tiles, slab.sharers)
    first = sharer * each
    sums = tl.zeros((spec.block_q,), tl.float32)
    if first < walk.tiles:
        if terms is not None:
            shift, log2_sum, delta = row_terms(terms, seq, head, top, spec)
        if steps > 1:
            held_q = in_registers(load(x.q, q_tma, seq.q, head, top, spec.block_q, 0, spec.k_dims, spec), spec.k_dims)
            held_d_out = load(x.d_out, d_out_tma, seq.q, head, top, spec.block_q, 0, spec.v_dims, spec)
            held_d_out = in_registers(held_d_out, spec.v_dims)
        for n in range(first * steps, tl.minimum(first + each, walk.tiles) * steps):
            kv_tile, edge = tile_at(walk, lists, n // steps)
            column = n % steps * spec.block_kv
            left = kv_tile * block + column
            at = place(head, top, left, edge | ~is_whole(seq, top, left, spec.block_q, spec.block_kv), spec)
            keys = (x.k, k_tma, seq.kv, kv_head, left)
            stored_row = stored_at(slab, seq, head, slot, tile, kv_tile, block) * block + row
            if terms is None:
                masked = scores(streamed(queries, keys, spec.k_dims, spec), None, params, seq, at, spec)[0]
                write_stored(store.memory, store_tma, stored_row, column, masked, block)
            else:
                if steps > 1:
                    k = load(x.k, k_tma, seq.kv, kv_head, left, spec.block_kv, 0, spec.k_dims, spec)
                    v = load(x.v, v_tma, seq.kv, kv_head, left, spec.block_kv, 0, spec.v_dims, spec)
                    products = inner(held_q, k, spec.k_dims, spec)
                    d_weights = inner(held_d_out, v, spec.v_dims, spec)
                else:
                    products, d_weights = streamed_pair(queries, keys, d_out, (x.v, v_tma, seq.kv, kv_head, left), spec)
                masked, derivative = scores(products, None, params, seq, at, spec)
                weights = rebuild(masked, shift, log2_sum, params, spec)
                d_scores = gradient(weights * derivative, d_weights, delta, params, seq, at)
                weights = surviving(weights, params, seq, at)
                if store.sums is not None:
                    sums += tl.sum(d_scores, 1)
                if store.bound is not None:
                    weights *= 2.0**14
                    d_scores *= power_below(tl.load(store.bound))[1]
                dtype: tl.constexpr = store.memory.dtype.element_ty
                write_stored(store.memory, store_tma, stored_row, column, d_scores.to(dtype), block)
                stored_row += store.tiles * block
                write_stored(store.memory, store_tma, stored_row, column, weights.to(dtype), block)
    if store.sums is not None:
        tl.store(sums_of(store, slab, head, slot, sharer, block) + row + tl.arange(0, spec.block_q), sums)


def run(
    job: Job, tiles: Tiles, block: int, x: Inputs, store: Store, terms: PerToken | None, lists: Lists | None, slab: Slab
) -> None:
    backward = terms is not None
    fetchers = (
        descriptors.of_rows(x.q, tiles, tiles.block_q, tiles.k_dims),
        descriptors.of_rows(x.k, tiles, tiles.block_kv, tiles.k_dims),
        descriptors.of_rows(x.v, tiles, tiles.block_kv, tiles.v_dims) if backward else None,
        descriptors.of_rows(x.d_out, tiles, tiles.block_q, tiles.v_dims) if backward else None,
        descriptors.of_matrix(store.memory, tiles, tiles.block_q, tiles.block_kv),
    )
    arguments = (x, *fetchers, store, terms, job.params, lists, slab)
    # The lists describe the slab's tiles. A kernel with smaller tiles must still read the mask itself.
    traits = job.traits._replace(on_grid=False) if job.traits.mask_blocks and tiles.block_kv < block else job.traits
    launch(
        slab_scores,
        job.recorder,
        slab.heads * slab.slots * slab.sharers * (block // tiles.block_q),
        (tiles.visiting(lists), traits, _Pass(block)),
        *arguments,
    )
