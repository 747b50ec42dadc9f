"""Runs one stage of a call from its tape, or on the backend that the plan names."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._backends import replay, scratch
from ._backends.base import Unavailable
from ._device import describe
from ._features.arguments import plain
from ._features.autocast import autocast_for
from ._features.flat import numbers_of, tensors_of
from ._features.sequences import in_use
from ._features.statistics import sink_gradient
from ._plan import select
from ._problem import Call, Gradients, Result, Stage, Upstream, problem_of, stats_dtype, uses_tf32

_FORWARD, _BACKWARD = Stage.FORWARD, Stage.BACKWARD


def forward(call: Call, forced: str | None) -> Result:
    """Gradients must be off, or no operand may require one."""
    if not _is_empty(call):
        return _run(_FORWARD, call, forced)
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
    if not _is_empty(call):
        return _run(_BACKWARD, call, forced, result, upstream)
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


def _is_empty(call: Call) -> bool:
    if not (call.q.numel() and call.k.numel()) or call.q.is_meta:
        return True
    return (call.q_side.packed and call.sequences == 0) or (call.pages is not None and call.columns == 0)


def _run(stage: Stage, call: Call, forced: str | None, *given: Any) -> Any:
    """A backward is given the result and the upstream gradients."""
    q = call.q
    if not q.is_cuda:
        return _plan(stage, call, forced, *given)[0]
    device = q.device
    if device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return _run(stage, call, forced, *given)
    inputs, facts = tensors_of(call), _facts(call, forced, device)
    if given:
        result, upstream = given
        inputs, facts = inputs + result + upstream[:2], facts + upstream[2:]
    entry, addresses = replay.find(facts, inputs)
    if entry.tape is not None:
        try:
            return entry.tape.play(addresses)
        except torch.cuda.OutOfMemoryError:
            pass  # the plan may get by with less
    found, log = _plan(stage, call, forced, *given)
    if log is not None:
        entry.note(log, inputs, found)
    return found


def _facts(call: Call, forced: str | None, device: torch.device) -> tuple[Any, ...]:
    """What a pass on a GPU depends on, beside the layout of its tensors."""
    sizes, flags, *values = numbers_of(call)
    stream = torch._C._cuda_getCurrentRawStream(device.index), torch._C._cuda_isCurrentStreamCapturing()
    facts: tuple[Any, ...] = (forced, device, stream, scratch.cap(device), uses_tf32(call.q), not call.predicates)
    for grid in (call.bias, *[keep.tensor for keep in call.keeps]):
        if grid is not None:  # vectors are read only where the storage has room for them
            facts += (grid.storage_offset(), grid.untyped_storage().nbytes())
    return (*facts, *sizes, *flags, *values)


def _plan(stage: Stage, call: Call, forced: str | None, *given: Any) -> tuple[Any, replay.Log | None]:
    """What the planned backend returns, and its log unless it was short of memory."""
    device = call.q.device
    if autocast_for(call.q) is not None:
        with torch.autocast(device.type, enabled=False):
            return _plan(stage, call, forced, *given)
    problem = problem_of(call, describe(device), stage is _BACKWARD and given[1].bias_needs_grad)

    def attempt() -> tuple[Any, replay.Log]:
        backend, log = select.BACKENDS[choice.backend], replay.Log(device)
        run: Any = backend.forward if stage is _FORWARD else backend.backward
        return run(call, *given, choice.config, log), log

    while True:
        choice = select.choose(problem, stage, forced)
        if choice.fixable:
            select.warn_once(choice)
        try:
            return attempt()
        except Unavailable as failure:
            select.record_failure(choice.backend, problem, stage, failure.refusal)
            continue
        except torch.cuda.OutOfMemoryError:
            if call.deterministic:  # other blocks would give other bits
                raise
        # Outside the handler, whose traceback holds what the failed pass had allocated.
        return scratch.with_less(device, attempt)[0], None
