"""Which scores are visible in an edge tile, that is, one that may be partly hidden."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..records import Grid, Parameters
from .sequence import Sequence, clamp


class Place(NamedTuple):
    """A tile of scores. Queries `i` and keys `j` count inside the sequence, and broadcast against each other."""

    head: tl.tensor
    i: tl.tensor
    j: tl.tensor
    top: tl.tensor  # the first of i
    left: tl.tensor  # the first of j
    edge: tl.tensor  # some scores may be hidden, or lie outside the sequence


class Variables(NamedTuple):
    """Those of an expression."""

    batch: tl.tensor
    head: tl.tensor
    row: tl.tensor
    column: tl.tensor
    sequence: tl.tensor
    q_start: tl.tensor
    kv_start: tl.tensor
    diagonal: tl.tensor


@triton.jit
def variables(params: Parameters, seq: Sequence, at: Place) -> Variables:
    top, left = params.q.origin + seq.q.start, seq.kv.start
    q_start, diagonal = top - seq.skipped, seq.diagonal - seq.skipped
    return Variables(seq.q.batch, at.head, top + at.i, left + at.j, seq.number, q_start, left, diagonal)


@triton.jit
def place(head: tl.tensor, top: tl.tensor, left: tl.tensor, edge: tl.tensor, spec: tl.constexpr) -> Place:
    i = top + tl.arange(0, spec.block_q)
    j = left + tl.arange(0, spec.block_kv)
    return Place(head, i[:, None], j[None, :], top, left, edge)


@triton.jit
def transposed_place(head: tl.tensor, top: tl.tensor, left: tl.tensor, edge: tl.tensor, spec: tl.constexpr) -> Place:
    i = top + tl.arange(0, spec.block_q)
    j = left + tl.arange(0, spec.block_kv)
    return Place(head, i[None, :], j[:, None], top, left, edge)


@triton.jit
def key_interval(params: Parameters, seq: Sequence, i: tl.tensor) -> tl.tuple:
    """The keys that the band and the intervals leave to each query: none, if it lies outside the sequence."""
    real = (i >= 0) & (i < seq.q.length)
    start = tl.maximum(i + seq.low, 0)
    stop = tl.where(real, tl.minimum(i + seq.high + 1, seq.kv.length), 0)
    if params.intervals is not None:
        pair = params.intervals + (seq.q.batch.to(tl.int64) * params.q.whole + params.q.origin + seq.q.start + i) * 2
        start = tl.maximum(start, tl.load(pair, mask=real, other=0))
        stop = tl.minimum(stop, tl.load(pair + 1, mask=real, other=0))
    return start, stop


@triton.jit
def read_grid(
    grid: Grid,
    layout: tl.constexpr,
    params: Parameters,
    seq: Sequence,
    head: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    block_q: tl.constexpr,
    block_kv: tl.constexpr,
) -> tl.tensor:
    """Reads a bias or mask at these scores. Outside the sequence the values are arbitrary.

    The sequence must have queries and keys. The tensor has one element for each block of `block_q` x `block_kv` scores,
    and starts at the block that holds the launch's first row.
    """
    pointers = grid.data + (seq.q.batch.to(tl.int64) * grid.batch + head.to(tl.int64) * grid.head)
    if layout != "one row":
        rows = (params.q.origin % block_q + seq.q.start + clamp(i, 0, seq.q.length - 1)) // block_q
        pointers += rows.to(tl.int64) * grid.row
    if layout == "vectors":
        values = tl.load(pointers + j, mask=j < tl.cdiv(seq.kv.length, 8) * 8, other=0)
    else:
        columns = (seq.kv.start + clamp(j, 0, seq.kv.length - 1)) // block_kv
        values = tl.load(pointers + columns.to(tl.int64) * grid.column)
    return values


@triton.jit
def write_grid(grid: Grid, layout: tl.constexpr, seq: Sequence, at: Place, values: tl.tensor) -> None:
    """Writes a tile into a contiguous [batch, heads, rows, columns]. Values past the last key must be zero."""
    pointers = grid.data + (seq.q.batch.to(tl.int64) * grid.batch + at.head.to(tl.int64) * grid.head)
    pointers += (seq.q.start + at.i).to(tl.int64) * grid.row
    if layout == "vectors":
        tl.store(pointers + at.j, values, mask=(at.i < seq.q.length) & (at.j < tl.cdiv(seq.kv.length, 8) * 8))
    else:
        tl.store(pointers + seq.kv.start + at.j, values, mask=(at.i < seq.q.length) & (at.j < seq.kv.length))


@triton.jit
def _within(index: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return (index - start).to(tl.uint32) < (tl.maximum(stop, start) - start).to(tl.uint32)


@triton.jit
def _kept(
    shown: tl.tensor, mask: Grid, params: Parameters, seq: Sequence, at: Place, n: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    rows: tl.constexpr = spec.mask_blocks[n][0]
    columns: tl.constexpr = spec.mask_blocks[n][1]
    layout: tl.constexpr = spec.mask_layouts[n]
    # If the mask's blocks are made of whole tiles, the tile lists have already left out all that it hides.
    if not (spec.listed and spec.on_grid and rows % spec.block_q == 0 and columns % spec.block_kv == 0):
        shown &= read_grid(mask, layout, params, seq, at.head, at.i, at.j, rows, columns) != 0
    return shown


@triton.jit
def visible(params: Parameters, seq: Sequence, at: Place, spec: tl.constexpr) -> tl.tensor:
    """Whether each score of the tile is visible. The sequence must have queries and keys."""
    # A thread holds few rows of a tile, so limits are cheapest by row. In a transposed tile the rows are keys.
    if params.intervals is None and at.i.shape[0] == 1:
        stop = tl.where(at.j < seq.kv.length, tl.minimum(at.j - seq.low + 1, seq.q.length), 0)
        shown = _within(at.i, at.j - seq.high, stop)
    else:
        start, stop = key_interval(params, seq, at.i)
        shown = _within(at.j, start, stop)
    if params.masks is not None:
        for n in tl.static_range(len(params.masks)):
            shown = _kept(shown, params.masks[n], params, seq, at, n, spec)
    if spec.has_predicate:
        shown &= spec.functions.visible(variables(params, seq, at), params.captured, spec)
    return shown
