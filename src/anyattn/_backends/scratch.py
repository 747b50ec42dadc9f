"""Scratch memory under the cap."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _settings
from .._device import describe


def cap(device: torch.device) -> int:
    return _settings.scratch_cap(describe(device).memory)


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
