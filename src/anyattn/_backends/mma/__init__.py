"""CUDA kernels on `mma.sync`, for every NVIDIA card from the V100 on. docs/mma.md explains them."""

from __future__ import annotations

import torch

from ..._call import Call, Gradients, Result, Upstream
from ..._features.scales import USUAL_FLOAT8
from ..._problem import Feature, Problem, Stage
from .. import pages, selected
from ..base import Support, dtype_name
from ..cuda import lists, nvrtc, passes
from ..errors import Refusal, Unavailable
from ..tape import Recorder
from . import backward_pass, config, forward_pass, short_pass, slab_pass
from .config import Config

SUPPORT = Support(
    (torch.float16, torch.bfloat16, torch.float32),
    range(8, 513),  # as `hopper`
    frozenset(Feature) - {Feature.SELECTED_AND_MORE},
    wider_keys=576,
    caches=USUAL_FLOAT8,
)


def refusals(problem: Problem, stage: Stage) -> list[Refusal]:
    device = problem.device
    if device.kind != "cuda" or device.capability < (7, 0):
        return [Refusal(f"needs an NVIDIA card of sm70 or later, not {device}")]
    found = SUPPORT.refusals(problem) + passes.refusals(problem, stage)
    if not found and not configure(problem, stage).kernels:
        heads = f"{dtype_name(problem.dtype)} heads of {max(problem.dim, problem.value_dim)}"
        found.append(Refusal(f"has no tiles of {heads} that fit the shared memory of {device}"))
    try:
        nvrtc.version()
    except Unavailable as failure:
        found.append(failure.refusal)
    return found


def configure(problem: Problem, stage: Stage) -> Config:
    problem = selected.problem(problem, stage)
    return config.forward(problem) if stage is Stage.FORWARD else config.backward(problem)


def forward(call: Call, config: Config, recorder: Recorder) -> Result:
    if call.selections:
        return selected.forward(forward, call, lists.run(call, recorder), config)
    run = short_pass.forward if config.is_short else forward_pass.run
    return passes.forward(run, call, config, recorder)


def backward(call: Call, result: Result, upstream: Upstream, config: Config, recorder: Recorder) -> Gradients:
    if call.selections:
        return selected.backward(backward, call, lists.run(call, recorder), result, upstream, config)
    if call.pages is not None:
        return pages.backward(backward, call, call.pages, result, upstream, config)
    runs = {"backward": backward_pass.run, "short_backward": short_pass.backward, "slab_scores": slab_pass.run}
    return passes.backward(runs[config.name], call, result, upstream, config, recorder)
