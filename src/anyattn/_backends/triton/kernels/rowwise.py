"""The shape of the small kernels that pass once over a tensor, whole rows at a time."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
import triton

from ..records import Dims


class Rowwise(NamedTuple):
    """Their compile-time facts. None of the call's options is among them, so one compiled kernel serves all."""

    block: int
    dims: Dims
    dtype: torch.dtype
    page_size: int
    parts: int
    page_run: int = 1
    warps: int = 4
    stages: int = 1


@cache
def rowwise(dim: int, dtype: torch.dtype, page_size: int = 0, parts: int = 0, block: int = 0) -> Rowwise:
    width = max(32, triton.next_power_of_2(dim))
    return Rowwise(block or 4096 // width, Dims(dim, width), dtype, page_size, parts)
