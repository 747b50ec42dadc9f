"""Problem -> Choice: the first backend, fastest first, that has no reason to refuse."""

from __future__ import annotations

import warnings
from typing import cast

import torch

from .._backends import blocked, hopper, mma, triton
from .._backends.base import Backend
from .._backends.errors import Refusal
from .._backends.hopper.config import against_eight_bits, is_latent
from .._problem import Feature, Problem, Stage
from .plan import Choice, Plan, explained

BACKENDS = cast("dict[str, Backend]", {"hopper": hopper, "mma": mma, "triton": triton, "blocked": blocked})

_WIDER_PRODUCTS = (9, 10, 11)  # generations on which Triton has faster instructions than `mma.sync`

_failures: dict[tuple[str, Problem, Stage], Refusal] = {}
_warned: set[str] = set()


def choose(problem: Problem, stage: Stage, forced: str | None) -> Choice:
    refused: list[tuple[str, Refusal]] = []
    for name in _fastest_first(problem, stage) if forced is None else (forced,):
        failure = _failures.get((name, problem, stage)) if _failures else None
        refusals = [failure] if failure else BACKENDS[name].refusals(problem, stage)
        if not refusals:
            return Choice(name, BACKENDS[name].configure(problem, stage), tuple(refused))
        # A remedy that would leave another refusal standing is no remedy.
        fixable = all(refusal.remedy for refusal in refusals)
        refused += [(name, refusal if fixable else Refusal(refusal.reason)) for refusal in refusals]
    reasons = "; ".join(explained(refusal) for _, refusal in refused)
    raise ValueError(f"backend={forced!r} cannot run the {stage.value} of this call: {reasons}")


def _fastest_first(problem: Problem, stage: Stage) -> tuple[str, ...]:
    """As measured: docs/speed.md has the figures."""
    if Feature.SELECTED in problem.features:
        return "hopper", "mma", "triton", "blocked"
    if problem.fits_one_tile and problem.dtype != torch.float32:
        return "mma", "triton", "hopper", "blocked"
    if Feature.BIAS in problem.features:  # Triton loads a bias tile by tile, and the others element by element
        return "triton", "hopper", "mma", "blocked"
    if stage is Stage.BACKWARD and problem.few_keys and mma.config.backward(problem).is_short:
        return "mma", "hopper", "triton", "blocked"
    if stage is Stage.FORWARD and problem.few_queries:
        order = ("triton", "mma") if problem.dtype == torch.float32 else ("mma", "triton")
        # A deterministic sequence must get the same kernel in any batch.
        if Feature.PAGED in problem.features and _suits_tall_tiles(problem) and not problem.deterministic:
            return "hopper", *order, "blocked"
        return *order, "hopper", "blocked"
    if problem.device.capability[0] not in _WIDER_PRODUCTS:
        return "hopper", "mma", "triton", "blocked"
    return "hopper", "triton", "mma", "blocked"


def _suits_tall_tiles(problem: Problem) -> bool:
    """Whether `hopper` decodes faster than `mma`, although its tiles have many more rows."""
    keeps_up = problem.dim > 64 and problem.kv_dtype is None  # with the memory
    return problem.group_rows > (16 if keeps_up else 32) or is_latent(problem)


def plan(problem: Problem, forced: str | None, quantize: bool = False) -> Plan:
    """`quantize` is the caller's keyword, which the problem lacks if a gradient is needed."""
    forward = choose(problem, Stage.FORWARD, forced)
    backward = choose(problem._replace(kv_dtype=None), Stage.BACKWARD, forced)  # a cache is widened for it
    unrounded = None
    if quantize:
        unrounded = (
            against_eight_bits(problem) if forward.backend == "hopper" else "only hopper has an eight-bit kernel"
        )
    return Plan(problem, forward, backward, unrounded)


def record_failure(name: str, problem: Problem, stage: Stage, refusal: Refusal) -> None:
    """A backend failed to load or compile: from now on that is a reason against it."""
    _failures[name, problem, stage] = refusal


def warn_once(choice: Choice) -> None:
    """Say that a faster backend is within the user's reach: once for each remedy, however many kernels need it."""
    for name, refusal in choice.refusals:
        if refusal.remedy is not None and refusal.remedy not in _warned:
            _warned.add(refusal.remedy)
            warnings.warn(f"anyattn uses {choice.backend}, not {name}: {explained(refusal)}", stacklevel=2)
