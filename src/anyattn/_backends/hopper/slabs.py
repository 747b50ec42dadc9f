"""Chooses the size of a slab, without reading the lengths. slab.cuh explains slabs and cells."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..._call import Call, Term
from ..cuda import structs

CELL = 128
CELL_BYTES = 4 * CELL * (CELL + 1)
_MOST_TILES = 32  # one for each lane of the scheduling warp
_LIKELY_SPAN = 512  # tokens of an image
_MOST_WIDTH = 64  # blocks of keys. A dQ task this long takes 0.1 ms, and the whole GPU may wait for the last one


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def carried_bytes(dim: int) -> int:
    """The size of one tile's float32 partial sums, laid out as `Parts` in slab.cuh."""
    parts = _ceil_div(dim, 256)
    return 4 * CELL * parts * 64 * _ceil_div(dim, 64 * parts)


class Slab(NamedTuple):
    kv_heads: int
    tiles: int
    width: int
    cells: int  # of both buffers
    size: int  # in bytes, including the partial sums of dQ


class Extent(NamedTuple):
    """The size of a call, in tiles of 128 queries and blocks of 128 keys."""

    sequences: int
    slots: int  # an upper bound on the tiles of queries
    blocks: int  # an upper bound on the blocks of keys in one sequence
    reach: int  # an upper bound on the blocks that one tile sees
    width: int  # the most blocks that a tile is expected to see. A wrong guess only costs time
    kv_heads: int
    group: int
    dim: int
    value_dim: int

    @staticmethod
    def of(call: Call) -> Extent:
        (_, _, heads, dim), (_, columns, kv_heads, value_dim) = call.q.shape, call.v.shape
        slots = structs.slots(call, CELL)
        expected = max(1, _ceil_div(call.kv_side.max_len, CELL))
        blocks = expected if call.checked else _ceil_div(columns, CELL)
        reach = min(blocks, _ceil_div(call.band.width() + CELL - 1, CELL) + 1)
        width = min(reach, expected, *map(_likely_width, call.terms))
        return Extent(call.sequences, slots, blocks, reach, width, kv_heads, heads // kv_heads, dim, value_dim)

    @property
    def block_bytes(self) -> int:
        """The size of the partial sums of dK and dV for one block of keys."""
        return carried_bytes(self.dim) + carried_bytes(self.value_dim)

    def slab(self, budget: int) -> Slab:
        """The largest slab that fits in `budget` bytes, or the smallest possible one if none does."""
        # A slab that is nearly square has the fewest partial sums to load and store.
        cells = max(1, budget // (2 * CELL_BYTES * self.group))
        width = min(self.width, _MOST_WIDTH, 2 * math.isqrt(cells), max(1, cells - 2))
        strip_bytes = self.group * (2 * width * CELL_BYTES + carried_bytes(self.dim))
        strips = max(1, budget // strip_bytes)
        tiles = _even_share(self.slots, min(strips, _MOST_TILES))
        carrying = budget // (math.prod(self.carried_blocks(tiles)) * self.block_bytes)
        kv_heads = _even_share(self.kv_heads, min(strips // tiles, max(1, carrying)))
        return Slab(kv_heads, tiles, width, 2 * kv_heads * self.group * tiles * width, kv_heads * tiles * strip_bytes)

    def carried_blocks(self, tiles: int) -> tuple[int, int]:
        """The shape of the buffer for partial sums of dK and dV: the blocks of keys in a bank, and the banks."""
        if tiles >= self.slots:
            return 1, 1
        return self.reach, 1 if self.sequences == 1 and self.reach == self.blocks else 2


def _likely_width(term: Term) -> int:
    """The blocks from the first that the term shows to a tile to the last. Narrow panels are slow if that is wrong."""
    if term.kind not in ("spans", "chunks"):
        return _MOST_WIDTH
    return max(_MOST_WIDTH // 4, _ceil_div(term.numbers[0] + _LIKELY_SPAN * (term.kind == "spans"), CELL) + 2)


def _even_share(total: int, most: int) -> int:
    return _ceil_div(total, _ceil_div(total, most))
