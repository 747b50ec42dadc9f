"""Turns TransformerEngine's mask types, windows and padding masks into options of `anyattn.attention`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import Sequences, masks


def band(causal: bool, window: tuple[int, int] | None, bottom_right: bool) -> dict[str, Any]:
    """A negative side of `window` is unlimited. (-1, 0) is the causal default, so without `causal` it hides nothing."""
    if window is None:
        left = right = -1
    elif isinstance(window, (tuple, list)) and len(window) == 2:
        left, right = window
    else:
        raise ValueError(f"window_size is {window!r}; it must be a pair (left, right), with -1 for no limit")
    if left < 0 and (bottom_right if causal else right <= 0):
        return {"causal": causal}
    edges = (None if left < 0 else left, 0 if causal else None if right < 0 else right)
    return {"window": edges} if bottom_right else {"mask": masks.band(*edges, align="top_left")}


def hide(options: dict[str, Any], dropped: Any) -> None:
    """Add a mask in which True drops."""
    keep = ~_bool_mask(dropped)
    options["mask"] = options["mask"] & keep if "mask" in options else keep


def pad(options: dict[str, Any], attention_mask: Any) -> None:
    """Add padding masks `[batch, 1, 1, len]`: one for both sides, or a pair."""
    pair = attention_mask if isinstance(attention_mask, (tuple, list)) else (attention_mask, attention_mask)
    if len(pair) != 2 or any(_bool_mask(mask).dim() != 4 or mask.shape[1:3] != (1, 1) for mask in pair):
        raise ValueError("with padding, attention_mask must be [batch, 1, 1, len], or a pair of those")
    q_starts, q_used = _extent(pair[0])
    kv_starts, kv_used = (q_starts, q_used) if pair[1] is pair[0] else _extent(pair[1])
    options["seqs"] = Sequences.from_padding(q_starts=q_starts, q_used=q_used, kv_starts=kv_starts, kv_used=kv_used)
    # There may be padding between the first token and the last. Checking would synchronise, so apply the masks too.
    hide(options, pair[0].transpose(2, 3))
    hide(options, pair[1])


def _bool_mask(mask: Any) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        came = getattr(mask, "dtype", type(mask).__name__)
        raise ValueError(f"attention_mask is {came}; this attn_mask_type needs a bool tensor, in which True drops")
    return mask


def _extent(dropped: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's first token, and the count from there to its last."""
    dropped = dropped[:, 0, 0]
    before, after = dropped.cumprod(1).sum(1), dropped.flip(1).cumprod(1).sum(1)
    return before, (dropped.shape[1] - before - after).clamp(min=0)


def is_dense(options: dict[str, Any]) -> bool:
    """Whether the mask has a tensor in it."""
    mask = options.get("mask")
    return mask is not None and (isinstance(mask, Tensor) or any(term.kind == "tensor" for term in mask._terms))
