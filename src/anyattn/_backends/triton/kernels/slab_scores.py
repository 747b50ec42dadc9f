"""A slab's score pass. It streams over the head dim, so it serves any width, and stores only visible tiles.

Forward, it stores masked scores in float32. Backward, it stores dS in the first plane and P in the second.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ...._device import describe
from ..arguments import Job
from ..launch import descriptor, launch, rows_descriptor
from ..records import Inputs, Lists, Planes, Scene, Slab, Store, Tiles
from ..tile.memory import streamed, streamed_pair
from ..tile.products import narrow, power_below
from ..tile.ranges import is_whole
from ..tile.sequence import Sequence, find_tile, locate
from ..tile.slab import key_piece, stored_at, tile_in, visible_run, write_stored
from ..tile.softmax import gradient, masked_scores, row_terms

WAVES = 16  # programs for each processor: each has to find its sequence, and many find nothing to do


class _Pass(NamedTuple):
    backward: bool


@triton.jit
def _stored_gradient(
    found: tl.tuple,
    terms: Planes,
    store: Store,
    scene: Scene,
    seq: Sequence,
    head: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    edge: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tuple:
    rows = row_terms(terms, scene, seq, head, i, edge)
    weights, _, d_scores = gradient(found[0], found[1], rows, scene, seq, head, i, j, edge, spec)
    if store.bound is not None:
        weights *= 2.0**14
        d_scores *= power_below(tl.load(store.bound))[1]
    dtype: tl.constexpr = store.memory.dtype.element_ty
    return narrow(d_scores, dtype, spec), narrow(weights, dtype, spec)


@triton.jit
def slab_scores(
    x: Inputs,
    q_tma: tl.tensor,
    k_tma: tl.tensor,
    v_tma: tl.tensor,
    d_out_tma: tl.tensor,
    store_tma: tl.tensor,
    store: Store,
    terms: Planes,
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
    run = visible_run(piece, lists, slot, head, seq.kv.length, block)
    kv_head = head // scene.group
    for n in range(tl.program_id(0) % sharers, run.tiles, sharers):
        kv_tile = tile_in(run.first, lists, n)
        queries = (x.q, q_tma, seq.q, head, tile * block)
        keys = (x.k, k_tma, seq.kv, kv_head, kv_tile * block)
        i = (tile * block + tl.arange(0, block))[:, None]
        j = (kv_tile * block + tl.arange(0, block))[None, :]
        whole = is_whole(scene, seq, tile * block, kv_tile * block, block, block) & (lists is None)
        index = stored_at(slab, seq, head, slot, tile, kv_tile, block)
        if terms is None:
            products = streamed(queries, keys, spec.k_dims, spec)
            if whole:
                masked = masked_scores(products, scene, seq, head, i, j, False, spec)
            else:
                masked = masked_scores(products, scene, seq, head, i, j, True, spec)
            write_stored(store.memory, store_tma, index, masked, block)
        else:
            d_out = (x.d_out, d_out_tma, seq.q, head, tile * block)
            found = streamed_pair(queries, keys, d_out, (x.v, v_tma, seq.kv, kv_head, kv_tile * block), spec)
            if whole:
                d_scores, weights = _stored_gradient(found, terms, store, scene, seq, head, i, j, False, spec)
            else:
                d_scores, weights = _stored_gradient(found, terms, store, scene, seq, head, i, j, True, spec)
            write_stored(store.memory, store_tma, index, d_scores, block)
            write_stored(store.memory, store_tma, store.tiles + index, weights, block)


def run(job: Job, tiles: Tiles, x: Inputs, store: Store, terms: Planes | None, lists: Lists | None, slab: Slab) -> None:
    block, backward = tiles.block_q, terms is not None
    descriptors = (
        rows_descriptor(x.q, tiles, block, tiles.k_dims),
        rows_descriptor(x.k, tiles, block, tiles.k_dims),
        rows_descriptor(x.v, tiles, block, tiles.v_dims) if backward else None,
        rows_descriptor(x.d_out, tiles, block, tiles.v_dims) if backward else None,
        descriptor(store.memory, [block, block]) if tiles.tma else None,
    )
    rows = slab.heads * slab.slots
    sharers = min(slab.columns, -(-WAVES * (describe(job.device).processors or 1) // rows))
    arguments = (x, *descriptors, store, terms, job.scene, lists, slab, sharers)
    launch(slab_scores, job.device, rows * sharers, (tiles, job.traits, _Pass(backward)), *arguments)
