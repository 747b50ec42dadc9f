"""An expression as a `Term`: text that holds its operations, beside the tensors and numbers that it reads.

A line of the text is an operation, a kind, which tensor or number it holds, and the lines of its arguments. All its
words are ours: nothing that a user named is in it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Callable, NamedTuple

from torch import Tensor

from .._call import Spec, Term
from .values import INTEGER, OPERATIONS, REAL, VARIABLES, Value, number

_KNOWN = {*VARIABLES, *OPERATIONS, *"score number read read_sorted learned bounded call cast where".split()}


class Opaque(NamedTuple):
    """A function that needs real tensors, why it does, and the tensors that it reads which have gradients."""

    function: Callable[..., Any]
    reason: str
    learned: tuple[Tensor, ...] = ()
    recording: bool = False  # gradients were on at the call


class Untraced(NamedTuple):
    """In place of the text of a program that calls such functions."""

    text: str
    functions: tuple[Opaque, ...]

    @property
    def reason(self) -> str:
        return self.functions[0].reason


class Writer:
    """Writes one program. The tensors for which `is_learned` holds are read from `learned`, laid end to end."""

    def __init__(self, is_learned: Callable[[Tensor], bool] = lambda _: False) -> None:
        self.lines: list[str] = []
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []
        self.functions: list[Opaque] = []
        self.learned: list[Tensor] = []
        self._is_learned = is_learned

    def term(self, kind: str, root: Value) -> Term:
        self._line(root)
        text = ";".join(self.lines)
        program = Untraced(text, tuple(self.functions)) if self.functions else text
        return Term(kind, tuple(self.tensors), tuple(self.numbers), program)

    def _line(self, x: Value) -> int:
        if x.line >= 0:
            return x.line
        if x.op == "read" and self._is_learned(x.held):
            x.line = self._line(Value("learned", REAL, self._offset(x.held, x.arguments)))
            return x.line
        arguments, slot = [str(self._line(each)) for each in x.arguments], 0
        if x.op in ("read", "read_sorted"):
            slot = _place(self.tensors, x.held)
        elif x.op == "number":
            slot = len(self.numbers)
            self.numbers.append(x.held)
        elif x.op == "call":
            slot = len(self.functions)
            self.functions.append(x.held)
            self.learned.extend(x.held.learned)
        x.line = len(self.lines)
        self.lines.append(" ".join([x.op, x.kind, str(slot), *arguments]))
        return x.line

    def _offset(self, tensor: Tensor, indices: tuple[Value, ...]) -> Value:
        first = sum([x.numel() for x in self.learned[: _place(self.learned, tensor)]])
        offset = number(0)
        for n, index in enumerate(indices):
            index = Value("bounded", INTEGER, index, number(tensor.shape[n]))
            offset = index if n == 0 else offset * tensor.shape[n] + index
        return offset + first


def expression(term: Term, leaves: Mapping[str, Value]) -> Value:
    """The inverse of `Writer.term`, with `leaves` in place of the variables that it names."""
    program, found = term.function, list[Value]()
    text, functions = program if isinstance(program, Untraced) else (program, ())
    holders = {"read": term.tensors, "read_sorted": term.tensors, "number": term.numbers, "call": functions}
    for line in text.split(";"):
        op, kind, slot, *arguments = line.split(" ")
        if op not in _KNOWN:
            raise ValueError(f"the program of a {term.kind} has the operation {op!r}, which this anyattn lacks")
        held = holders[op][int(slot)] if op in holders else None
        found.append(leaves[op] if op in leaves else Value(op, kind, *[found[int(n)] for n in arguments], held=held))
    return found[-1]


def substituted(term: Term, leaves: Mapping[str, Value]) -> Term:
    return Writer().term(term.kind, expression(term, leaves))


def untraced(spec: Spec) -> Untraced | None:
    """A program of the call that still has a Python function, which no operator or kernel can be given."""
    for term in spec[0]:
        if isinstance(term[-1], Untraced):
            return term[-1]
    return None


def variable(name: str, q: Tensor | None = None) -> Value:
    return Value(name, REAL if name in ("score", "bias") else INTEGER, q=q)


def in_order(roots: Iterable[Value]) -> list[Value]:
    """Every node once, and after its arguments."""
    found: dict[int, Value] = {}

    def visit(x: Value) -> None:
        if id(x) not in found:
            for argument in x.arguments:
                visit(argument)
            found[id(x)] = x

    for root in roots:
        visit(root)
    return list(found.values())


def _place(tensors: list[Tensor], tensor: Tensor) -> int:
    for n, each in enumerate(tensors):
        if each is tensor:
            return n
    tensors.append(tensor)
    return len(tensors) - 1
