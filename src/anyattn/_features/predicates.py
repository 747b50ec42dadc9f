"""A user's predicate as it is at the call, so that the backward pass gets the answers that the forward pass got.

The function runs once on stand-ins for its indices. That gives a program: JSON text that lists torch operations, with
the numbers it read written in and the tensors it read as operands. A program is interpreted, never run as source.
"""

from __future__ import annotations

import json
import numbers
import operator
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.fx.proxy import Proxy, TracerBase

from .._call import Term

Predicate = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_INDICES = 4
_NAMESPACES = {"operator": operator, "torch": torch, "functional": torch.nn.functional}


class Untraced(NamedTuple):
    """A function that needs real indices, as one does that branches on them."""

    function: Predicate
    reason: str


def traced(term: Term, device: torch.device) -> Term:
    """With a program, or else an `Untraced`, in place of the function."""
    tracer = _Tracer(device)
    try:
        tracer.steps.append(tracer.written(term.function(*(_Value(n, tracer) for n in range(_INDICES)))))
    except Exception as error:  # a real fault in the function shows when it is given real indices
        return Term("predicate", (), term.numbers, Untraced(term.function, f"{type(error).__name__}: {error}"))
    return Term("predicate", tuple(tracer.tensors), term.numbers, json.dumps(tracer.steps))


def answers(term: Term, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """At rank 4, for int64 indices of rank 4 that broadcast against each other."""
    indices = batch + term.numbers[0], head + term.numbers[1], row, column
    found = _run(term, list(indices)) if isinstance(term.function, str) else term.function.function(*indices)
    if not isinstance(found, Tensor) or found.dtype != torch.bool:
        kind = getattr(found, "dtype", type(found).__name__)
        raise TypeError(f"the predicate of mask returned {kind}; it must return a bool tensor")
    shape = tuple(torch.broadcast_tensors(*indices)[0].shape)
    if found.dim() > 4 or any(have != 1 and have != want for have, want in zip(found.shape[::-1], shape[::-1])):
        raise ValueError(f"the predicate of mask returned shape {tuple(found.shape)}; it must broadcast to {shape}")
    return found[(None,) * (4 - found.dim())]


class _Value(Proxy):
    """An index, or something worked out from the indices. Its `node` is its number in the program."""

    def __init__(self, node: Any, tracer: _Tracer) -> None:
        super().__init__(node, tracer)
        self.device = tracer.device

    def __abs__(self) -> Any:
        return self.abs()


class _Tracer(TracerBase):
    graph = torch.fx.Graph()  # a proxy asks it for names. It stays empty

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps: list[Any] = []
        self.tensors: list[Tensor] = []

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> Proxy:
        name = target if kind == "call_method" else target.__name__
        if target is getattr:
            owner = "attribute"
        elif kind == "call_method":
            owner = "method"
        else:
            owner = next((key for key, space in _NAMESPACES.items() if getattr(space, name, None) is target), "")
        if not owner:
            raise NotImplementedError(f"{name} is not in torch or torch.nn.functional")
        arguments = [self.written(value) for value in args]
        self.steps.append([owner, name, arguments, {key: self.written(value) for key, value in kwargs.items()}])
        return _Value(_INDICES + len(self.steps) - 1, self)

    def written(self, value: Any) -> Any:
        """As JSON: a constant, or a list that starts with the kind of the value."""
        if isinstance(value, Proxy):
            return ["value", value.node]
        if isinstance(value, Tensor):
            self.tensors.append(value.detach())
            return ["tensor", len(self.tensors) - 1]
        if isinstance(value, (tuple, list)):
            return ["list" if isinstance(value, list) else "tuple", *map(self.written, value)]
        if isinstance(value, slice):
            return ["slice", *map(self.written, (value.start, value.stop, value.step))]
        if isinstance(value, (torch.dtype, torch.device)):
            return [type(value).__name__, str(value).removeprefix("torch.")]
        if value is Ellipsis:
            return ["..."]
        if value is None or isinstance(value, (bool, str)):
            return value
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        raise NotImplementedError(f"it passes a {type(value).__name__} to torch")


def _run(term: Term, values: list[Any]) -> Any:
    def read(written: Any) -> Any:
        if not isinstance(written, list):
            return written
        return makers[written[0]](*map(read, written[1:]))

    makers: dict[str, Callable[..., Any]] = {
        "value": values.__getitem__,
        "tensor": term.tensors.__getitem__,
        "list": lambda *items: list(items),
        "tuple": lambda *items: items,
        "slice": slice,
        "dtype": lambda name: getattr(torch, name),
        "device": torch.device,
        "...": lambda: Ellipsis,
    }
    *steps, result = json.loads(term.function)
    for owner, name, args, kwargs in steps:
        args, kwargs = list(map(read, args)), {key: read(value) for key, value in kwargs.items()}
        holder = args.pop(0) if owner == "method" else _NAMESPACES.get(owner)
        values.append(getattr(*args) if owner == "attribute" else getattr(holder, name)(*args, **kwargs))
    return read(result)
