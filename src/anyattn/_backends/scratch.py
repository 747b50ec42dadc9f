"""Scratch memory under the cap."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Callable, TypeVar

import torch
from torch import Tensor

from .. import _settings
from .._device import describe

_Found = TypeVar("_Found")

_lowered: ContextVar[int | None] = ContextVar("lowered", default=None)


def cap(device: torch.device) -> int:
    return _lowered.get() or _settings.scratch_cap(describe(device).memory)


def is_exhausted(error: RuntimeError) -> bool:
    """Only CUDA's allocator has an error type of its own."""
    signs = ("DefaultCPUAllocator", "std::bad_alloc", "out of memory")
    return isinstance(error, torch.cuda.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def with_less(device: torch.device, run: Callable[[], _Found]) -> _Found:
    """For a pass that ran out of memory: try it under ever lower caps."""
    size = cap(device)
    while True:
        size = max(_settings.LEAST_SCRATCH, size // 8)
        token = _lowered.set(size)
        try:
            return run()
        except RuntimeError as error:
            if size == _settings.LEAST_SCRATCH or not is_exhausted(error):
                raise
        finally:
            _lowered.reset(token)


def allocate(device: torch.device, wanted: int, least: int) -> Tensor:
    """As many of `wanted` bytes as the cap and a nearly full card allow, and never fewer than `least`."""
    size = max(least, min(wanted, cap(device)))
    while True:
        try:
            return torch.empty(size, dtype=torch.uint8, device=device)
        except torch.cuda.OutOfMemoryError:
            if size == least:
                raise
            size = max(least, size // 2)
