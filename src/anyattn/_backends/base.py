"""The contract between the planner and a backend. A backend is a module with the members of `Backend`."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import torch

from .._call import Call, Gradients, Result, Upstream
from .._problem import Feature, Problem, Stage
from .errors import Refusal
from .tape import Recorder


class Backend(Protocol):
    """Importing a backend loads no compiler. No call that reaches one has a tensor with no elements."""

    def refusals(self, problem: Problem, stage: Stage) -> list[Refusal]:
        """Every reason why this backend cannot run the stage. Runs no kernel and needs no device."""

    def configure(self, problem: Problem, stage: Stage) -> Any:
        """A hashable choice of kernel whose `str` is one line for people. Runs no kernel and needs no device."""

    def forward(self, call: Call, config: Any, recorder: Recorder) -> Result:
        """Called with autocast and gradients off, and with q's device current.

        A pass that allocates and launches only through `recorder` is repeated without the backend.
        """

    def backward(self, call: Call, result: Result, upstream: Upstream, config: Any, recorder: Recorder) -> Gradients:
        """Likewise. `result` may come from another backend. Sinks need no work here: the statistics hold them."""


class Support(NamedTuple):
    """What a backend takes."""

    dtypes: tuple[torch.dtype, ...]
    dims: range  # of both head dims
    features: frozenset[Feature]
    wider_keys: int = 0  # a head dim that q and k may reach while v stays within `dims`
    caches: tuple[torch.dtype, ...] = ()  # other dtypes that k and v may have

    def refusals(self, problem: Problem) -> list[Refusal]:
        found = []
        if problem.dtype not in self.dtypes:
            found.append(f"takes {', '.join(map(dtype_name, self.dtypes))}, not {dtype_name(problem.dtype)}")
        if problem.kv_dtype is not None and problem.kv_dtype not in self.caches:
            found.append(f"takes no k and v in {dtype_name(problem.kv_dtype)}")
        key_dims = range(self.dims.start, max(self.dims.stop, self.wider_keys + 1))
        if problem.dim not in key_dims or problem.value_dim not in self.dims:
            dim = problem.value_dim if problem.dim in key_dims else problem.dim
            wider = f" ({self.wider_keys} in q and k)" if self.wider_keys else ""
            found.append(f"takes head dims {self.dims[0]} to {self.dims[-1]}{wider}, not {dim}")
        if missing := problem.features - self.features:
            found.append("does not fuse: " + ", ".join(sorted(feature.value for feature in missing)))
        if problem.untraced is not None:
            found.append(f"cannot trace the score function or predicate: {problem.untraced}")
        return [Refusal(reason) for reason in found]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
