"""The `triton` backend: every option, dtype and head dim up to 1024, on sm80 and later."""

from __future__ import annotations

import importlib.metadata
import importlib.util
from functools import cache
from types import ModuleType

import torch

from ..._call import Call, Gradients, Result, Upstream
from ..._features.scales import FLOAT8
from ..._problem import Feature, Problem, Stage
from .. import selected
from ..base import Support
from ..cuda import lists
from ..errors import Refusal, Unavailable
from ..tape import Recorder
from . import config
from .config import Config

SUPPORT = Support(
    (torch.float16, torch.bfloat16, torch.float32),
    range(1, 1025),
    frozenset(Feature) - {Feature.SELECTED_AND_MORE},
    caches=FLOAT8,
)

_OLDEST = (3, 4)
_TRIED, _NEWEST_CARD = (3, 6), (12, 1)  # for a newer card, that Triton's LLVM would abort the process
_UPGRADE = "use torch 2.8 or later for CUDA or ROCm, which brings a Triton that fits it"


def refusals(problem: Problem, stage: Stage) -> list[Refusal]:
    device, found = problem.device, SUPPORT.refusals(problem)
    if stage is Stage.BACKWARD and {Feature.LARGE_SUM, Feature.SCORE} <= problem.features:
        found.append(Refusal(f"does not fuse, with a score function: {Feature.LARGE_SUM.value}"))
    if Feature.SELECTED in problem.features and device.kind == "rocm":
        found.append(Refusal("takes selected keys only on NVIDIA's cards, since a CUDA kernel lists them"))
    if device.kind == "cuda" and device.capability < (8, 0):
        found.append(Refusal(f"needs sm80 or later, not {device}"))
    elif device.kind not in ("cuda", "rocm"):
        found.append(Refusal(f"needs a GPU, not {device}"))
    elif refusal := _installation():
        found.append(refusal)
    elif device.kind == "cuda" and device.capability > _NEWEST_CARD and _numbers(_version() or "0") <= _TRIED:
        found.append(Refusal(f"this Triton does not know {device}", "use a newer torch, which brings a newer Triton"))
    return found


def configure(problem: Problem, stage: Stage) -> Config:
    return config.configure(selected.problem(problem, stage), stage)


def forward(call: Call, config: Config, recorder: Recorder) -> Result:
    if call.selections:
        return selected.forward(forward, call, lists.run(call, recorder), config)
    return _passes().run_forward(call, config, recorder)


def backward(call: Call, result: Result, upstream: Upstream, config: Config, recorder: Recorder) -> Gradients:
    if call.selections:
        return selected.backward(backward, call, lists.run(call, recorder), result, upstream, config)
    return _passes().run_backward(call, result, upstream, config, recorder)


@cache
def _installation() -> Refusal | None:
    """Why the installed Triton will not do, or None. It does not import Triton."""
    if importlib.util.find_spec("triton") is None:
        return Refusal("Triton is not installed", _UPGRADE)
    return _too_old(version) if (version := _version()) else None


@cache
def _version() -> str | None:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return None  # it goes by another name, as in torch's nightly and ROCm builds


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in version.split(".")[:2])


def _too_old(version: str) -> Refusal | None:
    if _numbers(version) >= _OLDEST:
        return None
    return Refusal(f"needs Triton {_OLDEST[0]}.{_OLDEST[1]} or later, not {version}", _UPGRADE)


@cache
def _passes() -> ModuleType:
    try:
        import triton

        if refusal := _too_old(triton.__version__):
            raise Unavailable(*refusal)
        from . import passes
    except (ImportError, OSError) as error:
        raise Unavailable(f"Triton does not import: {error}", _UPGRADE) from error
    return passes
