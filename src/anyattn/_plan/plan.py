"""`Plan`: which kernels a call uses, and why no faster ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from .._backends.base import dtype_name
from .._backends.errors import Refusal
from .._call import FEW_QUERIES
from .._problem import Problem


class Choice(NamedTuple):
    backend: str
    config: Any
    refusals: tuple[tuple[str, Refusal], ...]  # of the faster backends


@dataclass(frozen=True)
class Plan:
    """The result of `anyattn.explain`. `str(plan)` is for people."""

    _problem: Problem
    _forward: Choice
    _backward: Choice
    _unrounded: str | None = None  # why `quantize=True` is not used

    @property
    def forward(self) -> str:
        """The name of the backend that runs the forward pass."""
        return self._forward.backend

    @property
    def backward(self) -> str:
        """The name of the backend that runs the backward pass."""
        return self._backward.backend

    def __str__(self) -> str:
        problem = self._problem
        dims = str(problem.dim) if problem.dim == problem.value_dim else f"{problem.dim}/{problem.value_dim}"
        facts = [dtype_name(problem.dtype), f"head dim {dims}", *sorted(f.value for f in problem.features)]
        if problem.kv_dtype is not None:
            facts.insert(1, f"k and v in {dtype_name(problem.kv_dtype)}")
        if problem.few_queries:
            facts.append(f"decoding (at most {FEW_QUERIES} queries a sequence)")
        lines = [f"{problem.device}: {'; '.join(facts)}"]
        for stage, choice in (("forward", self._forward), ("backward", self._backward)):
            lines.append(f"  {stage + ':':<9} {choice.backend} ({choice.config})")
        if self._unrounded is not None:
            lines.append(f"  in full precision: {self._unrounded}")
        for entry in dict.fromkeys(self._forward.refusals + self._backward.refusals):
            forward, backward = entry in self._forward.refusals, entry in self._backward.refusals
            stage = "" if forward and backward else " forward" if forward else " backward"
            lines.append(f"  not {entry[0]}{stage}: {explained(entry[1])}")
        return "\n".join(lines)

    __repr__ = __str__


def explained(refusal: Refusal) -> str:
    return refusal.reason if refusal.remedy is None else f"{refusal.reason}. Remedy: {refusal.remedy}"
