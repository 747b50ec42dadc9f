"""What surrounds the kernels of either pass: aligned operands, and the gradients of other tensors."""

from __future__ import annotations

from typing import Any, Callable

from ..._call import Call, Gradients, Result, Upstream
from ..._problem import Feature, Problem, Stage
from ..._score.lowering import Code, lower
from .. import sums
from ..errors import Refusal
from ..tape import Recorder
from . import operands
from .prepare import Job


def refusals(problem: Problem, stage: Stage) -> list[Refusal]:
    is_refused = stage is Stage.BACKWARD and Feature.LARGE_SUM in problem.features
    return [Refusal(f"does not fuse: {Feature.LARGE_SUM.value}")] * is_refused


def forward(run: Callable[[Call, Any, Recorder], Result], call: Call, config: Any, recorder: Recorder) -> Result:
    taken = operands.prepared(call)
    result = run(taken, config, recorder)
    return result if taken is call else Result(operands.trimmed(result.out, call.v), result.stats)


def backward(
    run: Callable[[Job, Any], Gradients],
    call: Call,
    result: Result,
    upstream: Upstream,
    config: Any,
    recorder: Recorder,
) -> Gradients:
    taken, out, d_out = operands.prepared(call), operands.readable(result.out), operands.readable(upstream.d_out)
    learned = _learned(call, upstream.bias_needs_grad)
    lowered = lower(taken, () if call.selections else call.terms, True, learned)  # lists have applied the mask
    totals = sums.start(call, lowered.code, learned, recorder)
    found = run(
        Job(taken, Result(out, result.stats), upstream._replace(d_out=d_out), lowered, totals, recorder), config
    )
    dq, dk, dv = map(operands.trimmed, found[:3], call[:3])
    d_bias, d_captured = sums.finish(call, totals, recorder)
    return Gradients(dq, dk, dv, d_bias, found.d_sinks, d_captured)


def likely_backward(call: Call) -> Code:
    """As far as a forward pass can tell."""
    return lower(call, call.terms, True, _learned(call, call.bias is not None and call.bias.requires_grad)).code


def _learned(call: Call, bias_needs_grad: bool) -> list[str]:
    return ["bias"] * bias_needs_grad + ["captured"] * (call.captured is not None)
