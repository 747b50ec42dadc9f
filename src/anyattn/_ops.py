"""Autograd, written once for all backends."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _dispatch
from ._problem import Call, Result, Upstream


def attend(call: Call, forced: str | None, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    """The output `[batch, rows, heads, value_dim]` and, if asked for, the LSE `[batch, heads, rows]`."""
    inputs = (call.q, call.k, call.v, call.bias, call.sinks)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs):
        return _Attention.apply(*inputs, call, forced, return_lse)
    with torch.no_grad():
        out, stats = _dispatch.forward(call, forced)
    return out, stats.sum(0) if return_lse else None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        *inputs, call, forced, return_lse = arguments
        out, stats = _dispatch.forward(call, forced)
        # Large tensors go through save_for_backward, where checkpointing and offloading can reach them.
        ctx.save_for_backward(*inputs, out, stats, call.seed, *(keep.tensor for keep in call.keeps))
        keeps = tuple(keep._replace(tensor=None) for keep in call.keeps)
        ctx.call = call._replace(q=None, k=None, v=None, bias=None, sinks=None, seed=None, keeps=keeps)
        ctx.forced = forced
        ctx.set_materialize_grads(False)
        return out, stats.sum(0) if return_lse else None

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, bias, sinks, out, stats, seed, *masks = ctx.saved_tensors
        keeps = tuple(keep._replace(tensor=tensor) for keep, tensor in zip(ctx.call.keeps, masks))
        call = ctx.call._replace(q=q, k=k, v=v, bias=bias, sinks=sinks, seed=seed, keeps=keeps)
        upstream = Upstream(torch.zeros_like(out) if d_out is None else d_out, d_lse, ctx.needs_input_grad[3])
        with torch.no_grad():
            result = Result(out.contiguous(), stats.contiguous())
            dq, dk, dv, d_bias, delta = _dispatch.backward(call, result, upstream, ctx.forced)
            d_sinks = _dispatch.sink_gradient(sinks, stats, delta) if ctx.needs_input_grad[4] else None
        gradients = (dq, dk, dv, d_bias, d_sinks)
        if torch.is_grad_enabled():
            gradients = _NoSecondDerivative.apply(*gradients, q, k, v, bias, sinks, d_out, d_lse)
        return *gradients, None, None, None


class _NoSecondDerivative(torch.autograd.Function):
    """Ties the five gradients to everything they depend on, so that differentiating them raises."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(None if tensor is None else tensor.detach() for tensor in tensors[:5])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("anyattn.attention has no second derivative")
