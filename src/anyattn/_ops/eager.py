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
    """Its inputs are those of the call's tensors that may get a gradient."""

    @staticmethod
    def forward(ctx: Any, given: tuple[Any, ...], *_: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        tensors, form, return_lse, result = given
        out, stats = result or _dispatch.run(tensors, form)
        # All tensors are saved, so that checkpointing and offloading reach them and an edit in place is noticed.
        ctx.save_for_backward(out, stats, *tensors)
        ctx.form = form
        if not return_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, stats.sum(0)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        saved, form = ctx.saved_tensors, ctx.form
        d_out = torch.zeros_like(saved[0]) if d_out is None else d_out
        given = saved[2:], form, saved[0], saved[1], d_out, d_lse, form.has_bias and ctx.needs_input_grad[4]
        if not torch.is_grad_enabled():
            return None, *_dispatch.gradients(*given)
        with torch.no_grad():
            gradients = _dispatch.gradients(*given)
        return None, *Final.apply(len(gradients), *gradients, *saved[2 : 2 + len(gradients)], d_out, d_lse)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> None:
        raise RuntimeError("anyattn.attention has no forward-mode derivative")


# `Function.apply` spends microseconds in Python on torch.func transforms, which have been refused by now.
# The node's `apply` would first choose between `backward` and `vjp`.
_apply = super(torch.autograd.Function, Attention).apply  # type: ignore[misc]
Attention._backward_cls.apply = Attention.backward  # type: ignore[attr-defined]


def attend(
    tensors: Tensors, form: Form, return_lse: bool, result: Result | None = None
) -> tuple[Tensor, Tensor | None]:
    """With `result`, the forward pass has already run."""
    found = _apply((tensors, form, return_lse, result), *tensors[: 3 + form.has_bias + form.has_sinks])
    return found if return_lse else (found, None)


class Final(torch.autograd.Function):
    """Ties the first `count` tensors to the rest, on which they depend, so that differentiating them raises."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(None if tensor is None else tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(NO_SECOND_DERIVATIVE)
