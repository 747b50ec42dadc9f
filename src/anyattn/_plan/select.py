"""Problem -> Choice: the first backend, fastest first, that has no reason to refuse."""

from __future__ import annotations

import warnings
from typing import cast

from .._backends import blocked, hopper, mma, triton
from .._backends.base import Backend
from .._backends.errors import Refusal
from .._problem import Feature, Problem, Stage
from .plan import Choice, Plan, explained

BACKENDS = cast("dict[str, Backend]", {"hopper": hopper, "mma": mma, "triton": triton, "blocked": blocked})

_failures: dict[tuple[str, Problem, Stage], Refusal] = {}
_warned: set[tuple[str, str]] = set()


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


def _fastest_first(problem: Problem, stage: Stage) -> list[str]:
    return sorted(BACKENDS, key=lambda name: name != "triton") if _favours_triton(problem, stage) else list(BACKENDS)


def _favours_triton(problem: Problem, stage: Stage) -> bool:
    if Feature.BIAS in problem.features:  # it loads a bias tile by tile, and `hopper` element by element
        return True
    if stage is Stage.FORWARD:  # a few queries fill a card only if their keys are split over it
        return problem.few_queries
    return Feature.INTERVALS in problem.features and 128 < max(problem.dim, problem.value_dim) <= 256  # as measured


def plan(problem: Problem, forced: str | None) -> Plan:
    return Plan(problem, choose(problem, Stage.FORWARD, forced), choose(problem, Stage.BACKWARD, forced))


def record_failure(name: str, problem: Problem, stage: Stage, refusal: Refusal) -> None:
    """A backend failed to load or compile: from now on that is a reason against it."""
    _failures[name, problem, stage] = refusal


def warn_once(choice: Choice) -> None:
    """Say that a faster backend is within the user's reach: once for each remedy, however many kernels need it."""
    for name, refusal in choice.refusals:
        if refusal.remedy is not None and (name, refusal.remedy) not in _warned:
            _warned.add((name, refusal.remedy))
            warnings.warn(f"anyattn uses {choice.backend}, not {name}: {explained(refusal)}", stacklevel=2)
