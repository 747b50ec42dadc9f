"""Which tiles a program visits. Whole tiles are fully visible, edge tiles need a mask, hidden ones are skipped."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..records import Lists, Parameters
from .mask import key_interval
from .sequence import Sequence, first_slot


class Walk(NamedTuple):
    """The `tiles` tiles that a program visits.

    Without lists they start at tile `first`, and those from `whole_first` to `whole_end` are whole. With lists, `first`
    points to their entries.
    """

    first: tl.tensor
    tiles: tl.tensor
    whole_first: tl.tensor
    whole_end: tl.tensor


@triton.jit
def covering(start: tl.tensor, stop: tl.tensor, block: tl.constexpr) -> tl.tuple:
    """The range of tiles that holds the tokens from `start` to `stop`."""
    first = start // block
    return first, tl.where(start < stop, tl.cdiv(stop, block), first)


@triton.jit
def band_keys(seq: Sequence, i: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """The keys that the band shows to any of `count` queries from i."""
    return tl.maximum(i + seq.low, 0), tl.minimum(tl.minimum(i + count, seq.q.length) + seq.high, seq.kv.length)


@triton.jit
def band_queries(seq: Sequence, j: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """The queries to which the band shows any of `count` keys from j."""
    return tl.maximum(j - seq.high, 0), tl.minimum(tl.minimum(j + count, seq.kv.length) - seq.low, seq.q.length)


@triton.jit
def is_whole(seq: Sequence, i: tl.tensor, j: tl.tensor, block_q: tl.constexpr, block_kv: tl.constexpr) -> tl.tensor:
    """Whether the tile that starts at (i, j) lies wholly inside the band and the sequence."""
    inside = (i + block_q <= seq.q.length) & (j + block_kv <= seq.kv.length)
    return inside & (j >= i + block_q - 1 + seq.low) & (j + block_kv - 1 <= i + seq.high)


@triton.jit
def list_of(lists: Lists, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    return lists.table + (slot.to(tl.int64) * lists.heads + head % lists.heads) * (lists.width + 1)


@triton.jit
def _listed(lists: Lists, slot: tl.tensor, head: tl.tensor) -> Walk:
    entries = list_of(lists, slot, head)
    return Walk(entries + 1, tl.load(entries), slot, slot)


@triton.jit
def _ranged(
    start: tl.tensor, stop: tl.tensor, whole_start: tl.tensor, whole_stop: tl.tensor, block: tl.constexpr
) -> Walk:
    first, end = covering(start, stop, block)
    return Walk(first, end - first, tl.cdiv(whole_start, block), whole_stop // block)


@triton.jit
def key_walk(
    params: Parameters, lists: Lists, seq: Sequence, head: tl.tensor, tile: tl.tensor, spec: tl.constexpr
) -> Walk:
    """The key tiles of a query tile."""
    if lists is not None:
        walk = _listed(lists, first_slot(params.q, seq.number, spec.block_q) + tile, head)
    else:
        i = tile * spec.block_q
        last = tl.minimum(i + spec.block_q, seq.q.length) - 1
        if params.intervals is None:
            start, stop = band_keys(seq, i, spec.block_q)
            whole_start = tl.maximum(last + seq.low, 0)
            whole_stop = tl.minimum(i + seq.high + 1, seq.kv.length)
        else:
            starts, stops = key_interval(params, seq, tl.minimum(i + tl.arange(0, spec.block_q), last))
            start = tl.min(tl.where(starts < stops, starts, seq.kv.length), 0)
            stop = tl.max(tl.where(starts < stops, stops, 0), 0)
            whole_start = tl.max(starts, 0)
            whole_stop = tl.min(stops, 0)
        walk = _ranged(start, stop, whole_start, whole_stop, spec.block_kv)
    return walk


@triton.jit
def query_walk(
    params: Parameters, lists: Lists, seq: Sequence, head: tl.tensor, tile: tl.tensor, spec: tl.constexpr
) -> Walk:
    """The query tiles of a key tile. Intervals do not say which queries see a key, so they need lists."""
    if lists is not None:
        walk = _listed(lists, first_slot(params.kv, seq.number, spec.block_kv) + tile, head)
    else:
        j = tile * spec.block_kv
        start, stop = band_queries(seq, j, spec.block_kv)
        whole_start = tl.maximum(j + spec.block_kv - 1 - seq.high, 0)
        whole_stop = tl.minimum(j - seq.low + 1, seq.q.length)
        walk = _ranged(
            start, stop, whole_start, tl.where(j + spec.block_kv <= seq.kv.length, whole_stop, 0), spec.block_q
        )
    return walk


@triton.jit
def tile_at(walk: Walk, lists: Lists, n: tl.tensor) -> tl.tuple:
    """The nth tile, and whether it is an edge."""
    if lists is not None:
        entry = tl.load(walk.first + n)
        found = entry >> 1, (entry & 1) != 0
    else:
        tile = walk.first + n
        found = tile, (tile < walk.whole_first) | (tile >= walk.whole_end)
    return found
