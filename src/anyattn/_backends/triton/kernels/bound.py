"""An upper bound on dS, for scaling it into float16's range before a slab stores it: `|dS| <= |dO| * |v| + |delta|`."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..arguments import Job
from ..launch import launch
from ..records import Inputs, Operand, SideLayout
from ..tile.memory import load
from ..tile.scores import INF
from ..tile.sequence import extent, find_tile
from .rowwise import rowwise


@triton.jit
def largest_norm(x: Operand, side: SideLayout, found: tl.tensor, spec: tl.constexpr) -> None:
    n, tile = find_tile(side, tl.program_id(0) // x.heads, spec.block)
    head = tl.program_id(0) % x.heads
    rows = load(x, None, extent(side, n), head, tile * spec.block, spec.block, 0, spec.dims, spec)
    values = rows.high.to(tl.float32)
    norms = tl.sqrt(tl.sum(values * values, 1))
    # A row that is not finite spoils its own gradients, and must not flush everyone else's to zero.
    largest = tl.max(tl.where(norms < INF, norms, 0.0), 0)
    if largest > tl.load(found):
        tl.atomic_max(found, largest)


def d_scores_bound(job: Job, x: Inputs, delta: Tensor, dim: int) -> Tensor:
    params = job.params
    norms = torch.zeros(2, dtype=torch.float32, device=job.recorder.device)
    for n, (operand, side) in enumerate(((x.d_out, params.q), (x.v, params.kv))):
        shape = rowwise(dim, job.traits.dtype)
        programs = side.slots(shape.block) * operand.heads
        launch(largest_norm, job.recorder, programs, (shape,), operand, side, norms[n:])
    gain = 1.0 if params.dropout is None else params.dropout.gain
    return delta.nan_to_num(0, 0, 0).abs().amax().addcmul_(norms[0], norms[1], value=gain)
