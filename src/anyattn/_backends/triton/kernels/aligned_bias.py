"""Copies a bias whose rows are not aligned, as with 197 keys, into one that tiles can read in vectors."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ...._call import FEW_QUERIES, Call
from ... import scratch
from ...tape import Recorder
from ..arguments import grid
from ..launch import launch
from ..records import Grid, VectorGrid

_LEAST_SCORES = 1 << 22  # of a call. Fewer would not pay for the launch


class _Copying(NamedTuple):
    rows: int = 16
    columns: int = 128
    warps: int = 4
    stages: int = 1


@triton.jit
def copy_bias(
    given: Grid, to: VectorGrid, heads: tl.tensor, rows: tl.tensor, columns: tl.tensor, spec: tl.constexpr
) -> None:
    across, down = tl.cdiv(columns, spec.columns), tl.cdiv(rows, spec.rows)
    j = (tl.program_id(0) % across * spec.columns + tl.arange(0, spec.columns))[None, :]
    i = (tl.program_id(0) // across % down * spec.rows + tl.arange(0, spec.rows))[:, None]
    matrix = tl.program_id(0) // across // down
    batch, head = matrix // heads, matrix % heads
    source = given.data + batch * given.batch + head * given.head + i * given.row + j * given.column
    values = tl.load(source, mask=(i < rows) & (j < columns), other=0.0)
    target = to.data + batch * to.batch + head * to.head + i * to.row + j
    tl.store(target, values, mask=(i < rows) & (j < tl.cdiv(columns, 8) * 8))


def run(call: Call, recorder: Recorder) -> Call:
    """The call, with a copy of its bias if that gains and fits half the scratch cap."""
    bias = call.bias
    if bias is None or call.kv_starts is not None or call.q.shape[1] <= FEW_QUERIES:
        return call
    given, is_large = grid(bias, True), call.q[..., 0].numel() * call.columns >= _LEAST_SCORES
    if not (is_large and isinstance(given, Grid) and given.row and given.column):
        return call
    batch, heads, rows, columns = (size if stride else 1 for size, stride in zip(bias.shape, given[1:]))
    width = columns + -columns % 8
    if batch * heads * rows * width * bias.element_size() > scratch.cap(recorder.device) // 2:
        return call
    copy = recorder.buffer((batch, heads, rows, width), bias.dtype)[..., :columns]
    shape = _Copying()
    programs = batch * heads * -(-rows // shape.rows) * -(-columns // shape.columns)
    launch(copy_bias, recorder, programs, (shape,), given, grid(copy, True), heads, rows, columns)
    return call._replace(bias=copy.expand(bias.shape))
