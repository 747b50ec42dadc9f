"""Prints the `Code` of a call as `expression.cuh`, and packs what that reads.

Every name in the source is ours, and every number a parameter. `kernels/operations.cuh` and `kernels/bounds.cuh` have
the functions that it calls.
"""

from __future__ import annotations

import math
from ctypes import c_float, c_int, c_int64
from functools import cache
from typing import Any

import torch

from ..._score.lowering import Code, Lowered, Step
from ..._score.values import VARIABLES
from .structs import Pointer, Struct

_TYPES = {"bool": "bool", "int": "int", "long": "Offset", "float": "float"}
_ELEMENTS = {
    **{torch.bool: "unsigned char", torch.uint8: "unsigned char", torch.int8: "signed char", torch.int16: "short"},
    **{torch.int32: "int", torch.int64: "Offset", torch.float32: "float", torch.float64: "double"},
    **{torch.float16: "Half", torch.bfloat16: "BrainHalf"},
}
_MEMBERS: dict[str, Any] = {"tensor": ("const void*", Pointer), "long": ("Offset", c_int64), "int": ("int", c_int)}
_MEMBERS["float"] = "float", c_float
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_OPERATORS.update(lt="<", le="<=", eq="==", ne="!=")
_FORMS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _OPERATORS.items()},
    **{op: f"{op}({{all}})" for op in ("quotient", "bounded", "floor_divide", "sigmoid")},
    **{op: f"{op}f({{0}})" for op in ("erf", "floor")},
    **{op: f"fast_{op}({{all}})" for op in ("exp", "exp2", "log", "log2", "sqrt", "tanh", "sin", "cos", "div")},
    **{name: f"at.{name}" for name in VARIABLES},
    **{"score": "product", "neg": "-{0}", "cast": "{0}", "where": "{0} ? {1} : {2}", "abs": "absolute({0})"},
    **{"minimum": "min({all})", "maximum": "max({all})", "remainder": "floor_remainder({all})", "pow": "power({all})"},
}
_EXACT_FORMS = {
    **{op: f"{op}f({{0}})" for op in ("exp", "exp2", "log", "log2", "tanh")},
    **{"mul": "__fmul_rn({all})", "div": "exact_div({all})", "sqrt": "exact_sqrt({0})"},
}
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "cast": (1,)}
_LOOP = 100  # the cost of a 64-bit division. The compiler repeats its loop even where the result is the same
_BOUNDED = {*"add sub mul neg abs minimum maximum lt le eq ne where quotient bounded".split()}


@cache
def header(code: Code) -> str:
    """It defines `Captured`, some facts about the expressions, and a function for each of them."""
    members = "".join(f"  {_MEMBERS[kind][0]} {name};\n" for kind, name in _members(code))
    by_gradients = code.needed(*(each.offset for each in code.gradients))
    facts = {
        "PLAIN": code.steps[code.score].op == "score",
        "CURVED": code.slope is not None,
        "GENTLE": code.gentle,
        "MASKED": code.visible is not None,
        "MASKED_BY_ROW": code.visible is not None and _uses(code, code.needed(code.visible), "row"),
        "LEARNS_BY_ROW": _uses(code, by_gradients, "row"),
        "LEARNS_BY_COLUMN": _uses(code, by_gradients, "column"),
        "LEARNS_BY_DISTANCE": _uses(code, by_gradients, "row")
        and all(_is_by_distance(code, each.offset) for each in code.gradients),
    }
    sizes = {
        "SCORE_STEPS": _size(code, code.score, code.slope, *(n for each in code.gradients for n in each[1:3])),
        "MASK_STEPS": _size(code, code.visible),
        "GRADIENTS": len(code.gradients),
    }
    offset = "Offset" if any(code.steps[each.offset].type == "long" for each in code.gradients) else "int"
    terms = [
        f"add({n}, {each.target}, {int(each.in_any_order)}, v{each.offset}, v{each.slope});"
        for n, each in enumerate(code.gradients)
    ]
    learning = _body(code, *(n for each in code.gradients for n in (each.offset, each.slope)))
    given = "const Captured& given, const Variables<int>& at"
    return "\n".join(
        (
            '#pragma once\n#include "bounds.cuh"',
            f"struct Captured {{\n{members}}};",
            *(f"constexpr bool {name} = {str(value).lower()};" for name, value in facts.items()),
            *(f"constexpr int {name} = {value};" for name, value in sizes.items()),
            f"using GradientOffset = {offset};",
            _function(f"float score_of({given}, float product)", _returning(code, code.score)),
            _function(f"float slope_of({given}, float product)", _returning(code, code.slope)),
            _function(f"float gain_of({given})", _returning(code, code.gain)),
            _function(f"bool is_visible({given})", _returning(code, code.visible)),
            _function("Bounds visibility(const Captured& given, const Variables<Bounds>& at)", _bounds(code)),
            "template <class Add>",
            _function(f"void for_gradients({given}, float product, Add add)", learning + terms),
        )
    )


