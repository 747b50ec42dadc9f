"""FlashAttention's spelling of the options."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._api import attention


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float | None,
    **options: Any,
) -> Any:
    try:
        return attention(
            q, k, v, scale=scale, causal=causal, window=window(window_size), softcap=cap(softcap), **options
        )
    except (TypeError, ValueError) as error:
        raise RuntimeError(str(error)) from error


def window(window_size: Any) -> tuple[int | None, int | None] | None:
    if window_size is None or window_size == (-1, -1):
        return None
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}; it must be a pair (left, right), with -1 for no limit")
    left, right = window_size
    left, right = None if left is None or left < 0 else left, None if right is None or right < 0 else right
    return None if left is None and right is None else (left, right)


def cap(softcap: float | None) -> float | None:
    return None if softcap is None or softcap <= 0 else softcap


def fa2_lse(lse: Tensor) -> Tensor:
    """It carries no gradient, and is +inf in a row that sees no key."""
    return lse.detach().nan_to_num(nan=float("nan"), posinf=float("inf"), neginf=float("inf"))


def refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"anyattn's flash_attn does not take {name}; it must be None")
