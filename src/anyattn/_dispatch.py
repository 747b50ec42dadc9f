"""Runs one pass of a call on real tensors: from its tape if it has one, and otherwise on the planned backend.

The cache's key is all of the call's spec and the layout of each tensor, and never a tensor's contents.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from . import _proof, _settings
from ._backends import faults, scratch
from ._backends.errors import Unavailable
from ._backends.tape import Cache, Prepared, Recorder
from ._call import FEW_QUERIES, NAMED, Call, Gradients, Result, Spec, Tensors, Upstream, join, split, stats_dtype
from ._device import describe
from ._features import lengths, scales, selection
from ._features.autocast import autocast_for
from ._features.statistics import sink_gradients
from ._plan import select
from ._plan.plan import Choice
from ._problem import Problem, Stage, is_cache, problem_of, uses_tf32
from ._score.programs import untraced

_CHECKED, _BIAS = Call._fields.index("checked") - NAMED, Call._fields.index("bias")
_PAGES = Call._fields.index("pages")

served: Counter[str] = Counter()  # passes, by the name of their backend
_cache = Cache()


def forward(call: Call) -> Result:
    """Gradients must be off, or no operand may require one."""
    return run(*split(call))


def backward(call: Call, result: Result, upstream: Upstream) -> Gradients:
    tensors, spec = split(call)
    return run((*tensors, *result, *upstream[:2]), spec, upstream[2:])


def run(tensors: Tensors, spec: Spec, flags: tuple[bool, ...] = ()) -> Any:
    """A backward has the `flags` of an `Upstream`, and its tensors end with those of a `Result` and an `Upstream`."""
    q: Any = tensors[0]
    if q.is_cuda:
        device = q.get_device()
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return run(tensors, spec, flags)
        faults.raise_any()
        stream, capturing = torch._C._cuda_getCurrentRawStream(device), torch._C._cuda_isCurrentStreamCapturing()
        key: list[Hashable] = [spec, flags, device, stream, capturing, _settings.scratch_setting(), uses_tf32(q)]
    else:
        key = [spec, flags, q.device]
    if _settings.checking() and not q.is_meta:
        _read_values(join(tensors, spec))
    if spec[0] and untraced(spec):  # a key would keep the function's variables alive
        return _plan_and_run(Prepared(), tensors, spec, flags, [])
    addresses: list[int] = []
    layouts: list[Any] = []
    for n, x in enumerate(tensors):
        if x is not None:
            addresses.append(address := x.data_ptr())
            layouts.append((n, x.shape, x.stride(), x.dtype, address & 15))
    rows = layouts[0][1][1]
    grows = rows <= FEW_QUERIES and not flags and tensors[_PAGES] is None and is_cache(rows, layouts[1][1][1])
    measures = _take_measures(layouts) if grows else []
    if spec[0] or tensors[_BIAS] is not None:
        for x in (tensors[_BIAS], *tensors[NAMED : len(tensors) - 4 * bool(flags)]):
            if x is not None and x.dim() == 4 and x.shape[3] % 8:  # whether a row's last vector can be read
                key += x.storage_offset(), x.untyped_storage().nbytes()
    prepared = _cache.prepared(*key, *layouts)
    if (tape := prepared.tape) is not None:
        if tape.fixed_measures not in (None, measures):
            prepared.choice = prepared.tape = None
        elif (found := tape.play(measures, addresses)) is not None:
            served[prepared.choice.backend] += 1
            return found
    return _plan_and_run(prepared, tensors, spec, flags, measures)


def _read_values(call: Call) -> None:
    """Raises now what a kernel would report later."""
    if not call.checked:
        lengths.read_call(call)
    if call.selections and call.sequences:
        selection.check(call)


def _take_measures(layouts: list[Any]) -> list[int]:
    """Those of a cache's k and v. Their layouts keep only the rough length, and whether the strides are aligned."""
    measures: list[int] = []
    for at in 1, 2:
        _, (batch, length, heads, dim), (a, b, c, d), dtype, alignment = layouts[at]
        measures += length, a, b, c
        layouts[at] = batch, length.bit_length(), heads, dim, (a | b | c) & 15, b > 0, d, dtype, alignment
    return measures


