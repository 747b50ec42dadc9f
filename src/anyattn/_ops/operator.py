"""The operator `anyattn::attend`, which is how tracers and dispatch modes see any pass.

Its arguments are the pass's tensors, its numbers, and a form: JSON text with everything else. So the schema never
changes, and numbers can be symbolic. It plans when it runs, so a graph holds no choice of kernel and no length.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from .._call import NAMED, Band, Call, Spec, Tensors, join
from .._features import chains
from .._features.tracing import is_jit_tracing, library
from .passes import compute, empty_outputs

Kernel = Callable[[Spec, str, Tensors], Sequence[Any]]

_BAND = Call._fields.index("band") - NAMED
_OVERLOADS = {"attend": "SymInt", "attend.traced": "int"}  # torch.jit.trace takes no list of symbolic integers


def call(spec: Spec, chain: str, tensors: Tensors) -> Sequence[Any]:
    operator = torch.ops.anyattn.attend.traced if is_jit_tracing() else torch.ops.anyattn.attend.default
    return with_gaps(operator(*encoded(spec, chain, tensors)), spec, chain, tensors)


def without_gaps(outputs: Sequence[Tensor | None]) -> list[Tensor]:
    """Neither an operator nor, on an old torch, a Function with a JVP can return None."""
    return [x for x in outputs if x is not None]


def with_gaps(outputs: Sequence[Any], spec: Spec, chain: str, tensors: Tensors) -> Sequence[Any]:
    if not chain:
        return outputs
    present = iter(outputs)
    return [role and next(present) for role in chains.output_roles(join(tensors, spec), chain)]


def encoded(spec: Spec, chain: str, tensors: Tensors) -> tuple[list[Tensor], list[int], list[float], str]:
    given: tuple[list[Any], list[Any], list[Any]] = [], [], []
    form = _written((spec, chain, tensors), given)
    return *given, form


def decoded(tensors: list[Tensor], integers: list[int], reals: list[float], form: str) -> tuple[Spec, str, Tensors]:
    spec, chain, found = _read(json.loads(form), (iter(tensors), iter(integers), iter(reals)))
    return (*spec[:_BAND], Band(*spec[_BAND]), *spec[_BAND + 1 :]), chain, found


def implement(key: str, kernel: Kernel) -> None:
    def run(*arguments: Any) -> list[Tensor]:
        return without_gaps(kernel(*decoded(*arguments)))

    for name in _OVERLOADS:
        library.impl(name, run, key)


def _read(items: list[Any], given: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([next(given[x]) if type(x) is int else _read(x, given) if type(x) is list else x for x in items])


def _written(value: Any, given: tuple[list[Any], ...]) -> str:
    """A tensor, an integer or a real goes to the list of its kind, and the text gets that list's number."""
    if isinstance(value, tuple):
        return "[" + ",".join([_written(item, given) for item in value]) + "]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else "true" if value else "false"
    if isinstance(value, str):
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    kind = 0 if isinstance(value, Tensor) else 1 if isinstance(value, (int, torch.SymInt)) else 2
    given[kind].append(value)
    return str(kind)


for _name, _integer in _OVERLOADS.items():
    library.define(f"{_name}(Tensor[] tensors, {_integer}[] integers, float[] reals, str form) -> Tensor[]")
implement("CompositeExplicitAutograd", compute)
implement("Meta", empty_outputs)
