"""The second half of the slab forward: the softmax of stored scores times V, with a program for each slice of V."""

from __future__ import annotations

import triton
import triton.language as tl

from .. import descriptors
from ..arguments import Job, output
from ..launch import launch
from ..records import Inputs, Lists, Operand, Output, Parameters, Planes, Slab, Store, Tiles
from ..slabs import cut
from ..tile.mask import Place
from ..tile.memory import carried, load, store
from ..tile.products import anchor, scaled, zeros
from ..tile.ranges import tile_at
from ..tile.scores import INF
from ..tile.sequence import Extent, find_tile, locate, row_address
from ..tile.slab import key_piece, piece_walk, read_stored, stored_at
from ..tile.softmax import Running, absorb, conclude, gained, store_pair
from . import overlong, slab_scores
from .tile_lists import key_lists


@triton.jit
def slab_softmax(
    v: Operand,
    v_tma: tl.tensor,
    store_tma: tl.tensor,
    scores: Store,
    out: Output,
    stats: Planes,
    carry: Output,
    carry_sums: tl.tensor,
    params: Parameters,
    lists: Lists,
    slab: Slab,
    spec: tl.constexpr,
) -> None:
    block: tl.constexpr = spec.block_q
    steps: tl.constexpr = block // spec.step
    feature = tl.program_id(0) % spec.v_dims.slices * spec.v_dims.main
    rest = tl.program_id(0) // spec.v_dims.slices
    head = slab.head_first + rest // slab.slots
    slot = slab.slot_first + slab.slots - 1 - rest % slab.slots
    number, tile = find_tile(params.q, slot, block)
    seq = locate(params, number)
    piece = key_piece(slab, seq, tile, block)
    if not piece.due:
        return
    walk = piece_walk(piece, lists, slot, head)
    rows = tl.arange(0, block)
    i = tile * block + rows
    own = Extent(rest, 0, block, 0)
    sums = carry_sums + tl.program_id(0).to(tl.int64) * 2 * block + rows
    total = zeros(block, spec.v_dims)
    if not piece.opens:
        total = carried(carry, own, 0, rows, feature, spec.v_dims)
    # If these were loaded in the branch above, Triton would keep two copies and compute every exponential twice.
    state = Running(total, tl.load(sums, ~piece.opens, -INF), tl.load(sums + block, ~piece.opens, 0.0))
    zero = anchor(block, spec.step)
    for n in range(walk.tiles * steps):
        kv_tile = tile_at(walk, lists, n // steps)[0]
        left = kv_tile * block + n % steps * spec.step
        row = stored_at(slab, seq, head, slot, tile, kv_tile, block) * block
        x = read_stored(scores.memory, store_tma, row, n % steps * spec.step, block, spec.step, block)
        values = load(v, v_tma, seq.kv, head // params.group, left, spec.step, feature, spec.v_dims, spec)
        at = Place(head, i[:, None], (left + tl.arange(0, spec.step))[None, :], tile * block, left, n < 0)
        state = absorb(state, x + zero, values, params, seq, at, spec)
    if piece.closes:
        factor, shift, log_sum = conclude(state.row_max, state.row_sum, params, head)
        total = scaled(state.total, gained(factor, params, seq, head, spec))
        store(out, seq.q, head, i, feature, total, spec.v_dims)
        real = (i < seq.q.length) & (feature == 0)
        store_pair(stats, row_address(params, seq, head, i), real, shift, log_sum)
    else:
        store(carry, own, 0, rows, feature, state.total, spec.v_dims)
        tl.debug_barrier()  # threads share rows, and each has to read the old sums first
        tl.store(sums, state.row_max)
        tl.store(sums + block, state.row_sum)


def run(job: Job, score_tiles: Tiles, tiles: Tiles, x: Inputs, out: Output, stats: Planes) -> None:
    params, block, slices = job.params, tiles.block_q, tiles.v_dims.slices
    lists = key_lists(job, tiles) if job.is_masked or params.intervals is not None else None
    pieces = cut(job, block, 1, stats.data.dtype)
    scores = Store(pieces.memory, pieces.tiles, None, None)
    rows = pieces.slabs[0].heads * pieces.slabs[0].slots
    carry, sums = Output(stats.data, 0, 0), stats.data  # never touched, unless sums go on in another slab
    if pieces.rows_span_slabs:
        carry, sums = (
            output(job.recorder.buffer((rows, block, 1, tiles.v_dims.dim))),
            job.recorder.buffer((rows * slices * 2 * block,)),
        )
    v_tma = descriptors.of_rows(x.v, tiles, tiles.step, tiles.v_dims)
    store_tma = descriptors.of_matrix(pieces.memory, tiles, block, tiles.step)
    for slab in pieces.slabs:
        slab_scores.run(job, score_tiles, block, x, scores, None, lists, slab)
        arguments = (x.v, v_tma, store_tma, scores, out, stats, carry, sums, params, lists, slab)
        launch(
            slab_softmax,
            job.recorder,
            slab.heads * slab.slots * slices,
            (tiles.visiting(lists).indirect(lists is not None or x.v.pages is not None), job.traits),
            *arguments,
        )
    overlong.forward(job, pieces.slabs[0].max_len, x, out, stats)
