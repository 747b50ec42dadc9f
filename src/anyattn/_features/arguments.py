"""Checks of single arguments, with errors that name the argument, what came and what fits."""

from __future__ import annotations

import numbers

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)
_LARGEST = 1e30  # kernels multiply such numbers by constants, in float32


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
    if type(value) is float and -_LARGEST <= value <= _LARGEST:
        return value
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real, torch.SymFloat)):
        raise TypeError(f"{name} is {value!r}; it must be a Python number")
    if not -_LARGEST <= value <= _LARGEST:  # type: ignore[operator]
        raise ValueError(f"{name} is {value}; it must be finite, and at most {_LARGEST} in size")
    return float(value)


def plain(name: str, tensor: Tensor) -> Tensor:
    """A tensor that has an address and strides, or a DTensor. An asynchronous collective's result is copied."""
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise TypeError(f"{name} is nested or sparse; it must be a plain tensor (pack sequences, and pass seqs=)")
    if type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__") and not is_distributed(tensor):
        tensor = tensor.clone()
        if hasattr(tensor, "__tensor_flatten__"):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a plain tensor or a DTensor")
    return tensor


def is_distributed(tensor: Tensor | None) -> bool:
    return tensor is not None and type(tensor) is not Tensor and hasattr(type(tensor), "to_local")


def integer_tensor(name: str, value: object, *ranks: int) -> Tensor:
    if not isinstance(value, Tensor) or value.dtype not in _INTEGERS:
        raise TypeError(f"{name} is {_kind(value)}; it must be an integer tensor, such as int32 or int64")
    if value.dim() not in ranks:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; its rank must be {' or '.join(map(str, ranks))}")
    return value


def float_tensor(
    name: str, value: object, device: torch.device | None, dtypes: tuple[torch.dtype, ...] = FLOATS
) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be float16, bfloat16, float32 or float64")
    return plain(name, value) if device is None or value.device == device else on_device(name, value, device)


def on_device(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on q's device, {device}")
    return plain(name, tensor)


def broadcastable(name: str, tensor: Tensor, shape: tuple[int, int, int, int]) -> Tensor:
    """A rank-4 view of a tensor that broadcasts to `shape`."""
    own = tensor.shape
    a, b, c, d = own if len(own) == 4 else (1, 1, 1, 1, *own)[-4:]
    if len(own) > 4 or 1 != a != shape[0] or 1 != b != shape[1] or 1 != c != shape[2] or 1 != d != shape[3]:
        raise ValueError(f"{name} has shape {tuple(own)}; it must broadcast to [batch, heads, q_len, kv_len] = {shape}")
    return tensor if len(own) == 4 else tensor[(None,) * (4 - len(own))]


def _kind(value: object) -> object:
    return value.dtype if isinstance(value, Tensor) else type(value).__name__
