"""Writes the results of tokens that belong to no sequence. Cheaper than zeroing a whole tensor first."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..arguments import Job, planes
from ..launch import launch
from ..records import Planes, SideLayout
from ..tile.scores import INF
from ..tile.sequence import extent, sequence_at
from ..tile.softmax import store_pair


class _Clearing(NamedTuple):
    block: int = 16
    width: int = 256
    warps: int = 4
    stages: int = 1


@triton.jit
def clear_padding(
    x: tl.tensor, stats: Planes, side: SideLayout, heads: tl.tensor, dim: tl.tensor, spec: tl.constexpr
) -> None:
    batch = tl.program_id(0) // tl.cdiv(side.size, spec.block)
    token = tl.program_id(0) % tl.cdiv(side.size, spec.block) * spec.block + tl.arange(0, spec.block)
    at = extent(side, batch if side.offsets is None else sequence_at(side, token))
    padding = (token < side.size) & ((token < at.start) | (token >= at.start + at.length))
    if tl.max(padding.to(tl.int32), 0) > 0:
        rows = (x + (batch.to(tl.int64) * side.size + token) * heads * dim)[:, None]
        across = tl.arange(0, spec.width)[None, :]
        for first in range(0, heads * dim, spec.width):
            tl.store(rows + first + across, 0.0, mask=padding[:, None] & (first + across < heads * dim))
        if stats is not None:
            for head in range(heads):
                store_pair(stats, (batch.to(tl.int64) * heads + head) * side.size + token, padding, 0.0, -INF)


def run(job: Job, x: Tensor, of_keys: bool, stats: Tensor | None = None) -> None:
    if (job.call.kv_side if of_keys else job.call.q_side).plain:
        return
    shape = _Clearing()
    batch, size, heads, dim = x.shape
    arguments = (x, None if stats is None else planes(stats), job.params.kv if of_keys else job.params.q, heads, dim)
    launch(clear_padding, job.recorder, batch * -(-size // shape.block), (shape,), *arguments)
