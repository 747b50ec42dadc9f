"""What FlashMLA's functions share: their operands, and the form of their LSE."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._numbers import whole


def laid_out(name: str, tensor: Any, *axes: str | int) -> Tensor:
    """An axis is given by its name, or by the size that it must have."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor {_written(axes)}")
    if tensor.dim() != len(axes) or any(
        [not isinstance(axis, str) and axis != size for axis, size in zip(axes, tensor.shape)]
    ):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {_written(axes)}")
    return tensor


def operand(name: str, tensor: Any, *axes: str | int) -> Tensor:
    """Queries, keys or values for prefill, which has no scales for quantised ones."""
    if isinstance(tensor, Tensor) and tensor.element_size() == 1:
        raise NotImplementedError(f"{name} has dtype {tensor.dtype}; anyattn's flash_mla takes FP8 only in decoding")
    return laid_out(name, tensor, *axes)


def refuse(reason: str, **arguments: object) -> None:
    """Raise for the first of these that is neither None nor False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"anyattn's flash_mla does not take {name} {reason}")


def value_dim(name: str, width: Any, dim: int) -> int:
    """The values are this many first columns of the keys. The kernels recognise that view, and read each row once."""
    width = whole(name, width)
    if width is None or not 0 < width <= dim:
        raise ValueError(f"{name} is {width}; it must be from 1 to the keys' head dim, {dim}")
    return width


def their_lse(lse: Tensor) -> Tensor:
    """A row that sees no key has +inf."""
    return lse.nan_to_num(torch.nan, torch.inf, torch.inf)


def _written(axes: tuple[str | int, ...]) -> str:
    return f"[{', '.join(map(str, axes))}]"
