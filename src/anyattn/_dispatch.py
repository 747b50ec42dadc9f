"""Runs one pass of a call: from its tape, or on the backend that the plan names."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _settings
from ._backends import scratch
from ._backends import tape as replay
from ._backends.base import Unavailable
from ._device import describe
from ._features.arguments import plain
from ._features.autocast import autocast_for
from ._features.flat import Form, Tensors, flatten, unflatten
from ._features.sequences import in_use
from ._features.statistics import sink_gradient
from ._plan import select
from ._problem import Call, Gradients, Result, Stage, Upstream, problem_of, stats_dtype, uses_tf32


def forward(call: Call, forced: str | None) -> Result:
    """Gradients must be off, or no operand may require one."""
    return run(*flatten(call, forced))


def backward(call: Call, result: Result, upstream: Upstream, forced: str | None) -> Gradients:
    return run(*flatten(call, forced), (*result, *_plain(*upstream[:2]), *upstream[2:]))


def gradients(
    tensors: Tensors, form: Form, out: Tensor, stats: Tensor, d_out: Tensor, d_lse: Tensor | None, bias_needs_grad: bool
) -> tuple[Any, ...]:
    """Those of q, k and v, and of the bias and the sinks if the call has them."""
    if type(d_out) is not Tensor or d_lse is not None:
        d_out, d_lse = _plain(d_out, d_lse)
    found = run(tensors, form, (out, stats, d_out, d_lse, bias_needs_grad, False))
    count = 3 + form.has_bias
    return (*found[:count], sink_gradient(tensors[count], stats, found.delta)) if form.has_sinks else found[:count]


def run(tensors: Tensors, form: Form, given: tuple[Any, ...] = ()) -> Any:
    """A backward is `given` the fields of a `Result` and of an `Upstream`."""
    q, entry = tensors[0], None
    if q.is_cuda:
        if q.get_device() != torch._C._cuda_getDevice():
            with torch.cuda.device(q.device):
                return run(tensors, form, given)
        if not form.predicates:
            entry, addresses = entry_of(tensors, form, given)
            if entry.tape is not None and (found := entry.tape.play(addresses)) is not None:
                return found
    call = unflatten(tensors, form)
    # A hook may have changed the strides of the result since it was saved.
    more = (Result(given[0].contiguous(), given[1].contiguous()), Upstream(*given[2:])) if given else ()
    if _is_empty(call):
        return _no_gradients(call, *more) if more else _no_result(call)
    found, recorder = _plan(call, form.forced, *more)
    if entry is not None and recorder is not None:
        entry.note(recorder, tensors + given[:4], found)
    return found


def entry_of(tensors: Tensors, form: Form, given: tuple[Any, ...] = ()) -> tuple[replay.Entry, list[int]]:
    """Where the tape of a pass on the current GPU is kept, and the addresses to play it with."""
    facts: tuple[Any, ...] = form, given[4:], conditions(tensors[0])
    if form.has_bias or form.masks:  # vectors are read only where the storage has room for them
        grids = tensors[3 : 3 + form.has_bias] + tensors[len(tensors) - form.masks :]
        facts += tuple([(x.storage_offset(), x.untyped_storage().nbytes()) for x in grids])
    return replay.find(facts, tensors + given[:4])


def conditions(q: Tensor) -> tuple[Any, ...]:
    """What a pass on a GPU depends on, beside its arguments."""
    if not q.is_cuda:
        return ()
    device = torch._C._cuda_getDevice()
    stream, capturing = torch._C._cuda_getCurrentRawStream(device), torch._C._cuda_isCurrentStreamCapturing()
    return device, q.get_device(), stream, capturing, _settings.scratch_text(), uses_tf32(q)


def _plain(d_out: Tensor, d_lse: Tensor | None) -> tuple[Tensor, Tensor | None]:
    d_out = plain("the gradient of the output", d_out)
    return d_out, None if d_lse is None else plain("the gradient of the LSE", d_lse)


def _is_empty(call: Call) -> bool:
    if not (call.q.numel() and call.k.numel()) or call.q.is_meta:
        return True
    return (call.q_side.packed and call.sequences == 0) or (call.pages is not None and call.columns == 0)


def _no_result(call: Call) -> Result:
    batch, rows, heads, _ = call.q.shape
    stats = call.q.new_zeros((2, batch, heads, rows), dtype=stats_dtype(call.q.dtype))
    stats[1] = -torch.inf
    if call.sinks is not None and call.sequences:
        used = in_use(call.q_side, call.sequences, rows, call.q.device)
        stats[1] = torch.where(used[:, None], call.sinks[:, None], -torch.inf)
    return Result(call.q.new_zeros((batch, rows, heads, call.v.shape[3])), stats)


def _no_gradients(call: Call, result: Result, upstream: Upstream) -> Gradients:
    dq, dk, dv = (tensor.new_zeros(tensor.shape) for tensor in (call.q, call.k, call.v))
    d_bias = call.bias.new_zeros(call.bias.shape) if call.bias is not None and upstream.bias_needs_grad else None
    delta = torch.zeros_like(result.stats[0]) if upstream.d_lse is None else -upstream.d_lse
    return Gradients(dq, dk, dv, d_bias, delta)


def _plan(call: Call, forced: str | None, *more: Any) -> tuple[Any, replay.Recorder | None]:
    """What the planned backend returns, and its recorder unless it was short of memory."""
    device, stage = call.q.device, Stage.BACKWARD if more else Stage.FORWARD
    if autocast_for(call.q) is not None:
        with torch.autocast(device.type, enabled=False):
            return _plan(call, forced, *more)
    problem = problem_of(call, describe(device), bool(more) and more[1].bias_needs_grad)

    def attempt() -> tuple[Any, replay.Recorder]:
        backend, recorder = select.BACKENDS[choice.backend], replay.Recorder(device)
        work: Any = backend.backward if more else backend.forward
        return work(call, *more, choice.config, recorder), recorder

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
