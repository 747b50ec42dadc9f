"""Before a backward pass: estimates the offset that a sequence's keys have in common, which is large in real models.

Rounding the output leaves each row of dS with a slightly wrong sum. In `dS @ K`, that error multiplies the common
offset. `recentred` in `tile/softmax.py` subtracts that product. Any estimate is correct, and a good one cuts the error.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ..arguments import Job
from ..launch import launch
from ..records import Operand, SideLayout
from ..tile.memory import read, row_pointers
from ..tile.sequence import clamp, extent
from .rowwise import rowwise

_SAMPLES = 16  # keys, evenly spaced


@triton.jit
def find_centres(k: Operand, side: SideLayout, centres: tl.tensor, spec: tl.constexpr) -> None:
    at = extent(side, tl.program_id(0) // k.heads)
    count = tl.minimum(at.length, spec.block)
    n = tl.arange(0, spec.block)
    spread = (2 * n + 1).to(tl.int64) * at.length // tl.maximum(2 * count, 1)
    rows = row_pointers(k, at, tl.program_id(0) % k.heads, count * 0, spread, spec)
    keys = read(rows, n < count, 0, spec.dims.main, spec.dims.readable).to(tl.float32)
    mean = tl.sum(keys, 0) / count
    deviation = tl.sum(tl.where((n < count)[:, None], tl.abs(keys - mean[None, :]), 0.0), 0) / count
    # Limit the centre by the smallest sample, so that a huge key cannot spoil the dQ of a query that does not see it.
    limit = 2 * tl.min(tl.where(n < count, tl.max(tl.abs(keys), 1), float("inf")), 0)
    centre = tl.where(tl.abs(mean) > deviation, clamp(mean, -limit, limit), 0.0)
    features = tl.arange(0, spec.dims.main)
    tl.store(centres + tl.program_id(0).to(tl.int64) * spec.dims.dim + features, centre, mask=features < spec.dims.dim)


def run(job: Job, k: Operand, dim: int) -> Tensor:
    """Float32 [sequences, kv_heads, dim]."""
    side = job.params.kv
    centres = job.recorder.buffer((side.sequences, k.heads, dim))
    shape = rowwise(dim, job.traits.dtype, block=_SAMPLES)
    launch(find_centres, job.recorder, side.sequences * k.heads, (shape,), k, side, centres)
    return centres