def captured(lowered: Lowered) -> Struct:
    pools = {**lowered.numbers, "tensor": lowered.tensors}
    values = {name: 0 if name == "nothing" else pools[kind][int(name[1:])] for kind, name in _members(lowered.code)}
    return _struct(lowered.code)(**values)


@cache
def _struct(code: Code) -> Any:
    return type("Captured", (Struct,), {"_fields_": [(name, _MEMBERS[kind][1]) for kind, name in _members(code)]})


@cache
def _members(code: Code) -> list[tuple[str, str]]:
    """Each with its kind, the widest first, so that there is no padding."""
    numbers = {("int" if step.type == "bool" else step.type, step.slot) for step in code.steps if step.op == "number"}
    slots = sorted(numbers) + [("tensor", n) for n in range(len(code.dtypes))]
    found = [(kind, f"{kind[0]}{slot}") for kind in _MEMBERS for own, slot in slots if own == kind]
    return found or [("int", "nothing")]


def _size(code: Code, *results: int | None) -> int:
    """Roughly, the instructions that an unrolled loop repeats for each score."""
    varying: set[int] = set()
    size = 0
    for n in code.needed(*(n for n in results if n is not None)):
        step = code.steps[n]
        if step.op in ("score", "row", "column") or varying.intersection(step.arguments):
            varying.add(n)
        if n in varying or _cost(step) == _LOOP:
            size += _cost(step)
    return size


def _cost(step: Step) -> int:
    if step.op in ("floor_divide", "remainder"):
        return _LOOP if step.type == "long" else 20
    return 10 if step.op in ("pow", "erf") or (step.exact and step.op != "mul" and step.op in _EXACT_FORMS) else 1


def _uses(code: Code, steps: list[int], variable: str) -> bool:
    return any(code.steps[n].op == variable for n in steps)


def _is_by_distance(code: Code, result: int) -> bool:
    """Whether the step keeps its value when the row and the column both grow by one."""
    growth: dict[int, float] = {}  # NaN where it is unknown
    for n in code.needed(result):
        step = code.steps[n]
        given = [growth[k] for k in step.arguments]
        if step.op in _SIGNS and step.type in ("int", "long"):
            growth[n] = sum(sign * x for sign, x in zip(_SIGNS[step.op], given))
        else:
            growth[n] = math.nan if any(given) or step.op == "score" else step.op in ("row", "column")
    return growth[result] == 0


def _function(signature: str, lines: list[str]) -> str:
    return f"DEVICE {signature} {{\n" + "".join(f"  {line}\n" for line in lines) + "}"


def _returning(code: Code, result: int | None) -> list[str]:
    return ["return 1;"] if result is None else [*_body(code, result), f"return v{result};"]


def _body(code: Code, *results: int) -> list[str]:
    steps = [(n, code.steps[n]) for n in code.needed(*results)]
    return [f"const {_TYPES[x.type]} v{n} = {_printed(x, [f'v{k}' for k in x.arguments], code)};" for n, x in steps]


def _printed(step: Step, names: list[str], code: Code) -> str:
    if step.op == "number":
        return f"given.{'i' if step.type == 'bool' else step.type[0]}{step.slot}"
    if step.op.startswith("load"):
        return f"element(static_cast<const {_ELEMENTS[code.dtypes[step.slot]]}*>(given.t{step.slot}) + {names[0]})"
    if step.op == "not":
        return f"{'!' if step.type == 'bool' else '~'}{names[0]}"
    form = _EXACT_FORMS.get(step.op) if step.exact and step.type == "float" else None
    return (form or _FORMS[step.op]).format(*names, all=", ".join(names))


def _bounds(code: Code) -> list[str]:
    """The mask over ranges of its variables. Nothing is known of reals."""
    if code.visible is None:
        return ["return 1;"]
    steps = [(n, code.steps[n]) for n in code.needed(code.visible) if code.steps[n].type != "float"]
    return [*(f"const Bounds v{n} = {_bounds_of(step, code)};" for n, step in steps), f"return v{code.visible};"]


def _bounds_of(step: Step, code: Code) -> str:
    names, types = [f"v{n}" for n in step.arguments], [code.steps[n].type for n in step.arguments]
    anything = f"Bounds::of_any<{_TYPES[step.type]}>()"

    def at_end(end: str) -> str:
        ends = [f"{_TYPES[kind]}({name}.{end})" for name, kind in zip(names, types)]
        return f"{_TYPES[step.type]}({_printed(step, ends, code)})"

    if "float" in types:
        return anything
    if not names:
        return _printed(step, names, code)
    if step.op == "cast":
        return names[0] if types[0] != "long" else f"{names[0]}.within({anything})"
    if step.op in _BOUNDED or (step.type == "bool" and step.op in ("and", "or", "not")):
        return f"bounds_{step.op}({', '.join(names)})"
    if step.op == "load_sorted":
        return f"Bounds({at_end('low')}, {at_end('high')})"
    return f"{' && '.join(f'{name}.is_known()' for name in names)} ? Bounds({at_end('low')}) : {anything}"
