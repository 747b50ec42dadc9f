"""Prints the `Code` of a call as Triton functions. Every name in their source is ours, and every number a parameter."""

from __future__ import annotations

import hashlib
import linecache
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

from ..._score.lowering import Code, Step
from ..._score.values import VARIABLES
from .tile import operations

_TYPES = {"bool": "tl.int1", "int": "tl.int32", "long": "tl.int64", "float": "tl.float32"}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_OPERATORS.update(lt="<", le="<=", eq="==", ne="!=")
_FORMS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _OPERATORS.items()},
    **{op: f"tl.{op}({{all}})" for op in "abs minimum maximum where exp exp2 log log2 sqrt erf sin cos floor".split()},
    **{op: f"operations.{op}({{all}})" for op in ("remainder", "quotient", "bounded")},
    **{name: f"at.{name}" for name in VARIABLES},
    **{"score": "product", "bias": "bias", "neg": "-{0}", "not": "~{0}", "sigmoid": "1 / (1 + tl.exp(-{0}))"},
    "floor_divide": "({0} - operations.remainder({0}, {1})) // {1}",
    "pow": "operations.power({all})",
    "tanh": "operations.fast_tanh({0}, spec)",
}
_EXACT_FORMS = {
    "mul": "operations.exact_mul({all}, spec)",
    "div": "tl.div_rn({all})",
    "sqrt": "tl.sqrt_rn({0})",
    "tanh": "operations.tanh({0})",
}


class Functions:
    """A compile-time argument of kernels. `given` is a `records.Captured`, and `at` has the `VARIABLES`.

    score(product, bias, at, given, spec)      the score in units, and its slope
    visible(at, given, spec)
    gain(at, given, spec)
    gradients(product, bias, at, given, spec)  the offset and the slope of each `Gradient`
    """

    def __init__(self, code: Code) -> None:
        source = _function(code, "score", "product, bias, at", [code.score, code.slope])
        if code.visible is not None:
            source += _function(code, "visible", "at", [code.visible])
        if code.gain is not None:
            source += _function(code, "gain", "at", [code.gain])
        if code.gradients:
            results = [n for each in code.gradients for n in (each.offset, each.slope)]
            source += _function(code, "gradients", "product, bias, at", [*results])
        digest = hashlib.sha256(source.encode() + Path(operations.__file__).read_bytes())
        self._name = f"expression_{digest.hexdigest()[:24]}"
        # Triton reads a function's source through `inspect`.
        linecache.cache[f"<{self._name}>"] = len(source), None, source.splitlines(True), f"<{self._name}>"
        names = {"__name__": self._name, "tl": tl, "operations": operations}
        exec(compile(source, f"<{self._name}>", "exec"), names)
        for name in names.keys() & {"score", "visible", "gain", "gradients"}:
            setattr(self, name, triton.jit(names[name]))

    def __repr__(self) -> str:
        return self._name


@cache
def functions(code: Code) -> Functions:
    return Functions(code)


def _function(code: Code, name: str, parameters: str, results: list[Any]) -> str:
    """A result that is None is 1."""
    lines = [f"v{n} = {_printed(code.steps[n], code)}" for n in code.needed(*(n for n in results if n is not None))]
    lines.append("return " + ", ".join("1.0" if n is None else f"v{n}" for n in results))
    return f"def {name}({parameters}, given, spec: tl.constexpr):\n" + "".join(f"    {line}\n" for line in lines)


def _printed(step: Step, code: Code) -> str:
    names = [f"v{n}" for n in step.arguments]
    if step.op == "number":
        return f"given.ints[{step.slot}] != 0" if step.type == "bool" else f"given.{step.type}s[{step.slot}]"
    if step.op == "cast":
        return f"{names[0]}.to({_TYPES[step.type]})"
    if step.op.startswith("load"):
        loaded = f"tl.load(given.tensors[{step.slot}] + {names[0]})"
        if code.dtypes[step.slot] == torch.bool:
            return f"{loaded} != 0"
        return f"operations.real({loaded})" if step.type == "float" else f"{loaded}.to({_TYPES[step.type]})"
    form = _EXACT_FORMS.get(step.op) if step.exact and step.type == "float" else None
    return (form or _FORMS[step.op]).format(*names, all=", ".join(names))
