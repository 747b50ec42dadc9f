"""Finding a program's sequence. Every length is clamped to its buffer here, and nowhere else.

Each sequence starts a new tile, and a tile's number in the whole call is its slot. Packed sequence n has the slots from
`offsets[n] // block + n` on. That is enough for any lengths, so the size of a grid needs no maximum length.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ..records import Parameters, SideLayout


class Extent(NamedTuple):
    batch: tl.tensor
    start: tl.tensor
    length: tl.tensor
    quad: tl.tensor  # where it starts in a PerToken, in groups of 4 values


class Sequence(NamedTuple):
    """Query i sees keys `i + low` to `i + high`, and its diagonal is key `i + diagonal`."""

    number: tl.tensor
    q: Extent
    kv: Extent
    low: tl.tensor
    high: tl.tensor
    diagonal: tl.tensor
    skipped: tl.tensor  # its queries that lie in earlier stripes


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def _bounds(side: SideLayout, n: tl.tensor) -> tl.tuple:
    start = n * 0
    end = start + side.whole
    if side.offsets is not None:
        start = clamp(tl.load(side.offsets + n), 0, end)
        end = clamp(tl.load(side.offsets + n + 1), start, end)
    if side.starts is not None:
        start = clamp(tl.load(side.starts + n), 0, end)
    if side.used is not None:
        end = start + clamp(tl.load(side.used + n), 0, end - start)
    return start, end


@triton.jit
def _seen(side: SideLayout, n: tl.tensor, start: tl.tensor, end: tl.tensor) -> Extent:
    first = clamp(start - side.origin, 0, side.size)
    length = clamp(end - side.origin, 0, side.size) - first
    if side.offsets is None:
        found = Extent(n, first, length, n * tl.cdiv(side.size, 4))
    else:
        found = Extent(n * 0, first, length, first // 4 + n)
    return found


@triton.jit
def extent(side: SideLayout, n: tl.tensor) -> Extent:
    start, end = _bounds(side, n)
    return _seen(side, n, start, end)


@triton.jit
def locate(params: Parameters, n: tl.tensor) -> Sequence:
    start, end = _bounds(params.q, n)
    q = _seen(params.q, n, start, end)
    kv = extent(params.kv, n)
    skipped = tl.maximum(params.q.origin - start, 0)
    diagonal = kv.length - (end - start) + skipped
    low = tl.maximum(params.top_low + skipped, params.bottom_low + diagonal)
    high = tl.minimum(params.top_high + skipped, params.bottom_high + diagonal)
    # An empty band is moved outside the scores, so that `ranges.py` needs no special case for it.
    outside = -q.length
    empty = low > high
    low = tl.where(empty, outside, clamp(low, outside, kv.length))
    high = tl.where(empty, outside, clamp(high, outside, kv.length))
    return Sequence(n, q, kv, low, high, diagonal, skipped)


@triton.jit
def first_slot(side: SideLayout, n: tl.tensor, block: tl.constexpr) -> tl.tensor:
    if side.offsets is None:
        slot = n * tl.cdiv(side.size, block)
    else:
        slot = (clamp(tl.load(side.offsets + n), side.origin, side.origin + side.size) - side.origin) // block + n
    return slot


@triton.jit
def find_tile(side: SideLayout, slot: tl.tensor, block: tl.constexpr) -> tl.tuple:
    """A slot's sequence, and its tile in that sequence, which may lie past the end."""
    if side.offsets is None:
        n = slot // tl.cdiv(side.size, block)
    else:
        n = slot * 0
        count = side.sequences
        while count > 1:
            half = count // 2
            n = tl.where(first_slot(side, n + half, block) <= slot, n + half, n)
            count -= half
    tile = slot - first_slot(side, n, block)
    return n, tl.where(tile < 0, tl.cdiv(side.size, block), tile)


@triton.jit
def sequence_at(side: SideLayout, token: tl.tensor) -> tl.tensor:
    """The last packed sequence that starts at or before each stored token, or the first."""
    n = token * 0
    count = side.sequences
    while count > 1:
        half = count // 2
        n = tl.where(tl.load(side.offsets + n + half) <= token + side.origin, n + half, n)
        count -= half
    return n


@triton.jit
def query_program(params: Parameters, slots: tl.tensor, block: tl.constexpr) -> tl.tuple:
    """This program's sequence, query tile (negative if it has none) and head.

    The query heads of one KV head run at the same time, so that they share its keys in the L2 cache. A sequence's last
    tile runs first, because under a causal mask it is the longest.
    """
    rest = tl.program_id(0) // params.group
    n, tile = find_tile(params.q, rest % slots, block)
    seq = locate(params, n)
    return seq, tl.cdiv(seq.q.length, block) - 1 - tile, rest // slots * params.group + tl.program_id(0) % params.group


@triton.jit
def row_address(params: Parameters, seq: Sequence, head: tl.tensor, i: tl.tensor) -> tl.tensor:
    """Where query i lies in a [batch, heads, rows] tensor."""
    return (seq.q.batch.to(tl.int64) * params.heads + head) * params.q.size + seq.q.start + i
