"""Which tiles of a slab a program works on, and where they are stored. They are `block` queries by `block` keys."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..records import Lists, Parameters, Slab, Store
from .ranges import Walk, band_keys, band_queries, covering, list_of
from .sequence import Sequence, first_slot


class Piece(NamedTuple):
    """The part of one result tile's sum that lies in this slab: the tiles from `first` to `end`."""

    first: tl.tensor
    end: tl.tensor
    due: tl.tensor  # the program has work. A sum with no tiles at all is due in one slab, which writes its zeros
    opens: tl.tensor  # the sum starts here, so there is no partial sum to load
    closes: tl.tensor  # the sum ends here, so the result is stored


@triton.jit
def overlong(slab: Slab, seq: Sequence) -> tl.tensor:
    """Whether the sequence is too long for the slabs, and is left to `kernels/overlong.py`."""
    return seq.kv.length > slab.max_len


@triton.jit
def _band_start(seq: Sequence, block: tl.constexpr) -> tl.tensor:
    """`seq.low / block`, rounded down: query tile t reaches key tiles from `max(t + this, 0)`."""
    return (seq.low - (seq.low & (block - 1))) // block


@triton.jit
def stored_at(
    slab: Slab,
    seq: Sequence,
    head: tl.tensor,
    slot: tl.tensor,
    q_tile: tl.tensor,
    kv_tile: tl.tensor,
    block: tl.constexpr,
) -> tl.tensor:
    column = kv_tile - tl.maximum(q_tile + _band_start(seq, block), 0) - slab.column_first
    return ((head - slab.head_first) * slab.slots + slot - slab.slot_first) * slab.columns + column


@triton.jit
def key_piece(slab: Slab, seq: Sequence, tile: tl.tensor, block: tl.constexpr) -> Piece:
    """The key tiles of a query tile."""
    start, stop = band_keys(seq, tile * block, block)
    lowest, highest = covering(start, tl.where(overlong(slab, seq), 0, stop), block)
    first = lowest + slab.column_first
    end = tl.maximum(tl.minimum(first + slab.columns, highest), first)
    closes = slab.column_first == 0
    return Piece(first, end, (tile * block < seq.q.length) & (closes | (first < end)), end >= highest, closes)


@triton.jit
def query_piece(slab: Slab, params: Parameters, seq: Sequence, tile: tl.tensor, block: tl.constexpr) -> Piece:
    """The query tiles of a key tile, for each head of its group that the slab has."""
    start, stop = band_queries(seq, tile * block, block)
    lowest, highest = covering(start, tl.where(overlong(slab, seq), 0, stop), block)
    base = first_slot(params.q, seq.number, block)
    nearest = tile - slab.column_first  # the latest start of a band that puts this tile in the slab
    first = tl.maximum(lowest, slab.slot_first - base)
    first = tl.maximum(first, tl.where(nearest < slab.columns, 0, nearest - slab.columns + 1 - _band_start(seq, block)))
    end = tl.minimum(highest, slab.slot_first + slab.slots - base)
    end = tl.maximum(tl.minimum(end, tl.where(nearest < 0, 0, nearest + 1 - _band_start(seq, block))), first)
    first_heads = slab.head_first % params.group == 0
    last_heads = (slab.head_first + slab.heads) % params.group == 0
    nothing = lowest == highest
    due = (first < end) | (nothing & first_heads & (slab.slot_first == 0) & (slab.column_first == 0))
    opens = nothing | (first_heads & (first == lowest))
    return Piece(first, end, due & (tile * block < seq.kv.length), opens, nothing | (last_heads & (end == highest)))


@triton.jit
def piece_walk(piece: Piece, lists: Lists, slot: tl.tensor, head: tl.tensor) -> Walk:
    """A piece's visible tiles. Without a list, all count as whole."""
    if lists is None:
        walk = Walk(piece.first, piece.end - piece.first, piece.first, piece.end)
    else:
        entries = list_of(lists, slot, head)
        listed = tl.load(entries)
        before = listed * 0
        count = listed * 0
        for at in range(0, listed, 256):
            n = at + tl.arange(0, 256)
            tiles = tl.load(entries + 1 + n, mask=n < listed, other=2 * piece.end) >> 1
            before += tl.sum((tiles < piece.first).to(tl.int32), 0)
            count += tl.sum(((tiles >= piece.first) & (tiles < piece.end)).to(tl.int32), 0)
        walk = Walk(entries + 1 + before, count, count, count)
    return walk


@triton.jit
def read_stored(
    memory: tl.tensor,
    tma: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    if tma is None:
        within = tl.arange(0, rows)[:, None] * block + tl.arange(0, columns)[None, :]
        values = tl.load(memory + (row.to(tl.int64) * block + column) + within)
    else:
        values = tma.load([row, column])
    return values


@triton.jit
def write_stored(
    memory: tl.tensor, tma: tl.tensor, row: tl.tensor, column: tl.tensor, values: tl.tensor, block: tl.constexpr
) -> None:
    if tma is None:
        within = tl.arange(0, values.shape[0])[:, None] * block + tl.arange(0, values.shape[1])[None, :]
        tl.store(memory + (row.to(tl.int64) * block + column) + within, values)
    else:
        tma.store([row, column], values)


@triton.jit
def sums_of(
    store: Store, slab: Slab, head: tl.tensor, slot: tl.tensor, sharer: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    row = (head - slab.head_first) * slab.slots + slot - slab.slot_first
    return store.sums + (row * slab.sharers + sharer).to(tl.int64) * block
