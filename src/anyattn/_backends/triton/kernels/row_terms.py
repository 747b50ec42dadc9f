"""Before a backward: each query's shift in the kernels' units, log2 of its sum, and `delta = out . dO - d_lse`."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arguments import Job, output, planes
from ..launch import launch
from ..records import Operand, Output, Planes, Side
from ..tile.memory import output_rows, read, row_pointers
from ..tile.scores import LOG2E
from ..tile.sequence import extent, find_tile, slot_count
from ..tile.softmax import INF, in_units, store_pair
from .rowwise import rowwise


class _Upstream(NamedTuple):
    has_d_lse: bool


@triton.jit
def find_row_terms(
    out: Output,
    d_out: Operand,
    stats: Planes,
    d_lse: tl.tensor,
    terms: Planes,
    side: Side,
    unit: tl.tensor,
    spec: tl.constexpr,
) -> None:
    head = tl.program_id(0) % out.heads
    n, tile = find_tile(side, tl.program_id(0) // out.heads, spec.block)
    at = extent(side, n)
    i = tile * spec.block + tl.arange(0, spec.block)
    real = i < at.length
    dims: tl.constexpr = spec.dims
    outs = read(output_rows(out, at, head, i, dims), real, 0, dims.main, dims.dim)
    d_outs = read(row_pointers(d_out, at, head, n * 0, i, spec), real, 0, dims.main, dims.readable)
    delta = tl.sum(outs.to(tl.float32) * d_outs.to(tl.float32), 1)
    address = (at.batch.to(tl.int64) * out.heads + head) * side.size + at.start + i
    if d_lse is not None:
        delta -= tl.load(d_lse + address, mask=real, other=0.0)
    shift = tl.load(stats.data + address, mask=real, other=0.0)
    log_sum = tl.load(stats.data + stats.plane + address, mask=real, other=0.0)
    nothing = log_sum == -INF
    store_pair(terms, address, real, in_units(shift, unit), tl.where(nothing, INF, log_sum * LOG2E))
    tl.store(terms.data + terms.plane + terms.plane + address, tl.where(nothing, 0.0, delta), mask=real)


def run(job: Job, out: Tensor, stats: Tensor, d_out: Operand, d_lse: Tensor | None) -> Tensor:
    """[3, batch, heads, rows], zero in padding."""
    scene = job.scene
    terms = (torch.empty if job.call.q_side.plain else torch.zeros)(
        (3, *stats.shape[1:]), dtype=torch.float32, device=job.device
    )
    shape = rowwise(out.shape[3], out.dtype, job.traits.sides[0])
    arguments = (output(out), d_out, planes(stats), None if d_lse is None else d_lse.float().contiguous())
    programs = slot_count(scene.q, shape.block) * scene.heads
    facts = (shape, _Upstream(d_lse is not None))
    launch(find_row_terms, job.device, programs, facts, *arguments, planes(terms), scene.q, scene.unit)
    return terms
