"""Lets the card at hand stand in for another: it runs the kernels and tiles that anyattn plans for that one."""

from __future__ import annotations

import os

from .. import _dispatch, _proof
from .._device import CARDS, Device

_card: str | None = None  # for which this process plans


def refusal(card: str, present: Device) -> str | None:
    """Why a device cannot stand in for a card."""
    wanted = CARDS[card]
    if present.kind != "cuda":
        reason = "it is not an NVIDIA GPU"
    elif present.capability < wanted.capability:
        reason = "its instructions are older"
    elif present.shared_memory < wanted.shared_memory:
        reason = f"it has {present.shared_memory >> 10} KiB of shared memory a block, not {wanted.shared_memory >> 10}"
    else:
        return None
    return f"{present} cannot stand in for the {wanted}: {reason}"


def begin(card: str) -> None:
    """Holds for the rest of the process, which must not have run attention yet."""
    global _card
    _card = card
    os.environ.update(DISABLE_MMA_V3="1", DISABLE_MMA_V5="1")  # Triton compiles for the card at hand
    _dispatch.describe = lambda device: CARDS[card]  # type: ignore[attr-defined, assignment]
    _proof.RUN_ON = {CARDS[card].capability}  # the benchmark checks the answer, and must not time a fallback


def require(card: str | None) -> None:
    if card != _card:
        raise ValueError(f"a workload with card={card!r} needs a process of its own; run it with `anyattn bench`")
