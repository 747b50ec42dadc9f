"""An expression in PyTorch operations."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from .borrowing import Borrowing
from .programs import Opaque, in_order
from .values import BOOL, INTEGER, REAL, Value

_NAMES = {op: f"bitwise_{op}" for op in ("and", "or", "xor", "not")}


def evaluate(
    roots: Sequence[Value], given: Callable[[str], Tensor], real: torch.dtype, device: torch.device
) -> list[Tensor]:
    """`given` has the variables, "score" and "bias" at rank 4, and "captured". The results broadcast against those."""
    nodes, found = in_order(roots), dict[int, Tensor]()
    last_use = {id(argument): x for x in nodes for argument in x.arguments}
    dtypes = {BOOL: torch.bool, INTEGER: torch.int64, REAL: real}
    for root in roots:
        last_use.pop(id(root), None)
    for x in nodes:
        arguments, dtype = [found[id(each)] for each in x.arguments], dtypes[x.kind]
        if x.op == "number":
            result = torch.full((), x.held, dtype=torch.float64 if x.kind == REAL else dtype, device="cpu")
            result = result.to(dtype).to(device, non_blocking=device.type == "cuda")
        elif x.op in ("read", "read_sorted"):
            result = in_dtype(x.held[tuple(_ranked(_bounded(*pair)) for pair in zip(arguments, x.held.shape))], dtype)
        elif x.op == "learned":
            result = in_dtype(given("captured")[_ranked(arguments[0])], dtype)
        elif x.op == "bounded":
            result = _bounded(*arguments)
        elif x.op == "cast":
            result = arguments[0].to(dtype)
        elif x.op == "call":
            result = _called(x.held, arguments, given, dtype)
        elif x.op == "floor_divide":
            result = torch.div(*arguments, rounding_mode="floor")
        else:
            result = getattr(torch, _NAMES.get(x.op, x.op))(*arguments) if arguments else given(x.op)
        found[id(x)] = result
        for each in x.arguments:  # each may be as large as the scores
            if last_use.get(id(each)) is x:
                found.pop(id(each), None)
    return [_ranked(found[id(root)]) for root in roots]


def in_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == torch.float64 != dtype:  # a finite bias must stay finite
        x = x.where(x.isinf(), x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max))
    return x.to(dtype)


def _bounded(index: Tensor, size: Any) -> Tensor:
    return torch.where((index < -size) | (index >= size), size - 1, torch.where(index < 0, index + size, index))


def _ranked(x: Tensor) -> Tensor:
    return x[(None,) * (4 - x.dim())] if x.dim() < 4 else x


def _called(opaque: Opaque, arguments: list[Tensor], given: Callable[[str], Tensor], dtype: torch.dtype) -> Tensor:
    name = "the predicate of mask" if dtype == torch.bool else "score"
    shape = tuple(torch.broadcast_shapes(*(x.shape for x in arguments)))
    if dtype != torch.bool:  # the function may edit its score in place
        arguments[0] = arguments[0].expand(shape).clone()
    learned = given("captured") if opaque.learned else None
    with contextlib.nullcontext() if dtype == torch.bool else Borrowing(opaque, learned, arguments[0]):
        found = opaque.function(*arguments)
    check_result(name, found, shape)
    return found.to(dtype)


def check_result(name: str, found: Any, shape: tuple[int, ...]) -> None:
    wanted = "a floating-point" if name == "score" else "a bool"
    if not isinstance(found, Tensor) or not (
        found.is_floating_point() if name == "score" else found.dtype == torch.bool
    ):
        raise TypeError(
            f"{name} returned {getattr(found, 'dtype', type(found).__name__)}; it must return {wanted} tensor"
        )
    if found.dim() > 4 or any(have != 1 and have != want for have, want in zip(found.shape[::-1], shape[::-1])):
        raise ValueError(f"{name} returned shape {tuple(found.shape)}; it must broadcast to {shape}")
