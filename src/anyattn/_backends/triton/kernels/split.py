"""Splits float32 operands into float16 parts and a scale for each row, once for all the tiles that read them."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..arguments import Job, per_token
from ..launch import launch
from ..records import Dims, Operand, SideLayout
from ..tile.memory import in_quads, load, row_pointers, value_pointers
from ..tile.sequence import Extent, extent, find_tile
from .rowwise import rowwise


class _Pair(NamedTuple):
    k_dims: Dims
    v_dims: Dims
    both: bool
    cache: str  # as in `Traits`


@triton.jit
def _split(
    x: Operand, parts: Operand, at: Extent, head: tl.tensor, first: tl.tensor, dims: tl.constexpr, spec: tl.constexpr
) -> None:
    rows = tl.arange(0, spec.block)
    real = first + rows < at.length
    found = load(x, None, at, head, first, spec.block, 0, dims, spec)
    features = tl.arange(0, dims.main)[None, :]
    pointers = row_pointers(parts, at, head, first, rows, spec)[:, None] + features
    tl.store(pointers, found.high, mask=real[:, None] & (features < dims.part))
    if spec.parts == 2:
        tl.store(pointers + dims.part, found.low, mask=real[:, None] & (features < dims.part))
    tl.store(value_pointers(parts.scales, 0, at, head, first + rows), found.scale, mask=in_quads(at, first + rows))


@triton.jit
def split_rows(
    a: Operand, a_parts: Operand, b: Operand, b_parts: Operand, side: SideLayout, spec: tl.constexpr
) -> None:
    head = tl.program_id(0) % a.heads
    n, tile = find_tile(side, tl.program_id(0) // a.heads, spec.block)
    at = extent(side, n)
    _split(a, a_parts, at, head, tile * spec.block, spec.k_dims, spec)
    if spec.both:
        _split(b, b_parts, at, head, tile * spec.block, spec.v_dims, spec)


def run(job: Job, a: Operand, b: Operand | None, of_keys: bool) -> tuple[Operand, Operand]:
    """Splits k and v, or q and dO, or q alone, which is then returned twice.

    Padding stays unwritten. Paged keys are gathered into one batch row for each sequence.
    """
    side, traits = job.params.kv if of_keys else job.params.q, job.traits
    facts = (traits.dtype, traits.page_size if of_keys else 0, traits.parts)
    key, value = rowwise(job.call.k.shape[3], *facts), rowwise(job.call.v.shape[3], *facts)
    shape = key if key.block <= value.block else value
    a_parts = _room(job, side, a.heads, key.dims)
    b_parts = a_parts if b is None else _room(job, side, a.heads, value.dims)
    pair = _Pair(key.dims, value.dims, b is not None, traits.cache if of_keys else "")
    programs = side.slots(shape.block) * a.heads
    launch(split_rows, job.recorder, programs, (shape, pair), a, a_parts, b or a, b_parts, side)
    return a_parts, b_parts


def _room(job: Job, side: SideLayout, heads: int, dims: Dims) -> Operand:
    batch, width = side.sequences if side.offsets is None else 1, job.traits.parts * dims.part
    data = job.recorder.buffer((batch, side.size, heads, width), torch.float16)
    scales = per_token(side, 1, heads, job.recorder)
    return Operand(data, side.size * heads * width, heads * width, width, side.size, heads, scales)
