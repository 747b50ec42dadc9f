"""Which scores of an edge tile are visible. `i` and `j` count inside the sequence and broadcast against each other."""

from __future__ import annotations

import triton
import triton.language as tl

from ..records import Grid, Scene
from .sequence import Sequence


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
def visible(
    scene: Scene, seq: Sequence, head: tl.tensor, i: tl.tensor, j: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    start, stop = key_interval(scene, seq, i)
    shown = (j >= start) & (j < stop)
    if scene.keeps is not None:
        inside = (i >= 0) & (i < seq.q.length) & (j >= 0) & (j < seq.kv.length)
        for n in tl.static_range(len(scene.keeps)):
            keep = scene.keeps[n]
            row = grid_row(keep, seq, head, keep_row(scene, seq, i, spec.keep_blocks[n][0]))
            column = (seq.kv.start + j) // spec.keep_blocks[n][1]
            shown &= tl.load(keep.data + row + column.to(tl.int64) * keep.column, mask=inside, other=0) != 0
    return shown
