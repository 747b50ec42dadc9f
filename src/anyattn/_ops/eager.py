"""Autograd for calls that run at once. It spares them the host time of a custom operator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _dispatch
from .._features.flat import call_of, numbers_of, tensors_of
from .._problem import Upstream

NO_SECOND_DERIVATIVE = "anyattn.attention has no second derivative"


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        call, forced, return_lse = arguments[5]
        out, stats = _dispatch.forward(call, forced)
        # All tensors are saved, so that checkpointing and offloading reach them and an edit in place is noticed.
        ctx.save_for_backward(out, stats, *tensors_of(call))
        ctx.rest = numbers_of(call), call.predicates, forced
        if not return_lse:
            return out, None
        ctx.set_materialize_grads(False)
        return out, stats.sum(0)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        (out, stats, *tensors), (numbers, predicates, forced) = ctx.saved_tensors, ctx.rest
        call = call_of(tensors, numbers, predicates)
        upstream = Upstream(torch.zeros_like(out) if d_out is None else d_out, d_lse, ctx.needs_input_grad[3])
        if not torch.is_grad_enabled():
            return *_dispatch.gradients(call, out, stats, upstream, forced), None
        with torch.no_grad():
            gradients = _dispatch.gradients(call, out, stats, upstream, forced)
        return *Final.apply(len(gradients), *gradients, *tensors[:5], d_out, d_lse), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> None:
        raise RuntimeError("anyattn.attention has no forward-mode derivative")


# `Function.apply` spends microseconds in Python on torch.func transforms, which have been refused by now.
attend = super(torch.autograd.Function, Attention).apply  # type: ignore[misc]


class Final(torch.autograd.Function):
    """Ties the first `count` tensors to the rest, on which they depend, so that differentiating them raises."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(None if tensor is None else tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(NO_SECOND_DERIVATIVE)
