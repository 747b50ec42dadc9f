"""How many thread blocks a kernel has, and how they find their tiles: see grid.cuh."""

from __future__ import annotations

from ..._call import Call
from ..._device import describe
from ..cuda.cells import Cells
from ..cuda.structs import Order, divisor
from . import structs
from .config import Kernel

_CACHED_SHARE = 0.5  # of the L2 cache, for streamed operands


def workers(call: Call, kernel: Kernel) -> int:
    return describe(call.q.device).processors * kernel.occupancy


def of(call: Call, kernel: Kernel, mask: Cells, query_heads: int = 1) -> tuple[structs.Grid, int]:
    """For tiles that each take so many query heads: a tile of keys one after another, and any other at once."""
    (_, rows, heads, dim), (_, _, kv_heads, value_dim), tiling = call.q.shape, call.v.shape, kernel.tiling
    token_bytes = call.q.element_size() * (dim + value_dim)
    if tiling.name == "backward" and tiling.by_keys:
        fold, size, packed, sharers = 1, call.columns, call.kv_packed, 1
        token_bytes = query_heads * (token_bytes + 4 * dim * tiling.fused)
    else:
        fold, size, packed, sharers = query_heads, rows * query_heads, call.q_packed, heads // kv_heads // query_heads
    slots = size // tiling.rows + call.sequences if packed else call.sequences * -(-size // tiling.rows)
    grid = structs.Grid(
        fold=divisor(fold),
        heads=heads // query_heads,
        query_heads=query_heads,
        workers=workers(call, kernel),
        order=Order(sharers=sharers, cached_tokens=int(_CACHED_SHARE * describe(call.q.device).cache) // token_bytes),
        cells=mask,
    )
    return grid, slots * grid.heads
