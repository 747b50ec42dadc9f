"""CUDA kernels for sm90, compiled by NVRTC. docs/kernels.md explains them."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ..._call import Call, Gradients, Result, Upstream
from ..._features.scales import USUAL_FLOAT8
from ..._problem import Feature, Problem, Stage
from .. import selected
from ..base import Support
from ..cuda import lists, nvrtc, passes
from ..errors import Refusal, Unavailable
from ..tape import Recorder
from . import config, forward_pass, fused_pass, selected_pass, slab_pass
from .config import Config

SUPPORT = Support(
    (torch.float16, torch.bfloat16),
    range(8, 513),  # below 8, an accurate dq needs each row's own mean key, which only the Triton kernel computes
    frozenset(Feature) - {Feature.SELECTED_AND_MORE},
    wider_keys=576,
    caches=USUAL_FLOAT8,
)
_OLDEST_NVRTC, _NEWER_NVRTC = (12, 1), "use a torch that was built for CUDA 12.1 or later"


def refusals(problem: Problem, stage: Stage) -> list[Refusal]:
    if problem.device.kind != "cuda" or problem.device.capability != (9, 0):
        return [Refusal(f"needs an sm90 card (H100, H200), not {problem.device}")]
    found = SUPPORT.refusals(problem) + passes.refusals(problem, stage)
    if Feature.SELECTED in problem.features:
        if problem.kv_dtype is not None or Feature.KV_SCALE in problem.features:
            found.append(Refusal("takes selected keys without float8 or kv_scale"))
    elif Feature.PAGED in problem.features:
        found += map(Refusal, _limits_on_pages(problem, stage))
    if problem.kv_dtype is not None and (config.is_wide(problem) or (problem.dim | problem.value_dim) % 16):
        found.append(Refusal("takes float8 at head dims that are multiples of 16, up to 256"))
    try:
        if (version := nvrtc.version()) < _OLDEST_NVRTC:
            found.append(Refusal("needs NVRTC 12.1 or later, not {}.{}".format(*version), _NEWER_NVRTC))
    except Unavailable as failure:
        found.append(failure.refusal)
    return found


def _limits_on_pages(problem: Problem, stage: Stage) -> Iterator[str]:
    if stage is Stage.BACKWARD:
        yield "takes no pages"
    elif problem.features & config.MASKS:
        yield "takes pages under no mask but a causal one, a window or a band"
    elif config.gathers(problem) and config.is_wide(problem) and not config.is_latent(problem):
        yield "takes pages of such wide heads only if their size is a multiple of 8, and without kv_starts"


def configure(problem: Problem, stage: Stage) -> Config:
    if stage is Stage.FORWARD:
        return config.forward(problem)
    # selected_backward.cu adds to dK and dV in any order.
    return config.backward(selected.problem(problem, stage) if problem.deterministic else problem)


def forward(call: Call, config: Config, recorder: Recorder) -> Result:
    return passes.forward(selected_pass.forward if call.selections else forward_pass.run, call, config, recorder)


def backward(call: Call, result: Result, upstream: Upstream, config: Config, recorder: Recorder) -> Gradients:
    if call.selections and call.deterministic:
        return selected.backward(backward, call, lists.run(call, recorder), result, upstream, config)
    runs = {"backward_slab": slab_pass.run, "selected_backward": selected_pass.backward}
    return passes.backward(runs.get(config.name, fused_pass.run), call, result, upstream, config, recorder)
