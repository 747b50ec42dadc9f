"""Derivatives of an expression, and gathering its constant factors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Callable

from .programs import in_order
from .values import REAL, Value, number, where

ONE = Value("number", REAL, held=1.0)

# The derivative of y by x, for each function of one argument.
_SLOPES: dict[str, Callable[[Any, Any], Any]] = {
    "neg": lambda x, y: number(-1.0),
    "abs": lambda x, y: x.sign(),
    "exp": lambda x, y: y,
    "exp2": lambda x, y: y * math.log(2),
    "log": lambda x, y: 1 / x,
    "log2": lambda x, y: 1 / x / math.log(2),
    "sqrt": lambda x, y: 0.5 / y,
    "tanh": lambda x, y: 1 - y * y,
    "sigmoid": lambda x, y: y * (1 - y),
    "erf": lambda x, y: (-x * x).exp() * (2 / math.sqrt(math.pi)),
    "sin": lambda x, y: x.cos(),
    "cos": lambda x, y: -x.sin(),
}


def derivative(root: Value, by: Value) -> Value | None:
    """None stands for zero. It is `ONE` itself if `by` is only ever added to."""
    slopes: dict[int, Any] = {}
    for y in in_order([root]):
        given = [slopes[id(x)] for x in y.arguments]
        moves = y.kind == REAL and y.op != "floor" and any(x is not None for x in given)
        slopes[id(y)] = ONE if y is by else _chained(y, given) if moves else None
    return slopes[id(root)]


def only_adds(root: Value) -> bool:
    """Whether the root is the score plus terms that do not depend on it."""
    if root.op in ("add", "sub"):
        first, second = root.arguments
        if not _reads_score(second):
            return only_adds(first)
        return root.op == "add" and not _reads_score(first) and only_adds(second)
    return root.op == "score"


def _reads_score(root: Value) -> bool:
    return any(x.op == "score" for x in in_order([root]))


def _chained(y: Any, slopes: list[Any]) -> Value | None:
    a, b, da, db = y.arguments[0], y.arguments[-1], slopes[0], slopes[-1]
    if y.op in _SLOPES:
        return _times(da, _SLOPES[y.op](a, y))
    if y.op == "where":
        return where(a, *[0.0 if each is None else each for each in slopes[1:]])
    if y.op == "add":
        return _plus(da, db)
    if y.op == "sub":
        return _plus(da, _times(db, number(-1.0)))
    if y.op == "mul":
        return _plus(_times(da, b), _times(db, a))
    if y.op == "div":
        return _plus(_times(da, 1 / b), _times(db, -y / b))
    assert y.op == "pow", y.op
    return _plus(_times(da, where(b == 0, 0.0, b * a ** (b - 1))), _times(db, where(a == 0, 0.0, y * a.log())))


def _plus(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a + b


def _times(slope: Any, factor: Value) -> Any:
    return None if slope is None else factor if slope is ONE else slope * factor


def exact_nodes(roots: Iterable[Value]) -> set[int]:
    """The ids of reals that decide something apart from the score, as when a distance becomes a bucket.

    Those must round as they do in torch. All others may be rearranged and approximated.
    """
    nodes, scored, exact = in_order(roots), set[int](), set[int]()
    for x in nodes:
        if x.op == "score" or any(id(each) in scored for each in x.arguments):
            scored.add(id(x))
    for x in reversed(nodes):
        if id(x) in exact or (id(x) not in scored and (x.kind != REAL or x.op == "floor")):
            exact.update(map(id, x.arguments))
    return exact


def factored(roots: Sequence[Value]) -> list[tuple[Value, float]]:
    """Each root as a value times a number. Numbers that multiply each other on the way are multiplied here, once."""
    exact, found, wholes = exact_nodes(roots), dict[int, Any](), dict[int, Value]()

    def whole(x: Value) -> Value:
        if id(x) not in wholes:
            wholes[id(x)] = scaled(*found[id(x)])
        return wholes[id(x)]

    for x in in_order(roots):
        parts = [found[id(each)] for each in x.arguments]
        free = x.kind == REAL and id(x) not in exact
        if x.op == "number" and x.kind == REAL:
            found[id(x)] = ONE, x.held
        elif free and x.op == "neg":
            found[id(x)] = parts[0][0], -_factor(parts[0])
        elif free and x.op == "mul":
            (a, p), (b, q) = parts
            product = b if a is ONE else a if b is ONE else Value("mul", REAL, a, b)
            found[id(x)] = product, None if p is q is None else _factor(parts[0]) * _factor(parts[1])
        elif free and x.op == "div" and parts[1][0] is ONE and parts[1][1] != 0:
            found[id(x)] = parts[0][0], _factor(parts[0]) / parts[1][1]
        else:
            found[id(x)] = Value(x.op, x.kind, *map(whole, x.arguments), held=x.held) if x.arguments else x, None
    return [(found[id(root)][0], _factor(found[id(root)])) for root in roots]


def scaled(x: Any, factor: float | None) -> Value:
    return x if factor is None else number(factor) if x is ONE else x * factor


def _factor(part: tuple[Value, float | None]) -> float:
    return 1.0 if part[1] is None else part[1]
