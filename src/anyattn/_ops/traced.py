"""The custom operators `anyattn::forward` and `anyattn::backward`, for torch 2.4 and later.

They plan when they run, so a traced graph holds no choice of kernel and is guarded on no length.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _dispatch
from .._features.flat import FIXED, call_of, flatten, numbers_of, tensors_of
from .._features.sequences import check_placed
from .._features.tracing import HAS_OPERATORS
from .._problem import Call, stats_dtype
from .eager import NO_SECOND_DERIVATIVE

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? alibi, Tensor? seed, Tensor? pages, "
    "Tensor? intervals, Tensor? q_starts, Tensor? q_used, Tensor? kv_starts, Tensor? kv_used, Tensor[] masks, "
    "SymInt[] sizes, bool[] flags, float scale, float? softcap, float dropout, str? backend"
)


def takes(call: Call) -> bool:
    """A predicate is a Python function, which an operator cannot be given."""
    return HAS_OPERATORS and not call.predicates


def arguments_of(call: Call, forced: str | None) -> tuple[Any, ...]:
    tensors, (sizes, flags, *values) = tensors_of(call), numbers_of(call)
    return (*tensors[:FIXED], list(tensors[FIXED:]), list(sizes), list(flags), *values, forced)


def attend(call: Call, forced: str | None, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    out, stats = torch.ops.anyattn.forward.default(*arguments_of(call, forced), return_lse)
    return out, stats.sum(0) if return_lse else None


def _call_of(arguments: tuple[Any, ...]) -> tuple[Call, str | None]:
    return call_of((*arguments[:FIXED], *arguments[FIXED]), arguments[FIXED + 1 : -1]), arguments[-1]


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, forced = _call_of(arguments[:-1])
    check_placed(call)
    out, stats = _dispatch.forward(call, forced)
    return out, stats


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    batch, rows, heads, _ = q.shape
    return q.new_empty((batch, rows, heads, v.shape[3])), q.new_empty(
        (2, batch, heads, rows), dtype=stats_dtype(q.dtype)
    )


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    out, stats, d_out, d_lse, bias_needs_grad = arguments[-5:]
    call, forced = _call_of(arguments[:-5])
    dq, dk, dv, *rest = _dispatch.gradients(*flatten(call, forced), out, stats, d_out, d_lse, bias_needs_grad)
    d_bias = rest[0] if bias_needs_grad else out.new_empty(0)
    return dq, dk, dv, d_bias, out.new_empty(0) if call.sinks is None else rest[-1]


def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, bias, sinks = arguments[:5]
    operands = (q, k, v, bias if arguments[-1] else None, sinks)
    return tuple(q.new_empty(0) if tensor is None else tensor.new_empty(tensor.shape) for tensor in operands)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:FIXED], *inputs[FIXED])
    ctx.rest = inputs[FIXED + 1 :]


def _differentiate(ctx: Any, d_out: Tensor, d_stats: Tensor) -> tuple[Any, ...]:
    (out, stats, *tensors), (*rest, return_lse), needed = ctx.saved_tensors, ctx.rest, ctx.needs_input_grad
    # The statistics are only ever used through their sum, so either half has the gradient of the LSE.
    d_lse, masks = d_stats[1] if return_lse else None, tensors[FIXED:]
    gradients = torch.ops.anyattn.backward.default(*tensors[:FIXED], masks, *rest, out, stats, d_out, d_lse, needed[3])
    found = [gradient if wanted else None for gradient, wanted in zip(gradients, needed)]
    return *found, *[None] * (FIXED - len(found)), [None] * len(masks), *[None] * len(ctx.rest)


def _refuse(ctx: Any, *gradients: Tensor) -> None:
    raise RuntimeError(NO_SECOND_DERIVATIVE)


def _register() -> None:
    schema = f"({_CALL}, bool return_lse) -> (Tensor, Tensor)"
    forward = torch.library.custom_op("anyattn::forward", _forward, mutates_args=(), schema=schema)
    forward.register_fake(_forward_shapes)
    forward.register_autograd(_differentiate, setup_context=_save)
    upstream = "Tensor out, Tensor stats, Tensor d_out, Tensor? d_lse, bool bias_needs_grad"
    schema = f"({_CALL}, {upstream}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    backward = torch.library.custom_op("anyattn::backward", _backward, mutates_args=(), schema=schema)
    backward.register_fake(_backward_shapes)
    backward.register_autograd(_refuse)


if HAS_OPERATORS:
    _register()
