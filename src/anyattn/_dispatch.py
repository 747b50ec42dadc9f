"""Runs one stage of a call on the backend that the plan names."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from ._backends.base import Unavailable
from ._device import describe
from ._plan import select
from ._problem import Call, Gradients, Result, Stage, Upstream, problem_of, stats_dtype


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype that autocast asks for on that kind of device, if it is on."""
    if hasattr(torch, "get_autocast_dtype"):
        on = device_type != "meta" and torch.is_autocast_enabled(device_type)
        return torch.get_autocast_dtype(device_type) if on else None
    if device_type == "cuda" and torch.is_autocast_enabled():
        return torch.get_autocast_gpu_dtype()
    return torch.get_autocast_cpu_dtype() if device_type == "cpu" and torch.is_autocast_cpu_enabled() else None


def forward(call: Call, forced: str | None) -> Result:
    if not _is_empty(call):
        return _run(Stage.FORWARD, call, forced, False)
    batch, rows, heads, _ = call.q.shape
    stats = call.q.new_zeros((2, batch, heads, rows), dtype=stats_dtype(call.q.dtype))
    stats[1] = -torch.inf if call.sinks is None else call.sinks[:, None]
    return Result(call.q.new_zeros((batch, rows, heads, call.v.shape[3])), stats)


def backward(call: Call, result: Result, upstream: Upstream, forced: str | None) -> Gradients:
    if not _is_empty(call):
        return _run(Stage.BACKWARD, call, forced, upstream.bias_needs_grad, result, upstream)
    dq, dk, dv = (tensor.new_zeros(tensor.shape) for tensor in (call.q, call.k, call.v))
    d_bias = call.bias.new_zeros(call.bias.shape) if call.bias is not None and upstream.bias_needs_grad else None
    delta = torch.zeros_like(result.stats[0]) if upstream.d_lse is None else -upstream.d_lse
    return Gradients(dq, dk, dv, d_bias, delta)


def sink_gradient(sinks: Tensor, stats: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key with a zero value, so its score's gradient is `-probability * delta`."""
    shift, log_sum = stats
    share = (sinks[:, None] - shift - log_sum).exp()
    return -torch.where(log_sum == -torch.inf, 0, share * delta).sum((0, 2))


def _is_empty(call: Call) -> bool:
    return call.q.numel() == 0 or call.k.numel() == 0 or call.sequences == 0 or call.columns == 0 or call.q.is_meta


def _run(stage: Stage, call: Call, forced: str | None, bias_needs_grad: bool, *arguments: Any) -> Any:
    device = call.q.device
    problem = problem_of(call, describe(device), bias_needs_grad)
    with contextlib.ExitStack() as scope:
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            scope.enter_context(torch.cuda.device(device))
        if autocast_dtype(device.type) is not None:
            scope.enter_context(torch.autocast(device.type, enabled=False))
        while True:
            choice = select.choose(problem, stage, forced)
            select.warn_if_fixable(choice)
            try:
                return getattr(select.BACKENDS[choice.backend], stage.value)(call, *arguments, choice.config)
            except Unavailable as failure:
                select.record_failure(choice.backend, problem, stage, failure.refusal)
