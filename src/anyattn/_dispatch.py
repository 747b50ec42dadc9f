"""Runs one stage of a call on the backend that the plan names."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._backends import scratch
from ._backends.base import Unavailable
from ._device import describe
from ._features.arguments import plain
from ._features.autocast import autocast_for
from ._features.sequences import in_use
from ._features.statistics import sink_gradient
from ._plan import select
from ._problem import Call, Gradients, Problem, Repeat, Result, Stage, Upstream, problem_of, stats_dtype

_FORWARD, _BACKWARD = Stage.FORWARD, Stage.BACKWARD


def forward(call: Call, forced: str | None) -> Result:
    """Gradients must be off, or no operand may require one."""
    problem = call.problem if type(call) is Repeat else None
    if problem is not None or not is_empty(call):
        return _run(_FORWARD, call, forced, problem, False)
    batch, rows, heads, _ = call.q.shape
    stats = call.q.new_zeros((2, batch, heads, rows), dtype=stats_dtype(call.q.dtype))
    stats[1] = -torch.inf
    if call.sinks is not None and call.sequences:
        used = in_use(call.q_side, call.sequences, rows, call.q.device)
        stats[1] = torch.where(used[:, None], call.sinks[:, None], -torch.inf)
    return Result(call.q.new_zeros((batch, rows, heads, call.v.shape[3])), stats)


def backward(call: Call, result: Result, upstream: Upstream, forced: str | None) -> Gradients:
    if type(upstream.d_out) is not Tensor:
        upstream = upstream._replace(d_out=plain("the gradient of the output", upstream.d_out))
    if upstream.d_lse is not None:
        upstream = upstream._replace(d_lse=plain("the gradient of the LSE", upstream.d_lse))
    if not is_empty(call):
        return _run(_BACKWARD, call, forced, None, upstream.bias_needs_grad, result, upstream)
    dq, dk, dv = (tensor.new_zeros(tensor.shape) for tensor in (call.q, call.k, call.v))
    d_bias = call.bias.new_zeros(call.bias.shape) if call.bias is not None and upstream.bias_needs_grad else None
    delta = torch.zeros_like(result.stats[0]) if upstream.d_lse is None else -upstream.d_lse
    return Gradients(dq, dk, dv, d_bias, delta)


def gradients(
    call: Call, out: Tensor, stats: Tensor, upstream: Upstream, forced: str | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """Those of q, k, v, bias and sinks. `out` and `stats` may have been through a hook that changed their strides."""
    dq, dk, dv, d_bias, delta = backward(call, Result(out.contiguous(), stats.contiguous()), upstream, forced)
    return dq, dk, dv, d_bias, None if call.sinks is None else sink_gradient(call.sinks, stats, delta)


def is_empty(call: Call) -> bool:
    if not (call.q.numel() and call.k.numel()) or call.q.is_meta:
        return True
    return (call.q_side.packed and call.sequences == 0) or (call.pages is not None and call.columns == 0)


def _run(
    stage: Stage, call: Call, forced: str | None, problem: Problem | None, bias_needs_grad: bool, *arguments: Any
) -> Any:
    q = call.q
    device = q.device
    if q.is_cuda and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return _run(stage, call, forced, problem, bias_needs_grad, *arguments)
    if autocast_for(q) is not None:
        with torch.autocast(device.type, enabled=False):
            return _run(stage, call, forced, problem, bias_needs_grad, *arguments)
    facts = describe(device)
    if problem is None or problem.device is not facts:
        problem = problem_of(call, facts, bias_needs_grad)
    while True:
        choice = select.choose(problem, stage, forced)
        if choice.fixable:
            select.warn_once(choice)
        backend = select.BACKENDS[choice.backend]
        run: Any = backend.forward if stage is _FORWARD else backend.backward
        try:
            return run(call, *arguments, choice.config)
        except Unavailable as failure:
            select.record_failure(choice.backend, problem, stage, failure.refusal)
            continue
        except torch.cuda.OutOfMemoryError:
            if call.deterministic:  # other blocks would give other bits
                raise
        # Outside the handler, whose traceback holds what the failed pass had allocated.
        return scratch.with_less(device, partial(run, call, *arguments, choice.config))
