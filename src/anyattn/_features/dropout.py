"""Dropout as a hash of a seed and a score's address, so that any backend can redraw any tile of it."""

from __future__ import annotations

import torch
from torch import Tensor

_LOW_32 = 0xFFFFFFFF
# Odd, and below 2^31 so that a product with 32 bits fits torch's int64.
MULTIPLIERS = (0x7FEB352D, 0x2C1B3C6D)


def draw_seed(device: torch.device) -> Tensor:
    """Two 32-bit words from torch's generator. They stay on the device, so a graph's replay draws anew."""
    return torch.randint(0, _LOW_32 + 1, (2,), dtype=torch.int64, device=device)


def salted(seed: Tensor, salt: int) -> Tensor:
    """Another seed for each salt, for launches that count their rows and columns from 0 again."""
    return _mix(_mix(seed) + salt)


def threshold(probability: float) -> int:
    """A score is kept when the top 24 bits of its hash are at least this."""
    return round(probability * (1 << 24))


def keep_scale(probability: float) -> float:
    return 1 / (1 - probability) if probability < 1 else 0.0


def _mix(word: Tensor) -> Tensor:
    word = word & _LOW_32
    word = (word ^ (word >> 16)) * MULTIPLIERS[0] & _LOW_32
    word = (word ^ (word >> 15)) * MULTIPLIERS[1] & _LOW_32
    return word ^ (word >> 16)


def kept(seed: Tensor, probability: float, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
    """Which scores survive. The indices are int64 and broadcast against each other."""
    row_word = _mix(_mix(_mix(seed[0] + batch) + head) + row)
    column_word = _mix(_mix(_mix(seed[1] + head) + batch) + column)
    return _mix(row_word ^ column_word) >> 8 >= threshold(probability)
