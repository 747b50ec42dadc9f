"""Attention on `[batch, heads, len, dim]` with one `attn_mask`, as torch's SDPA and its imitators take it."""

from __future__ import annotations

from typing import Any, Optional

import torch
from torch import Tensor

from .. import attention, masks
from .._features.tracing import is_plainly_eager

TOP_LEFT = masks.band(None, 0, align="top_left")  # what `is_causal` means there

_Pair = tuple[Tensor, Optional[Tensor]]


def mask_and_bias(dense: Tensor | None, band: masks.Mask | None) -> tuple[Any, Tensor | None]:
    if dense is not None and dense.dtype is torch.bool:
        return dense if band is None else band & dense, None
    return band, dense


def attend(q: Tensor, k: Tensor, v: Tensor, dense: Tensor | None, band: masks.Mask | None, **options: Any) -> _Pair:
    """The output, and the LSE if asked for. The output is laid out as q is, and programs rely on that to `view` it."""
    (mask, bias), heads_first = mask_and_bias(dense, band), q.is_contiguous()
    if heads_first and _fit_as_items(q, k, v, dense):
        # With each head as an item of the batch, neither the result nor the gradients need a copy.
        (batch, heads, q_len, dim), (_, _, k_len, k_dim), (_, _, v_len, value_dim) = q.shape, k.shape, v.shape
        items = batch * heads
        q, k, v = q.view(items, q_len, 1, dim), k.view(items, k_len, 1, k_dim), v.view(items, v_len, 1, value_dim)
        out, lse = _pair(attention(q, k, v, mask=mask, bias=bias, **options))
        out, lse = out.view(batch, heads, q_len, value_dim), None if lse is None else lse.view(batch, heads, q_len)
    else:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out, lse = _pair(attention(q, k, v, mask=mask, bias=bias, **options))
        out = out.transpose(1, 2).contiguous() if heads_first else out.transpose(1, 2)
    return out, lse


def _pair(found: Any) -> _Pair:
    return found if isinstance(found, tuple) else (found, None)


def _fit_as_items(q: Tensor, k: Tensor, v: Tensor, dense: Tensor | None) -> bool:
    plain = is_plainly_eager() and type(q) is Tensor and (dense is None or dense.dim() <= 2)
    return plain and q.shape[:2] == k.shape[:2] == v.shape[:2] and k.is_contiguous() and v.is_contiguous()
