"""Checks of single arguments, with errors that name the argument, what came and what fits."""

from __future__ import annotations

import math
import numbers

import torch
from torch import Tensor


def integer(name: str, value: object, least: int | None = None) -> int:
    if type(value) is int and (least is None or value >= least):
        return value
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    number: int = value if isinstance(value, (int, torch.SymInt)) else int(value)  # type: ignore[assignment]
    if least is not None and number < least:
        raise ValueError(f"{name} is {value}; it must be {least} or more")
    return number


def finite(name: str, value: object) -> float:
    if type(value) is float and -math.inf < value < math.inf:
        return value
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real, torch.SymFloat)):
        raise TypeError(f"{name} is {value!r}; it must be a Python number")
    number = float(value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} is {value}; it must be finite")
    return number


def integer_tensor(name: str, value: object, *ranks: int) -> Tensor:
    if not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} is {getattr(value, 'dtype', type(value).__name__)}; it must be an integer tensor")
    if value.dim() not in ranks:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; its rank must be {' or '.join(map(str, ranks))}")
    return value


def float_tensor(name: str, value: object, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        raise TypeError(f"{name} is {getattr(value, 'dtype', type(value).__name__)}; it must be a float tensor")
    return on_device(name, value, device)


def on_device(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on q's device, {device}")
    return tensor


def broadcastable(name: str, tensor: Tensor, shape: tuple[int, int, int, int]) -> Tensor:
    """A rank-4 view of a tensor that broadcasts to `shape`."""
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise TypeError(f"{name} is nested or sparse; it must be a plain tensor")
    if tensor.dim() > 4 or any(have != 1 and have != want for have, want in zip(tensor.shape[::-1], shape[::-1])):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; it must broadcast to [batch, heads, q_len, kv_len] = {shape}"
        )
    return tensor if tensor.dim() == 4 else tensor[(None,) * (4 - tensor.dim())]