def _plan_and_run(
    prepared: Prepared, tensors: Tensors, spec: Spec, flags: tuple[bool, ...], measures: list[int]
) -> Any:
    q: Any = tensors[0]
    if autocast_for(q) is not None:
        with torch.autocast(q.device.type, enabled=False):
            return _plan_and_run(prepared, tensors, spec, flags, measures)
    recorder = Recorder(q.device, tensors, measures)
    call, more = join(recorder.operands, spec), _given(recorder.operands[-4:], flags)
    if more:
        scales.refuse_derivatives(call)
    if q.is_meta or not (q.numel() and call.k.numel() and call.sequences and call.columns):
        return _no_gradients(call, *more) if more else _no_result(call)
    stage = Stage.BACKWARD if more else Stage.FORWARD
    first = prepared.choice is None
    while True:
        if prepared.choice is None:
            problem = problem_of(call, describe(q.device), bool(flags) and flags[0])
            prepared.choice = _proved_choice(problem, stage, call)
            select.warn_once(prepared.choice)
        choice = prepared.choice
        work = getattr(select.BACKENDS[choice.backend], stage.value)
        try:
            found = work(call, *more, choice.config, recorder)
            if first:
                prepared.tape = recorder.tape(found)
        except Unavailable as failure:
            problem = problem_of(call, describe(q.device), bool(flags) and flags[0])
            select.record_failure(choice.backend, problem, stage, failure.refusal)
            prepared.choice, first = None, True
            recorder.restart()
            continue
        except RuntimeError as error:
            if call.deterministic or not scratch.is_exhausted(error):  # smaller blocks would give other bits
                raise
            found = None
        if found is None:  # outside the handler, whose traceback holds what the failed pass had allocated
            found = scratch.with_less(q.device, lambda: work(call, *more, choice.config, recorder.restart()))  # noqa: B023
        served[choice.backend] += 1
        return found


def _proved_choice(problem: Problem, stage: Stage, call: Call) -> Choice:
    while True:
        choice = select.choose(problem, stage, call.backend)
        if (refusal := _proof.refusal(choice.backend, problem, stage, call.q.device)) is None:
            return choice
        select.record_failure(choice.backend, problem, stage, refusal)


def _given(tensors: tuple[Any, ...], flags: tuple[bool, ...]) -> tuple[Any, ...]:
    if not flags:
        return ()
    out, stats, d_out, d_lse = tensors  # a hook may have changed the strides of the result since it was saved
    return Result(out.contiguous(), stats.contiguous()), Upstream(d_out, d_lse, *flags)


def _no_result(call: Call) -> Result:
    batch, rows, heads, _ = call.q.shape
    stats = call.q.new_zeros((2, batch, heads, rows), dtype=stats_dtype(call.q.dtype))
    stats[1] = -torch.inf
    if call.sinks is not None and call.sequences:
        used = lengths.in_use(call.q_side, call.sequences, rows, call.q.device)
        stats[1] = torch.where(used[:, None], call.sinks[:, None], -torch.inf)
    return Result(call.q.new_zeros((batch, rows, heads, call.v.shape[3])), stats)


def _no_gradients(call: Call, result: Result, upstream: Upstream) -> Gradients:
    dq, dk, dv = (tensor.new_zeros(tensor.shape) for tensor in (call.q, call.k, call.v))
    d_bias = call.bias.new_zeros(call.bias.shape) if call.bias is not None and upstream.bias_needs_grad else None
    delta: Tensor = torch.zeros_like(result.stats[0]) if upstream.d_lse is None else -upstream.d_lse
    d_sinks = None if call.sinks is None else sink_gradients(call.sinks, result.stats, delta)
    return Gradients(dq, dk, dv, d_bias, d_sinks, None if call.captured is None else torch.zeros_like(call.captured))
