"""Mask types, windows, padding masks and cumulative lengths -> options of `anyattn.attention`."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ... import Sequences, masks
from ..._features.tracing import is_compiling
from .. import _offsets

_latest: tuple[object, object, Sequences] | None = None


def band(causal: bool, window: tuple[int, int] | None, bottom_right: bool) -> dict[str, Any]:
    """A negative side of `window` is unlimited. Without `causal`, so is the causal default, (-1, 0)."""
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
    # Only a synchronisation could rule out holes between the first token and the last.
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
    return mask is not None and (isinstance(mask, Tensor) or bool(mask._keeps))


def padded(cu_q: Tensor, cu_kv: Tensor) -> Sequences:
    """One sequence at the start of each batch row."""
    return _remembered(_padded, cu_q, cu_kv)


def packed(
    cu_q: Tensor | None,
    cu_kv: Tensor | None,
    slots_q: Tensor | None,
    slots_kv: Tensor | None,
    max_q: int | Tensor | None,
    max_kv: int | Tensor | None,
    split: bool,
) -> Sequences:
    """`thd`: sequence n has `cu[n + 1] - cu[n]` tokens, from `slots[n]` on.

    A call that is `split` over ranks reads the lengths once for each `Sequences`, so a change needs a new one.
    """
    if cu_q is None or cu_kv is None:
        raise ValueError("qkv_format is 'thd', which needs cu_seqlens_q and cu_seqlens_kv")
    slots_q, slots_kv = cu_q if slots_q is None else slots_q, cu_kv if slots_kv is None else slots_kv
    if slots_q is cu_q and slots_kv is cu_kv and not split:
        return _offsets.packed(cu_q, cu_kv, max_q, max_kv)
    return _remembered(_with_gaps, cu_q, cu_kv, slots_q, slots_kv, max_q, max_kv)


def _padded(cu_q: Tensor, cu_kv: Tensor) -> Sequences:
    return Sequences.from_padding(q_used=cu_q.diff(), kv_used=cu_kv.diff())


def _with_gaps(cu_q: Tensor, cu_kv: Tensor, slots_q: Tensor, slots_kv: Tensor, max_q: Any, max_kv: Any) -> Sequences:
    q_used = cu_q.diff()
    kv_used = q_used if cu_kv is cu_q else cu_kv.diff()
    return Sequences.from_offsets(slots_q, slots_kv, q_used=q_used, kv_used=kv_used, max_q_len=max_q, max_kv_len=max_kv)


def _remembered(build: Callable[..., Sequences], *sources: Any) -> Sequences:
    """Every layer of a step passes the same tensors."""
    global _latest
    # A graph must work out the used lengths itself, to see the values of each replay.
    if is_compiling() or (sources[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return build(*sources)
    try:
        key = [(id(each), each._version) if isinstance(each, Tensor) else each for each in sources]
    except RuntimeError:  # tensors made under inference_mode do not count their changes
        return build(*sources)
    key.append(torch.is_inference_mode_enabled())  # what is made there cannot be saved for a backward pass
    if (latest := _latest) is None or latest[0] != key:
        _latest = latest = key, sources, build(*sources)  # holding the sources keeps their ids theirs
    return latest[2]
