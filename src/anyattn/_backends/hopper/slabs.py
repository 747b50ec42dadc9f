"""The size of a slab, from what the host knows without reading the lengths. slab.cuh defines the terms."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from ..._problem import Call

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
    blocks: int  # of keys, in the longest sequence
    width: int  # the most blocks that a tile sees
    kv_heads: int
    group: int
    dim: int

    @staticmethod
    def of(call: Call) -> Extent:
        (batch, rows, heads, dim), kv_heads = call.q.shape, call.k.shape[2]
        slots = rows // CELL + call.sequences if call.q_side.packed else batch * _ceil_div(rows, CELL)
        blocks = max(1, _ceil_div(call.kv_side.max_len, CELL))
        width = min(blocks, _ceil_div(call.band.width() + CELL - 1, CELL) + 1)
        return Extent(call.sequences, slots, blocks, width, kv_heads, heads // kv_heads, dim)

    def slab(self, budget: int) -> Slab:
        """The largest within that many bytes, or the smallest there is."""
        return _slab(self, budget)

    def carried_blocks(self, slab: Slab) -> tuple[int, int]:
        """The ring and the banks for the running sums of dK and dV."""
        if slab.tiles >= self.slots:
            return 1, 1
        return self.width, 1 if self.sequences == 1 and self.width == self.blocks else 2


@lru_cache(maxsize=1024)
def _slab(extent: Extent, budget: int) -> Slab:
    # Near to a square, a slab has the least running sums to load and store.
    cells = max(1, budget // (2 * CELL_BYTES * extent.group))
    width = min(extent.width, _MOST_WIDTH, 2 * math.isqrt(cells), max(1, cells - 2))
    strip_bytes = extent.group * (2 * width * CELL_BYTES + carried_bytes(extent.dim))
    strips = max(1, budget // strip_bytes)
    tiles = _even_share(extent.slots, min(strips, _MOST_TILES))
    kv_heads = _even_share(extent.kv_heads, strips // tiles)
    return Slab(kv_heads, tiles, width, 2 * kv_heads * extent.group * tiles * width, kv_heads * tiles * strip_bytes)


def _even_share(total: int, most: int) -> int:
    return _ceil_div(total, _ceil_div(total, most))
