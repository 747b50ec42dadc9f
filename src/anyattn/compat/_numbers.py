"""Numbers as compiled bindings take them: Python's, NumPy's, or a tensor of one element."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def whole(name: str, value: Any) -> Any:
    """None passes. A tensor on a GPU is waited for, as it is by the original."""
    if type(value) is int or value is None or isinstance(value, torch.SymInt):
        return value
    number = real(name, value)
    if not number.is_integer():
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    return int(number)


def real(name: str, value: Any) -> Any:
    """None passes."""
    if type(value) is float or value is None or isinstance(value, (torch.SymFloat, torch.SymInt)):
        return value
    if isinstance(value, (str, bytes)) or not hasattr(value, "__float__") or _size(value) != 1:
        raise TypeError(f"{name} is {value!r}; it must be one number")
    return float(value.item() if hasattr(value, "item") else value)


def truth(name: str, value: Any) -> bool:
    """None is False."""
    return value if type(value) is bool else bool(real(name, value))


def bound(name: str, value: Any) -> Any:
    """An upper bound on lengths. It only saves time, so one that lies on a GPU is not waited for."""
    return None if isinstance(value, Tensor) and not value.is_cpu else whole(name, value)


def _size(value: Any) -> int:
    return value.numel() if isinstance(value, Tensor) else getattr(value, "size", 1)
