"""A user's predicate as it is at the call, so that the backward pass gets the answers that the forward pass got.

The function runs once on stand-ins for its indices. That gives a program: JSON text that lists torch operations, with
the numbers it read written in and the tensors it read as operands. A program is interpreted, never run as source.
"""

from __future__ import annotations

import json
import numbers
import re
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.overrides import is_tensor_method_or_property
from torch.utils._pytree import tree_flatten

from .._call import Term

Predicate = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_INDICES = 4
_NAMESPACES = {"Tensor": Tensor, "torch": torch, "functional": torch.nn.functional}
_QUESTIONS = {"__get__", "__bool__", "__len__", "__int__", "__float__", "__index__", "__format__", "__repr__"}
_QUESTIONS |= {"size", "dim", "numel", "stride", "item", "tolist", "numpy"}
_IN_PLACE = re.compile(r"[a-z]\w*_|__i(?!nvert)\w+__|__setitem__")


class Untraced(NamedTuple):
    """A function that needs real indices, as one does that branches on them."""

    function: Predicate
    reason: str


def traced(term: Term, device: torch.device) -> Term:
    """With a program, or else an `Untraced`, in place of the function."""
    tracer = _Tracer(device)
    try:
        tracer.steps.append(tracer.written(term.function(*(tracer.value(n) for n in range(_INDICES)))))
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


class _Value(Tensor):
    """An index, or something worked out from the indices. It has a number in the program, and no shape or contents."""

    number: int
    tracer: _Tracer

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = next(x for x in tree_flatten((args, kwargs))[0] if isinstance(x, _Value)).tracer
        if function == Tensor.device.__get__:  # type: ignore[attr-defined]
            return tracer.device
        return tracer.record(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{function} reads an index")


class _Tracer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps: list[Any] = []
        self.tensors: list[Tensor] = []

    def value(self, number: int) -> _Value:
        value = Tensor._make_wrapper_subclass(_Value, (), dtype=torch.int64, device=torch.device("meta"))
        value.number, value.tracer = number, self
        return value

    def record(self, function: Any, args: Any, kwargs: dict[str, Any]) -> _Value:
        name = function.__name__
        if name in _QUESTIONS:
            raise NotImplementedError(f"it asks about the shape or the values of an index, with {name}")
        owner = next((key for key, space in _NAMESPACES.items() if getattr(space, name, None) == function), None)
        if owner is None and not is_tensor_method_or_property(function):
            raise NotImplementedError(f"{name} is not in torch or torch.nn.functional")
        if (_IN_PLACE.fullmatch(name) and not isinstance(args[0], _Value)) or "out" in kwargs:
            raise NotImplementedError(f"{name} writes to a tensor that is not worked out from the indices")
        arguments, keywords = list(map(self.written, args)), {key: self.written(x) for key, x in kwargs.items()}
        self.steps.append([owner or "Tensor", name, arguments, keywords])
        return self.value(_INDICES + len(self.steps) - 1)

    def written(self, value: Any) -> Any:
        """As JSON: a constant, or a list that starts with the kind of the value."""
        if isinstance(value, _Value):
            return ["value", value.number]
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


_MAKERS: dict[str, Callable[..., Any]] = {
    "list": lambda *items: list(items),
    "tuple": lambda *items: items,
    "slice": slice,
    "dtype": lambda name: getattr(torch, name),
    "device": torch.device,
    "...": lambda: Ellipsis,
}


def _run(term: Term, values: list[Any]) -> Any:
    makers: dict[str, Any] = {**_MAKERS, "value": values.__getitem__, "tensor": term.tensors.__getitem__}
    *steps, result = json.loads(term.function)
    for owner, name, args, kwargs in steps:
        keywords = {key: _read(value, makers) for key, value in kwargs.items()}
        values.append(getattr(_NAMESPACES[owner], name)(*[_read(value, makers) for value in args], **keywords))
    return _read(result, makers)


def _read(written: Any, makers: dict[str, Callable[..., Any]]) -> Any:
    return makers[written[0]](*[_read(item, makers) for item in written[1:]]) if isinstance(written, list) else written
