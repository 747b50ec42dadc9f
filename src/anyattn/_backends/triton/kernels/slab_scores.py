"""A slab's score pass. It streams over the head dim, so it serves any width, and stores only visible tiles.

Forward, it stores masked scores in float32. Backward, it stores dS in the first plane and P in the second.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ...._device import describe
from .. import descriptors
from ..arguments import Job
from ..launch import launch
from ..records import Inputs, Lists, PerToken, Scene, Slab, Store, Tiles
from ..tile.mask import place
from ..tile.memory import streamed, streamed_pair
from ..tile.products import narrow, power_below
from ..tile.ranges import is_whole, tile_at
from ..tile.scores import scores
from ..tile.sequence import find_tile, locate
from ..tile.slab import key_piece, piece_walk, stored_at, write_stored
from ..tile.softmax import gradient, rebuild, row_terms, surviving

WAVES = 16  # programs for each processor: each has to find its sequence, and many find nothing to do


class _Pass(NamedTuple):
    backward: bool
    sums: bool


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
    scene: Scene,
    lists: Lists,
    slab: Slab,
    sharers: tl.tensor,
    spec: tl.constexpr,
) -> None:
    block: tl.constexpr = spec.block_q
    rest = tl.program_id(0) // sharers
    head = slab.head_first + rest // slab.slots
    slot = slab.slot_first + slab.slots - 1 - rest % slab.slots
    number, tile = find_tile(scene.q, slot, block)
    seq = locate(scene, number)
    piece = key_piece(slab, seq, tile, block)
    if not piece.due:
        return
    walk = piece_walk(piece, lists, slot, head)
    kv_head = head // scene.group
    top = tile * block
    for n in range(tl.program_id(0) % sharers, walk.tiles, sharers):
        kv_tile, edge = tile_at(walk, lists, n)
        left = kv_tile * block
        at = place(head, top, left, edge | ~is_whole(seq, top, left, block, block), spec)
        queries = (x.q, q_tma, seq.q, head, top)
        keys = (x.k, k_tma, seq.kv, kv_head, left)
        index = stored_at(slab, seq, head, slot, tile, kv_tile, block)
        if terms is None:
            masked = scores(streamed(queries, keys, spec.k_dims, spec), None, scene, seq, at, spec)[0]
            write_stored(store.memory, store_tma, index, masked, block)
        else:
            shift, log2_sum, delta = row_terms(terms, seq, head, top, spec)
            d_out = (x.d_out, d_out_tma, seq.q, head, top)
            products, d_weights = streamed_pair(queries, keys, d_out, (x.v, v_tma, seq.kv, kv_head, left), spec)
            masked, derivative = scores(products, None, scene, seq, at, spec)
            weights = rebuild(masked, shift, log2_sum, scene, spec)
            d_scores = gradient(weights * derivative, d_weights, delta, scene, seq, at)
            weights = surviving(weights, scene, seq, at)
            if store.sums is not None:
                tl.store(store.sums + index.to(tl.int64) * block + tl.arange(0, block), tl.sum(d_scores, 1))
            if store.bound is not None:
                weights *= 2.0**14
                d_scores *= power_below(tl.load(store.bound))[1]
            dtype: tl.constexpr = store.memory.dtype.element_ty
            write_stored(store.memory, store_tma, index, narrow(d_scores, dtype, spec), block)
            write_stored(store.memory, store_tma, store.tiles + index, narrow(weights, dtype, spec), block)


def run(
    job: Job, tiles: Tiles, x: Inputs, store: Store, terms: PerToken | None, lists: Lists | None, slab: Slab
) -> None:
    block, backward = tiles.block_q, terms is not None
    fetchers = (
        descriptors.of_rows(x.q, tiles, block, tiles.k_dims),
        descriptors.of_rows(x.k, tiles, block, tiles.k_dims),
        descriptors.of_rows(x.v, tiles, block, tiles.v_dims) if backward else None,
        descriptors.of_rows(x.d_out, tiles, block, tiles.v_dims) if backward else None,
        descriptors.of_matrix(store.memory, tiles, block, block),
    )
    rows = slab.heads * slab.slots
    sharers = min(slab.columns, -(-WAVES * (describe(job.device).processors or 1) // rows))
    arguments = (x, *fetchers, store, terms, job.scene, lists, slab, sharers)
    launch(
        slab_scores,
        job.device,
        rows * sharers,
        (tiles.visiting(lists), job.traits, _Pass(backward, store.sums is not None)),
        *arguments,
    )
