"""Splits a float32 operand into float16 parts and a scale for each row, once for all the tiles that read it."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..arguments import Job, per_token
from ..launch import launch
from ..records import Operand, Side
from ..tile.memory import in_quads, load, row_pointers, value_pointers
from ..tile.sequence import extent, find_tile
from .rowwise import rowwise


@triton.jit
def split_rows(x: Operand, parts: Operand, side: Side, spec: tl.constexpr) -> None:
    head = tl.program_id(0) % x.heads
    n, tile = find_tile(side, tl.program_id(0) // x.heads, spec.block)
    at = extent(side, n)
    first = tile * spec.block
    rows = tl.arange(0, spec.block)
    real = first + rows < at.length
    found = load(x, None, at, head, first, spec.block, 0, spec.dims, spec)
    features = tl.arange(0, spec.dims.main)[None, :]
    pointers = row_pointers(parts, at, head, first, rows, spec)[:, None] + features
    tl.store(pointers, found.high, mask=real[:, None] & (features < spec.dims.part))
    if spec.parts == 2:
        tl.store(pointers + spec.dims.part, found.low, mask=real[:, None] & (features < spec.dims.part))
    tl.store(value_pointers(parts.scales, 0, at, head, first + rows), found.scale, mask=in_quads(at, first + rows))


def run(job: Job, x: Operand, dim: int, of_keys: bool) -> Operand:
    """Padding stays unwritten. Paged keys come out in rows of their own."""
    side, traits = job.scene.kv if of_keys else job.scene.q, job.traits
    shape = rowwise(dim, traits.dtype, traits.sides[of_keys], traits.page_size if of_keys else 0, traits.parts)
    batch = side.sequences if side.offsets is None else 1
    data = x.data.new_empty((batch, side.size, x.heads, traits.parts * shape.dims.part), dtype=torch.float16)
    parts = Operand(
        data,
        data.stride(0),
        data.stride(1),
        data.stride(2),
        side.size,
        x.heads,
        per_token(side, 1, x.heads, job.device),
    )
    launch(split_rows, job.device, side.slots(shape.block) * x.heads, (shape,), x, parts, side)
    return parts
