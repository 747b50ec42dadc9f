"""From a user's function to an expression, so that it means in the backward pass what it meant at the call.

The function runs once, on `Value`s. One that needs real tensors becomes a single `call` node instead.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._call import Term
from .borrowing import Finding
from .builtins import Place
from .evaluate import check_result
from .programs import Opaque, Writer, variable
from .values import BOOL, REAL, Value, value

Predicate = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Score = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def predicate(function: Predicate, at: Place, compiling: bool) -> Value:
    arguments = at.batch, at.head, at.row, at.column
    found = _traced(function, arguments, compiling)
    if isinstance(found, str):
        return Value("call", BOOL, *arguments, held=Opaque(function, found))
    if found.kind != BOOL:
        raise TypeError(f"the predicate of mask returned {found.dtype}; it must return a bool tensor")
    return found


def score(function: Score, q: Tensor, is_learned: Callable[[Tensor], bool], compiling: bool) -> tuple[Term, Any]:
    """The term, and `Call.captured`. While compiling, the term of a function that cannot be traced is of no use."""
    if not callable(function):
        raise TypeError(f"score is a {type(function).__name__}; it must be a function")
    at, writer = Place(q), Writer(is_learned)
    arguments = variable("score", q), at.batch, at.head, at.row, at.column
    found = _traced(function, arguments, compiling)
    if isinstance(found, str):
        learned = () if compiling else _learned_by(function, q, is_learned)
        found = Value("call", REAL, *arguments, held=Opaque(function, found, learned, torch.is_grad_enabled()))
    elif found.kind != REAL:
        raise TypeError(f"score returned {found.dtype}; it must return a floating-point tensor")
    term, parts = writer.term("score", found), [placed("score", x, q.device).reshape(-1) for x in writer.learned]
    captured = None if len(parts) == 0 else parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
    return on_device(term, q.device), captured


def on_device(term: Term, device: torch.device) -> Term:
    name = "score" if term.kind == "score" else "the predicate of mask"
    for x in term.numbers:
        if type(x) is int and not -(1 << 63) <= x < 1 << 63:
            raise ValueError(f"{name} uses the integer {x}, which does not fit 64 bits")
    return Term(term.kind, tuple([placed(name, x.detach(), device) for x in term.tensors]), term.numbers, term.function)


def placed(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """As in torch, a tensor of rank 0 may be on the CPU."""
    if tensor.device == device:
        return tensor
    if tensor.dim() == 0 and tensor.is_cpu:
        return tensor.clone().to(device, non_blocking=device.type == "cuda")
    raise ValueError(f"{name} reads a tensor that is on {tensor.device}; it must be on q's device, {device}")


class _IndexingByValues(TorchFunctionMode):
    """torch.compile does not look for a `__torch_function__` inside the tuple of `table[i, j]`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [x for each in (*args, *(kwargs or {}).values()) for x in (each if type(each) is tuple else (each,))]
        if any([isinstance(x, Value) for x in given]):
            return Value.__torch_function__(function, types, args, kwargs)
        return function(*args, **(kwargs or {}))


def _traced(function: Callable[..., Any], arguments: tuple[Value, ...], compiling: bool) -> Value | str:
    """Or else the reason why not. A real fault in the function shows when it is given real tensors."""
    try:
        with _IndexingByValues() if compiling else contextlib.nullcontext():
            return value(function(*arguments))
    except NotImplementedError as error:
        return str(error)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _learned_by(function: Score, q: Tensor, is_learned: Callable[[Tensor], bool]) -> tuple[Tensor, ...]:
    shape = (1, 1, 1, 1)
    one = torch.zeros(shape, dtype=torch.promote_types(q.dtype, torch.float32), device=q.device)
    indices = [torch.zeros(shape, dtype=torch.int64, device=q.device) for _ in range(4)]
    runs = []
    for _ in range(2):  # tensors that the function makes out of sight, as vmap does, differ between runs
        with Finding(is_learned, own := one.clone()) as finding:
            found = function(own, *indices)
        check_result("score", found, shape)
        runs.append(finding.found)
    return tuple(x for key, x in runs[0].items() if key in runs[1])
