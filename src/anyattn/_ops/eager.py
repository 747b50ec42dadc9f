"""Autograd for calls that run at once. It spares them the host time of a custom operator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _dispatch
from .._features.flat import Form, Tensors
from .._problem import Result

NO_SECOND_DERIVATIVE = "anyattn.attention has no second derivative"


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        tensors, form, return_lse, result = arguments[5]
        out, stats = result or _dispatch.run(tensors, form)
        # All tensors are saved, so that checkpointing and offloading reach them and an edit in place is noticed.
        ctx.save_for_backward(out, stats, *tensors)
        ctx.form = form
        if not return_lse:
            return out, None
        ctx.set_materialize_grads(False)
        return out, stats.sum(0)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        d_out = torch.zeros_like(saved[0]) if d_out is None else d_out
        given = saved[2:], ctx.form, saved[0], saved[1], d_out, d_lse, ctx.needs_input_grad[3]
        if not torch.is_grad_enabled():
            return *_dispatch.gradients(*given), None
        with torch.no_grad():
            gradients = _dispatch.gradients(*given)
        return *Final.apply(len(gradients), *gradients, *saved[2:7], d_out, d_lse), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> None:
        raise RuntimeError("anyattn.attention has no forward-mode derivative")


# `Function.apply` spends microseconds in Python on torch.func transforms, which have been refused by now.
_apply = super(torch.autograd.Function, Attention).apply  # type: ignore[misc]


def attend(
    tensors: Tensors, form: Form, return_lse: bool, result: Result | None = None
) -> tuple[Tensor, Tensor | None]:
    """With `result`, the forward pass has already run."""
    return _apply(*tensors[:5], (tensors, form, return_lse, result))


class Final(torch.autograd.Function):
    """Ties the first `count` tensors to the rest, on which they depend, so that differentiating them raises."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(None if tensor is None else tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(NO_SECOND_DERIVATIVE)
