"""A call's expressions as `Code`: flat steps on machine types, for the CUDA and Triton emitters to print.

`Code` is all that a kernel is compiled for. Every number, size and stride is a parameter, so a change to one compiles
nothing, unless it takes an integer beyond 32 bits or turns a factor negative.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._call import Call, Term
from . import builtins
from .algebra import ONE, derivative, exact_nodes, factored, scaled
from .programs import in_order, variable
from .values import BOOL, INTEGER, REAL, VARIABLES, Value, number

LEARNED = ("bias", "captured")  # the targets of gradients
_LEAST_UNIT, _MOST_UNIT = 1e-10, 1e10
_OVERHANG = 1024  # of a tile beyond its tensor
_INT, _LONG = 1 << 31, 1 << 63


class Step(NamedTuple):
    """Beyond the operations of `Value`, there are:

    load, load_sorted   the element of tensor `slot` at an offset
    quotient            a 32-bit integer divided by a positive number, given as a multiplier and a shift
    """

    op: str
    type: str  # "bool", "int", "long" or "float". Arguments have the type that the operation works in
    arguments: tuple[int, ...] = ()
    slot: int = 0  # of a tensor, or of a number among those of its type. Bools count as ints
    exact: bool = False  # it must round as it does in torch


class Gradient(NamedTuple):
    """Each score adds its gradient, times step `slope`, to element `offset` of the gradient of `LEARNED[target]`."""

    target: int
    offset: int
    slope: int
    in_any_order: bool  # the sum must not depend on the order of its terms


class Code(NamedTuple):
    """The step "score" is `q.k`."""

    steps: tuple[Step, ...]
    dtypes: tuple[torch.dtype, ...]  # of the tensors
    score: int  # the final score, in units
    visible: int | None = None
    slope: int | None = None  # the final score's derivative by q.k, apart from a factor. None is 1
    gentle: bool = True  # that lies between -1 and 1
    gradients: tuple[Gradient, ...] = ()
    gain: int | None = None  # of a row of the output. None is 1

    def needed(self, *results: int) -> list[int]:
        """The steps that those depend on, in order."""
        wanted = set(results)
        for n in reversed(range(len(self.steps))):
            wanted.update(self.steps[n].arguments if n in wanted else ())
        return sorted(wanted)


class Lowered(NamedTuple):
    code: Code
    tensors: list[Tensor]
    numbers: dict[str, list[Any]]  # by type
    unit: float  # positive. Kernels multiply it into the exponent for free
    slope_factor: float
    mask_variables: frozenset[str]  # those that the mask really depends on, for these tensors


def lower(
    call: Call,
    terms: Sequence[Term],
    backward: bool = False,
    learned: Iterable[str] = (),
    in_units: bool = True,
    reads_bias: bool = True,
) -> Lowered:
    """With those terms of the mask, and the gradients of `learned`. Without `reads_bias`, the kernel gives the bias."""
    at, product = builtins.Place(), variable("score")
    final, visible = builtins.score(call, product * call.scale, at), builtins.visible(terms, at)
    slope = derivative(final, product) if backward else ONE
    slope = number(0.0) if slope is None else slope
    sources = list(_sources(call, final, at, learned))
    (score, unit), (slope, factor), *rest = factored([final, slope, *(x for _, *pair in sources for x in pair)])
    if score is ONE or not (in_units and _LEAST_UNIT < unit < _MOST_UNIT):
        score, unit = scaled(score, unit), 1.0
    slopes = [scaled(*pair) for pair in rest[1::2]]

    writer = _Writer(call, exact_nodes([score, slope, *slopes, *(x for x, _ in rest[::2])]))
    if reads_bias and call.bias is not None:
        writer.bias = builtins.by_score(call.bias, at)
    shown = None if visible is None else writer.write(visible, all_exact=True)
    gradients = []
    for (name, _, _), (offset, _), own_slope in zip(sources, rest[::2], slopes):
        exactly = call.deterministic and not (name == "bias" and call.has_own_biases)
        gradients.append(Gradient(LEARNED.index(name), writer.write(offset), writer.write(own_slope), exactly))
    results = writer.write(score), shown, None if slope is ONE else writer.write(slope), _is_gentle(slope)
    gain = None if (value := builtins.gain(call, at)) is None else writer.write(value)
    code = Code(tuple(writer.steps), tuple(x.dtype for x in writer.tensors), *results, tuple(gradients), gain)
    return Lowered(code, writer.tensors, writer.numbers, unit, factor, frozenset(_variables(visible)))


def reciprocal(divisor: int) -> tuple[int, int]:
    """The multiplier and the shift of a `quotient`. The first has 32 bits, and travels as a signed number."""
    shift = 31 + (divisor - 1).bit_length()
    return -(-(1 << shift) // divisor) - 2 * _INT, shift


def _sources(call: Call, final: Value, at: builtins.Place, learned: Iterable[str]) -> Iterator[tuple[str, Any, Any]]:
    """For each read of a tensor that gets a gradient: its name, the offset in that gradient, and the slope."""
    for x in in_order([final]):
        name = "captured" if x.op == "learned" else x.op
        if name in learned and (slope := derivative(final, x)) is not None:
            if name == "captured":
                yield name, x.arguments[0], slope
            else:
                bias = builtins.by_score(call.bias, at)
                sizes = bias.held.shape
                strides = list(itertools.accumulate([1, *sizes[:0:-1]], operator.mul))[::-1]
                yield name, _offset(bias.arguments, sizes, strides), slope


def _offset(indices: Sequence[Value], sizes: Sequence[int], strides: Sequence[int]) -> Value:
    parts = [Value("bounded", INTEGER, x, number(size)) * stride for x, size, stride in zip(indices, sizes, strides)]
    return sum(parts[1:], parts[0]) if parts else number(0)


def _is_gentle(slope: Value) -> bool:
    """It is 1, or the derivative of tanh."""
    if slope.op != "sub" or slope.arguments[1].op != "mul":
        return slope is ONE
    one, (a, b) = slope.arguments[0], slope.arguments[1].arguments
    return one.op == "number" and one.held == 1 and a is b and a.op == "tanh"


def _variables(root: Value | None) -> set[str]:
    found, waiting, seen = set(), [] if root is None else [root], set()
    while waiting:
        if id(x := waiting.pop()) not in seen:
            seen.add(id(x))
            found.update({x.op} & set(VARIABLES))
            matter = [size > 1 and stride != 0 for size, stride in zip(*_layout(x))] if "read" in x.op else None
            waiting += x.arguments if matter is None else itertools.compress(x.arguments, matter)
    return found


def _layout(read: Value) -> tuple[Sequence[int], Sequence[int]]:
    return read.held.shape, read.held.stride()


class _Writer:
    """It gives each integer 32 bits if the range of its values allows."""

    bias: Value | None = None

    def __init__(self, call: Call, exact: set[int]) -> None:
        self.steps: list[Step] = []
        self.tensors: list[Tensor] = []
        self.numbers: dict[str, list[Any]] = {"int": [], "long": [], "float": []}
        self._ranges: list[tuple[int, int]] = []
        self._written: dict[int, tuple[Value, int]] = {}  # it holds the values, so that no others get their ids
        self._call, self._exact = call, exact
        # One kernel serves a cache until its length doubles.
        self._most = 2 * max(call.q.shape[1], call.columns, call.sequences, call.q.shape[2]) + _OVERHANG

    def write(self, x: Value, all_exact: bool = False) -> int:
        if all_exact:
            self._exact.update(map(id, in_order([x])))
        if id(x) not in self._written:
            self._written[id(x)] = x, self._new(x)
        return self._written[id(x)][1]

    def _new(self, x: Any) -> int:
        if x.op == "number":
            kind = _type(x.kind, (x.held, x.held))
            pool = self.numbers["int" if kind == "bool" else kind]
            pool.append(x.held)
            return self._add(Step("number", kind, (), len(pool) - 1), (x.held, x.held))
        if x.op == "bias" and self.bias is not None:
            return self.write(self.bias)
        if x.op in ("read", "read_sorted", "learned"):
            return self._load(x)
        if x.op in ("floor_divide", "remainder") and (found := self._by_multiplying(x)) is not None:
            return found
        arguments = [self.write(each) for each in x.arguments]
        span = _range(x.op, [self._ranges[n] for n in arguments], self._most) if x.kind == INTEGER else (0, 1)
        wanted = _type(x.kind, span)
        if x.op == "cast":
            return self._add(Step("cast", wanted, tuple(arguments)), span)
        working = "long" if "long" in (wanted, *(self.steps[n].type for n in arguments)) else "int"
        arguments = [self._as(n, working) if self.steps[n].type == "int" else n for n in arguments]
        step = Step(x.op, working if x.kind == INTEGER else wanted, tuple(arguments), 0, id(x) in self._exact)
        return self._as(self._add(step, span), wanted)

    def _load(self, x: Value) -> int:
        tensor: Any = self._call.captured if x.op == "learned" else x.held
        offset = self.write(x.arguments[0] if x.op == "learned" else _offset(x.arguments, *_layout(x)))
        if not any(each is tensor for each in self.tensors):
            self.tensors.append(tensor)
        slot = next(n for n, each in enumerate(self.tensors) if each is tensor)
        span = (torch.iinfo(tensor.dtype).min, torch.iinfo(tensor.dtype).max) if x.kind == INTEGER else (0, 1)
        op = "load_sorted" if x.op == "read_sorted" else "load"
        return self._add(Step(op, _type(x.kind, span), (offset,), slot), span)

    def _by_multiplying(self, x: Value) -> int | None:
        """A division takes a GPU some twenty instructions."""
        dividend, divisor = x.arguments
        if divisor.op != "number" or not 0 < divisor.held < _INT or self.steps[self.write(dividend)].type != "int":
            return None
        n, given = self.write(dividend), [self.write(number(x)) for x in reciprocal(divisor.held)]
        (low, high), quotient = self._ranges[n], Value("quotient", INTEGER)
        found = self._add(Step("quotient", "int", (n, *given)), (low // divisor.held, high // divisor.held))
        if x.op == "floor_divide":
            return found
        self._written[id(quotient)] = quotient, found
        rest = self._as(self.write(dividend - quotient * divisor), "int")
        self._ranges[rest] = 0, divisor.held - 1
        return rest

    def _as(self, n: int, kind: str) -> int:
        return n if self.steps[n].type == kind else self._add(Step("cast", kind, (n,)), self._ranges[n])

    def _add(self, step: Step, span: tuple[int, int]) -> int:
        self.steps.append(step)
        self._ranges.append(span)
        return len(self.steps) - 1


def _type(kind: str, span: tuple[int, int]) -> str:
    if kind != INTEGER:
        return {BOOL: "bool", REAL: "float"}[kind]
    return "int" if span[0] >= -_INT and span[1] < _INT else "long"


def _range(op: str, given: list[tuple[int, int]], most: int) -> tuple[int, int]:
    """Of an integer, from those of its arguments. Outside a sequence the value may differ, and does not matter."""
    if op in VARIABLES:
        return -most * (op == "diagonal"), most
    if op == "bounded":
        return 0, given[1][1] - 1
    if op == "cast":
        return -_LONG, _LONG - 1
    if op in _MONOTONE:
        corners = list(itertools.starmap(_MONOTONE[op], itertools.product(*given)))
        low, high = min(corners), max(corners)
    elif op == "where":
        low, high = min(given[1][0], given[2][0]), max(given[1][1], given[2][1])
    else:
        size = max(abs(end) for span in (given[1:] if op == "remainder" else given) for end in span)
        size = 1 << size.bit_length() if op in ("and", "or", "xor") else size
        low, high = 0 if op == "abs" else -size, size
    return (low, high) if low >= -_LONG and high < _LONG else (-_LONG, _LONG - 1)


_MONOTONE: dict[str, Any] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg")},
    **{"not": operator.invert, "minimum": min, "maximum": max},
}
