"""Which scores of an edge tile are visible."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..records import Grid, Scene
from .sequence import Sequence, clamp


class Place(NamedTuple):
    """A tile of scores. Queries `i` and keys `j` count inside the sequence, and broadcast against each other."""

    head: tl.tensor
    i: tl.tensor
    j: tl.tensor
    left: tl.tensor  # the first of j
    edge: tl.tensor  # some scores may be hidden, or lie outside the sequence


@triton.jit
def place(head: tl.tensor, top: tl.tensor, left: tl.tensor, edge: tl.tensor, spec: tl.constexpr) -> Place:
    i = top + tl.arange(0, spec.block_q)
    j = left + tl.arange(0, spec.block_kv)
    return Place(head, i[:, None], j[None, :], left, edge)


@triton.jit
def transposed_place(head: tl.tensor, top: tl.tensor, left: tl.tensor, edge: tl.tensor, spec: tl.constexpr) -> Place:
    i = top + tl.arange(0, spec.block_q)
    j = left + tl.arange(0, spec.block_kv)
    return Place(head, i[None, :], j[:, None], left, edge)


@triton.jit
def inside(seq: Sequence, at: Place) -> tl.tensor:
    return (at.i >= 0) & (at.i < seq.q.length) & (at.j >= 0) & (at.j < seq.kv.length)


@triton.jit
def grid_vectors(grid: Grid, seq: Sequence, at: Place, rows: tl.tensor, align: tl.constexpr) -> tl.tensor:
    """Pointers to a tile whose rows start at multiples of `align`. The rounding only shows that to the compiler."""
    across = tl.arange(0, at.j.numel)
    start = (grid_row(grid, seq, at.head, rows) + (seq.kv.start + at.left)) // align * align
    return grid.vectors + start + (across[None, :] if at.j.shape[0] == 1 else across[:, None])


@triton.jit
def key_interval(scene: Scene, seq: Sequence, i: tl.tensor) -> tl.tuple:
    """The keys that the band and the intervals leave to each query: none, if it lies outside the sequence."""
    real = (i >= 0) & (i < seq.q.length)
    start = tl.maximum(i + seq.low, 0)
    stop = tl.where(real, tl.minimum(i + seq.high + 1, seq.kv.length), 0)
    if scene.intervals is not None:
        pair = scene.intervals + (seq.q.batch.to(tl.int64) * scene.q.whole + scene.q.origin + seq.q.start + i) * 2
        start = tl.maximum(start, tl.load(pair, mask=real, other=0))
        stop = tl.minimum(stop, tl.load(pair + 1, mask=real, other=0))
    return start, stop


@triton.jit
def grid_row(grid: Grid, seq: Sequence, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    return seq.q.batch.to(tl.int64) * grid.batch + head.to(tl.int64) * grid.head + row.to(tl.int64) * grid.row


@triton.jit
def keep_row(scene: Scene, seq: Sequence, i: tl.tensor, block: tl.constexpr) -> tl.tensor:
    """A mask tensor starts at the block that holds the launch's first row."""
    return (scene.q.origin % block + seq.q.start + i) // block


@triton.jit
def _kept(
    keep: Grid, scene: Scene, seq: Sequence, at: Place, block_q: tl.constexpr, block_kv: tl.constexpr
) -> tl.tensor:
    rows = keep_row(scene, seq, clamp(at.i, 0, seq.q.length - 1), block_q)
    aligned = (keep.regular != 0) & ((seq.kv.start + at.left) % 16 == 0)
    if block_kv == 1 and aligned & (at.left >= 0) & (at.left + at.j.numel <= seq.kv.length):
        flags = tl.load(grid_vectors(keep, seq, at, rows, 16))
    else:
        columns = (seq.kv.start + clamp(at.j, 0, seq.kv.length - 1)) // block_kv
        flags = tl.load(keep.data + grid_row(keep, seq, at.head, rows) + columns.to(tl.int64) * keep.column)
    return flags != 0


@triton.jit
def visible(scene: Scene, seq: Sequence, at: Place, spec: tl.constexpr) -> tl.tensor:
    """The sequence must have queries and keys."""
    start, stop = key_interval(scene, seq, at.i)
    shown = (at.j >= start) & (at.j < stop)
    if scene.keeps is not None:
        for n in tl.static_range(len(scene.keeps)):
            shown &= _kept(scene.keeps[n], scene, seq, at, spec.keep_blocks[n][0], spec.keep_blocks[n][1])
    return shown
