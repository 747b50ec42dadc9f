"""SDPA on torch's jagged tensors, whose values are packed sequences."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import Sequences, attention


def fits(*operands: Any) -> bool:
    """All are `[batch, heads, len, dim]`, or all `[batch, len, dim]`, and jagged in their length."""
    rank = operands[0].dim()
    return rank in (3, 4) and all(x.dim() == rank and getattr(x, "_ragged_idx", None) == rank - 2 for x in operands)


def attend(
    query: Any, key: Any, value: Any, dense: Tensor | None, band: Any, grouped: bool, scale: Any, dropout: float
) -> Tensor:
    if dense is not None or not fits(query, key, value):
        raise ValueError("nested query, key and value must have one rank and be jagged in dim -2, with no attn_mask")
    if key.shape[-2] != value.shape[-2]:
        raise ValueError("key and value must have the same offsets")
    has_heads = query.dim() == 4
    q, k, v = (x.values().transpose(0, 1) if has_heads else x.values()[:, None] for x in (query, key, value))
    if not grouped and 1 != k.shape[1] != q.shape[1]:
        raise ValueError(f"query has {q.shape[1]} heads and key {k.shape[1]}, which needs enable_gqa=True")
    seqs = Sequences.from_offsets(query.offsets(), key.offsets(), q_used=query.lengths(), kv_used=key.lengths())
    out = attention(q, k, v, seqs=seqs, mask=band, scale=scale, dropout=dropout)
    nested = torch.nested.nested_tensor_from_jagged(out if has_heads else out[:, 0], query.offsets(), query.lengths())
    return nested.transpose(1, 2) if has_heads else nested
