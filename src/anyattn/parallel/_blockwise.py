"""The ring and all-gather strategies: this rank's queries attend to one block of keys at a time, merged in float32.

A `Route` supplies the blocks. Each block's backward pass uses the merged output and statistics, so no block's own
result is saved.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _dispatch
from .._call import Call, Result, Upstream, stats_dtype
from .._features.arguments import plain
from .._features.dropout import salted
from .._features.statistics import add_sinks, combine, deltas, sink_gradients
from ._routes import Route
from ._schedule import Block
from ._tokens import Pick


class Job(NamedTuple):
    options: Call  # its operands, lengths and band are replaced for each block
    route: Route
    in_use: Pick | None  # the rows that belong to a sequence; needed with sinks

    def block_call(self, block: Block, number: int, q: Tensor, k: Tensor, v: Tensor) -> Call:
        q, k, v, seed = block.rows.take(q), block.keys.take(k), block.keys.take(v), self.options.seed
        packing = {} if block.seqs is None else block.seqs._fields(q, k, block.seqs._count() or 0, k.shape[1])
        seed = None if seed is None else salted(seed, number)
        return self.options._replace(q=q, k=k, v=v, band=block.band, seed=seed, **packing)


def attend(call: Call, route: Route, in_use: Pick | None) -> tuple[Tensor, Tensor]:
    """The output and the LSE."""
    options = call._replace(q=None, k=None, v=None, sinks=None)  # type: ignore[arg-type]
    return _Blockwise.apply(call.q, call.k, call.v, call.sinks, Job(options, route, in_use))


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, job: Job) -> tuple[Tensor, Tensor]:
        (batch, rows, heads, _), wide, numbers = q.shape, stats_dtype(q.dtype), itertools.count()
        out = q.new_zeros((batch, rows, heads, v.shape[3]), dtype=wide)
        stats = q.new_zeros((2, batch, heads, rows), dtype=wide)
        stats[1] = -torch.inf
        for blocks, their_k, their_v in job.route.visit(k, v):
            for block in blocks:
                part = _dispatch.forward(job.block_call(block, next(numbers), q, their_k, their_v))
                merged, shares = combine(block.rows.take(stats, 3), part.stats)
                old, new = shares.mT[..., None]
                block.rows.put(out, block.rows.take(out).mul_(old).addcmul_(part.out, new))
                block.rows.put(stats, merged, 3)
        if sinks is not None and job.in_use is not None:
            merged, share = add_sinks(job.in_use.take(stats, 3), sinks)
            job.in_use.put(out, job.in_use.take(out).mul_(share.mT[..., None]))
            job.in_use.put(stats, merged, 3)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, sinks, out, stats)
        ctx.job = job
        ctx.set_materialize_grads(False)
        return out, stats.sum(0)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = q, k, v, sinks, out, _ = ctx.saved_tensors
        with torch.no_grad():
            upstream = torch.zeros_like(out) if d_out is None else plain("the gradient of the output", d_out)
            gradients = _gradients(ctx.job, *saved, upstream, d_lse)
        if torch.is_grad_enabled():
            gradients = _Final.apply(len(gradients), *gradients, q, k, v, sinks, d_out, d_lse)
        return *gradients, None


class _Final(torch.autograd.Function):
    """Returns the first `count` tensors, marked as depending on the rest, so that a second derivative raises."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(None if tensor is None else tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("the strategies 'ring' and 'all_gather' have no second derivative; 'all_to_all' has")


def _gradients(job: Job, *tensors: Any) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    q, k, v, sinks, out, stats, d_out, d_lse = tensors
    dq, numbers = q.new_zeros(q.shape, dtype=stats.dtype), itertools.count()

    def differentiate(blocks: list[Block], their_k: Tensor, their_v: Tensor, dk: Tensor, dv: Tensor) -> None:
        for block in blocks:
            call, take = job.block_call(block, next(numbers), q, their_k, their_v), block.rows.take
            result = Result(take(out).contiguous(), take(stats, 3).contiguous())
            upstream = Upstream(take(d_out), None if d_lse is None else take(d_lse, 2), False, partial=True)
            part = _dispatch.backward(call, result, upstream)
            block.rows.add(dq, part.dq)
            block.keys.add(dk, part.dk)
            block.keys.add(dv, part.dv)

    dk, dv = job.route.gradients(k, v, differentiate)
    if sinks is None:
        return dq.to(q.dtype), dk, dv, None
    delta = deltas(out.transpose(1, 2), d_out.transpose(1, 2), d_lse, stats.dtype)
    return dq.to(q.dtype), dk, dv, sink_gradients(sinks, stats, delta).sum((0, 2))
