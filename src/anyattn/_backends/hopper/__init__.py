"""CUDA kernels for sm90, compiled by NVRTC. docs/kernels.md explains them."""

from __future__ import annotations

import importlib.util

import torch

from ..._problem import Call, Feature, Gradients, Problem, Result, Stage, Upstream
from ..base import Refusal, Support
from . import config, forward_pass, fused_pass, operands, slab_pass
from .compiler import INSTALL
from .config import Config

SUPPORT = Support(
    (torch.float16, torch.bfloat16),
    range(1, 513),
    frozenset({Feature.BAND, Feature.PACKED, Feature.PADDED, Feature.SOFTCAP, Feature.SINKS}),
)


def refusals(problem: Problem, stage: Stage) -> list[Refusal]:
    if problem.device.kind != "cuda" or problem.device.capability != (9, 0):
        return [Refusal(f"needs an sm90 card (H100, H200), not {problem.device}")]
    found = SUPPORT.refusals(problem)
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        found.append(Refusal("cuda-bindings is not installed", INSTALL))
    return found


def configure(problem: Problem, stage: Stage) -> Config:
    return config.forward(problem) if stage is Stage.FORWARD else config.backward(problem)


def forward(call: Call, config: Config) -> Result:
    out, stats = forward_pass.run(operands.prepared(call), config)
    return Result(operands.trimmed(out, call.v), stats)


def backward(call: Call, result: Result, upstream: Upstream, config: Config) -> Gradients:
    run = fused_pass.run if config.kernel.name == "backward" else slab_pass.run
    result = Result(operands.readable(result.out), result.stats)
    upstream = upstream._replace(d_out=operands.readable(upstream.d_out))
    dq, dk, dv, _, delta = run(operands.prepared(call), result, upstream, config)
    factor = operands.q_factor(call.scale)
    if factor != 1:
        dq *= factor
    dq, dk, dv = map(operands.trimmed, (dq, dk, dv), call[:3])
    return Gradients(dq, dk, dv, None, delta)
