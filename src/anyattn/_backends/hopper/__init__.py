"""CUDA kernels for sm90, compiled by NVRTC. docs/kernels.md explains them."""

from __future__ import annotations

import torch

from ..._call import Call, Gradients, Result, Upstream
from ..._problem import Feature, Problem, Stage
from ..._score.lowering import lower
from .. import sums
from ..base import Support
from ..cuda import nvrtc
from ..errors import Refusal, Unavailable
from ..tape import Recorder
from . import builds, config, forward_pass, fused_pass, operands, prepare, slab_pass
from .config import Config

SUPPORT = Support(
    (torch.float16, torch.bfloat16),
    range(8, 513),  # below 8, an accurate dq needs each row's own mean key, which only the Triton kernel computes
    frozenset(Feature) - {Feature.PAGED},
    wider_keys=576,
)


def refusals(problem: Problem, stage: Stage) -> list[Refusal]:
    if problem.device.kind != "cuda" or problem.device.capability != (9, 0):
        return [Refusal(f"needs an sm90 card (H100, H200), not {problem.device}")]
    found = SUPPORT.refusals(problem)
    if stage is Stage.BACKWARD and Feature.LARGE_SUM in problem.features:
        found.append(Refusal(f"does not fuse: {Feature.LARGE_SUM.value}"))
    try:
        nvrtc.version()
    except Unavailable as failure:
        found.append(failure.refusal)
    return found


def configure(problem: Problem, stage: Stage) -> Config:
    return config.forward(problem) if stage is Stage.FORWARD else config.backward(problem)


def forward(call: Call, config: Config, recorder: Recorder) -> Result:
    taken = operands.prepared(call)
    result = forward_pass.run(taken, config, recorder)
    return result if taken is call else Result(operands.trimmed(result.out, call.v), result.stats)


def backward(call: Call, result: Result, upstream: Upstream, config: Config, recorder: Recorder) -> Gradients:
    taken, out, d_out = operands.prepared(call), operands.readable(result.out), operands.readable(upstream.d_out)
    learned = builds.learned(call, upstream.bias_needs_grad)
    lowered = lower(taken, call.terms, True, learned)
    totals = sums.start(call, lowered.code, learned, recorder)
    job = prepare.Job(
        taken, Result(out, result.stats), upstream._replace(d_out=d_out), config, lowered, totals, recorder
    )
    found = fused_pass.run(job) if config.name == "backward" else slab_pass.run(job)
    dq, dk, dv = map(operands.trimmed, found[:3], call[:3])
    d_bias, d_captured = sums.finish(call, totals, recorder)
    return Gradients(dq, dk, dv, d_bias, d_captured, found.delta)
