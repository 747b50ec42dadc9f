"""Turns TransformerEngine's `cu_seqlens` into `Sequences`."""

from __future__ import annotations

from torch import Tensor

from ... import Sequences


def padded(cu_q: Tensor, cu_kv: Tensor) -> Sequences:
    """One sequence at the start of each batch row."""
    q_used = cu_q.diff()
    return Sequences.from_padding(q_used=q_used, kv_used=q_used if cu_kv is cu_q else cu_kv.diff())


def packed(
    cu_q: Tensor | None,
    cu_kv: Tensor | None,
    slots_q: Tensor | None,
    slots_kv: Tensor | None,
    max_q: int | Tensor | None,
    max_kv: int | Tensor | None,
) -> Sequences:
    """`thd`: sequence n has `cu[n + 1] - cu[n]` tokens, from `slots[n]` on."""
    if cu_q is None or cu_kv is None:
        raise ValueError("qkv_format is 'thd', which needs cu_seqlens_q and cu_seqlens_kv")
    slots_q, slots_kv = cu_q if slots_q is None else slots_q, cu_kv if slots_kv is None else slots_kv
    q_used = kv_used = None
    if slots_q is not cu_q or slots_kv is not cu_kv:
        q_used = cu_q.diff()
        kv_used = q_used if cu_kv is cu_q else cu_kv.diff()
    return Sequences.from_offsets(slots_q, slots_kv, q_used=q_used, kv_used=kv_used, max_q_len=max_q, max_kv_len=max_kv)
