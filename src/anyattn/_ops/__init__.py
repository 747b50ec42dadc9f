"""Autograd, written once for all backends: `eager` for real tensors, `traced` for tracers such as torch.compile."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _dispatch
from .._features.flat import flatten
from .._features.tracing import is_compiling
from .._problem import Call
from . import eager, traced

_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracing = torch._C._get_tracing_state
_transforming = torch._C._are_functorch_transforms_active


def attend(call: Call, forced: str | None, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    """The output `[batch, rows, heads, value_dim]` and, if asked for, the LSE `[batch, heads, rows]`."""
    if is_compiling():
        if traced.takes(call):
            return traced.attend(call, forced, return_lse)
        return torch.compiler.disable(_attend_now)(call, forced, return_lse)
    # Fake tensors, make_fx and selective checkpointing must see one operator, not the kernels behind it.
    if _dispatch_modes() and traced.takes(call):
        return traced.attend(call, forced, return_lse)
    return _attend_now(call, forced, return_lse)


def is_plainly_eager() -> bool:
    """No tracer, transform or forward-mode differentiation is at work."""
    return not (
        is_compiling() or _dispatch_modes() or _transforming() or _jit_tracing() or forward_ad._current_level >= 0
    )


def _attend_now(call: Call, forced: str | None, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    if _transforming():
        raise RuntimeError("anyattn.attention does not work inside torch.func transforms, such as vmap and grad")
    if _jit_tracing():  # it would record the allocations and miss the kernels
        raise RuntimeError("anyattn.attention does not work under torch.jit.trace; use torch.compile or torch.export")
    q, k, v, bias, sinks = call.q, call.k, call.v, call.bias, call.sinks
    learned = (bias is not None and bias.requires_grad) or (sinks is not None and sinks.requires_grad)
    wanted = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad or learned)
    if wanted or forward_ad._current_level >= 0:  # in forward mode it raises, where a kernel would drop the tangents
        return eager.attend(*flatten(call, forced), return_lse)
    out, stats = _dispatch.forward(call, forced)
    return out, stats.sum(0) if return_lse else None
