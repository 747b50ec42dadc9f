"""The size of a slab, from what the host knows without reading the lengths. slab.cuh defines the terms."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..._call import Call

CELL = 128
CELL_BYTES = 4 * CELL * (CELL + 1)
_MOST_TILES = 32  # one for each lane of the scheduling warp
_MOST_WIDTH = 64  # a task of dQ this long takes 0.1 ms, and the card may wait for the last one


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def carried_bytes(dim: int) -> int:
    """A tile's running sums: `Parts` in slab.cuh."""
    parts = _ceil_div(dim, 256)
    return 4 * CELL * parts * 64 * _ceil_div(dim, 64 * parts)


class Slab(NamedTuple):
    kv_heads: int
    tiles: int
    width: int
    cells: int  # of both buffers
    size: int  # in bytes, with dQ's running sums


class Extent(NamedTuple):
    sequences: int
    slots: int  # for tiles of queries
    blocks: int  # of keys: no sequence has more
    reach: int  # no tile sees more blocks
    width: int  # the most blocks that a tile is expected to see. A wrong guess only costs time
    kv_heads: int
    group: int
    dim: int
    value_dim: int

    @staticmethod
    def of(call: Call) -> Extent:
        (batch, rows, heads, dim), (_, columns, kv_heads, value_dim) = call.q.shape, call.v.shape
        slots = rows // CELL + call.sequences if call.q_packed else batch * _ceil_div(rows, CELL)
        expected = max(1, _ceil_div(call.kv_side.max_len, CELL))
        blocks = expected if call.checked else _ceil_div(columns, CELL)
        reach = min(blocks, _ceil_div(call.band.width() + CELL - 1, CELL) + 1)
        width = min(reach, expected)
        return Extent(call.sequences, slots, blocks, reach, width, kv_heads, heads // kv_heads, dim, value_dim)

    @property
    def block_bytes(self) -> int:
        """The running sums of dK and dV for a block of keys."""
        return carried_bytes(self.dim) + carried_bytes(self.value_dim)

    def slab(self, budget: int) -> Slab:
        """The largest within that many bytes, or the smallest there is."""
        # Near to a square, a slab has the least running sums to load and store.
        cells = max(1, budget // (2 * CELL_BYTES * self.group))
        width = min(self.width, _MOST_WIDTH, 2 * math.isqrt(cells), max(1, cells - 2))
        strip_bytes = self.group * (2 * width * CELL_BYTES + carried_bytes(self.dim))
        strips = max(1, budget // strip_bytes)
        tiles = _even_share(self.slots, min(strips, _MOST_TILES))
        carrying = budget // (math.prod(self.carried_blocks(tiles)) * self.block_bytes)
        kv_heads = _even_share(self.kv_heads, min(strips // tiles, max(1, carrying)))
        return Slab(kv_heads, tiles, width, 2 * kv_heads * self.group * tiles * width, kv_heads * tiles * strip_bytes)

    def carried_blocks(self, tiles: int) -> tuple[int, int]:
        """The ring and the banks for the running sums of dK and dV, where a slab has so many tiles of queries."""
        if tiles >= self.slots:
            return 1, 1
        return self.reach, 1 if self.sequences == 1 and self.reach == self.blocks else 2


def _even_share(total: int, most: int) -> int:
    return _ceil_div(total, _ceil_div(total, most))
