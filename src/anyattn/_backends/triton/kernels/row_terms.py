"""Before a backward pass: computes four values for each query.

0. The softmax's shift, divided by `Parameters.unit`.
1. log2 of the softmax's sum.
2. `delta = out . dO - d_lse`.
3. What its row of dS should sum to. That is 0 without sinks or a gradient of the LSE.
"""

from __future__ import annotations

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from ..arguments import Job, output, per_token, planes
from ..launch import launch
from ..records import Operand, Output, PerToken, Planes, SideLayout
from ..tile.memory import in_quads, output_rows, read, row_pointers, value_pointers
from ..tile.operations import LOG2E
from ..tile.scores import INF
from ..tile.sequence import extent, find_tile
from ..tile.softmax import in_units
from .rowwise import rowwise


@triton.jit
def find_row_terms(
    out: Output,
    d_out: Operand,
    stats: Planes,
    d_lse: tl.tensor,
    sinks: tl.tensor,
    terms: PerToken,
    deltas: tl.tensor,
    d_sinks: tl.tensor,
    side: SideLayout,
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
    expected = tl.zeros_like(delta)
    if d_lse is not None:
        expected = tl.load(d_lse + address, mask=real, other=0.0)
        delta -= expected
    shift = tl.load(stats.data + address, mask=real, other=0.0)
    log_sum = tl.load(stats.data + stats.plane + address, mask=real, other=0.0)
    nothing = log_sum == -INF
    if sinks is not None:
        d_sink = tl.where(nothing, 0.0, -delta * tl.exp(tl.load(sinks + head) - shift - log_sum))
        tl.store(d_sinks + address, d_sink, mask=real)
        expected -= d_sink
    delta = tl.where(nothing, 0.0, delta)
    tl.store(deltas + address, delta, mask=real)
    found = (in_units(shift, unit), tl.where(nothing, INF, log_sum * LOG2E), delta, tl.where(nothing, 0.0, expected))
    for plane in tl.static_range(4):
        tl.store(value_pointers(terms, plane, at, head, i), tl.where(real, found[plane], 0.0), mask=in_quads(at, i))


def run(
    job: Job, out: Tensor, stats: Tensor, d_out: Operand, d_lse: Tensor | None
) -> tuple[PerToken, Tensor, Tensor | None]:
    """The terms. Then delta once more and the gradients of the sinks, as [batch, heads, rows] and zero in padding."""
    params = job.params
    terms = per_token(params.q, 4, params.heads, job.recorder)
    by_row = partial(job.recorder.buffer, stats.shape[1:], zeroed=not job.call.q_side.plain)
    found = terms, by_row(), None if params.sinks is None else by_row()
    shape = rowwise(out.shape[3], out.dtype)
    arguments = (output(out), d_out, planes(stats), None if d_lse is None else d_lse.float().contiguous(), params.sinks)
    programs = params.q.slots(shape.block) * params.heads
    launch(find_row_terms, job.recorder, programs, (shape,), *arguments, *found, params.q, params.unit)
    return found
