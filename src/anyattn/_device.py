"""Facts about a device as a plain value, so that a plan can be made for a card that is absent."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch

_GIB = 1 << 30
_LEAST_CACHE = 4 << 20
# Shared memory that one block may ask for. Older torch versions do not report it.
_SHARED_KIB = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}


class Device(NamedTuple):
    name: str
    kind: str  # "cuda", "rocm", or torch's device type
    capability: tuple[int, int] = (0, 0)
    shared_memory: int = 0  # bytes a block
    processors: int = 4
    memory: int = 16 * _GIB
    cache: int = _LEAST_CACHE  # bytes of L2

    def __str__(self) -> str:
        return f"{self.name} (sm{self.capability[0]}{self.capability[1]})" if self.kind == "cuda" else self.name


def _nvidia(name: str, capability: tuple[int, int], processors: int, memory: int) -> Device:
    shared_kib = _SHARED_KIB.get(capability, 99 if capability >= (8, 0) else 48)
    return Device(name, "cuda", capability, shared_kib * 1024, processors, memory)


CARDS = {
    "cpu": Device("cpu", "cpu"),
    "v100": _nvidia("V100", (7, 0), 80, 16 * _GIB),
    "t4": _nvidia("T4", (7, 5), 40, 16 * _GIB),
    "a100": _nvidia("A100", (8, 0), 108, 40 * _GIB),
    "a10": _nvidia("A10", (8, 6), 72, 24 * _GIB),
    "l4": _nvidia("L4", (8, 9), 58, 24 * _GIB),
    "h100": _nvidia("H100", (9, 0), 132, 80 * _GIB),
    "h200": _nvidia("H200", (9, 0), 132, 140 * _GIB),
    "b200": _nvidia("B200", (10, 0), 148, 180 * _GIB),
    "rtx5090": _nvidia("RTX 5090", (12, 0), 170, 32 * _GIB),
}


@cache
def describe(device: torch.device) -> Device:
    """The facts of a device that is present."""
    if device.type != "cuda":
        return Device(device.type, device.type)
    card = torch.cuda.get_device_properties(device)
    capability = (card.major, card.minor)
    if torch.version.hip:
        return Device(card.name, "rocm", capability, 64 * 1024, card.multi_processor_count, card.total_memory)
    cache = getattr(card, "L2_cache_size", _LEAST_CACHE)  # from torch 2.4 on
    return _nvidia(card.name, capability, card.multi_processor_count, card.total_memory)._replace(cache=cache)
