"""CUDA kernels for sm90, compiled by NVRTC. docs/kernels.md explains them."""

from __future__ import annotations

import importlib.util
from functools import cache

import torch

from ..._call import Call, Gradients, Result, Upstream
from ..._problem import Feature, Problem, Stage
from ..base import Support
from ..errors import Refusal
from ..tape import Recorder
from . import config, forward_pass, fused_pass, operands, slab_pass
from .compiler import INSTALL
from .config import Config

SUPPORT = Support(
    (torch.float16, torch.bfloat16),
    range(8, 513),  # below 8, an accurate dq needs each row's own mean key, which only the Triton kernel computes
    frozenset({Feature.BAND, Feature.PACKED, Feature.PADDED, Feature.SOFTCAP, Feature.SINKS}),
    wider_keys=576,
)


def refusals(problem: Problem, stage: Stage) -> list[Refusal]:
    if problem.device.kind != "cuda" or problem.device.capability != (9, 0):
        return [Refusal(f"needs an sm90 card (H100, H200), not {problem.device}")]
    found = SUPPORT.refusals(problem)
    if not _has_bindings():
        found.append(Refusal("cuda-bindings is not installed", INSTALL))
    return found


def configure(problem: Problem, stage: Stage) -> Config:
    return config.forward(problem) if stage is Stage.FORWARD else config.backward(problem)


def forward(call: Call, config: Config, recorder: Recorder) -> Result:
    taken = operands.prepared(call)
    result = forward_pass.run(taken, config, recorder)
    return result if taken is call else Result(operands.trimmed(result.out, call.v), result.stats)


def backward(call: Call, result: Result, upstream: Upstream, config: Config, recorder: Recorder) -> Gradients:
    run = fused_pass.run if config.kernel.name == "backward" else slab_pass.run
    taken, out, d_out = operands.prepared(call), operands.readable(result.out), operands.readable(upstream.d_out)
    if taken is call and out is result.out and d_out is upstream.d_out:
        return run(call, result, upstream, config, recorder)
    dq, dk, dv, _, delta = run(taken, Result(out, result.stats), upstream._replace(d_out=d_out), config, recorder)
    factor = operands.q_factor(call.scale)
    if factor != 1:
        dq *= factor
    dq, dk, dv = map(operands.trimmed, (dq, dk, dv), call[:3])
    return Gradients(dq, dk, dv, None, delta)


@cache
def _has_bindings() -> bool:
    return bool(importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"))
