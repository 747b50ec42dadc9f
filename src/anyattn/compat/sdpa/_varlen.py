"""torch's `varlen_attn`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ... import Sequences, attention
from .._offsets import packed


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Any,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    return_aux: Any = None,
    *,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """As `torch.nn.attention.varlen.varlen_attn` of any release: `[tokens, heads, dim]`, aligned bottom-right.

    Grouped heads work with or without `enable_gqa`. `num_splits=1` asks for reproducible bits.
    """
    if seqused_k is None and block_table is None:
        seqs = packed(cu_seq_q, cu_seq_k, max_q, max_k)
    else:
        seqs = Sequences.from_offsets(
            cu_seq_q, cu_seq_k, kv_used=seqused_k, pages=block_table, max_q_len=max_q, max_kv_len=max_k
        )
    left, right = window_size
    causal = is_causal or right == 0
    window = None if left < 0 and right <= 0 else (None if left < 0 else left, None if right < 0 else right)
    return_lse = return_aux is not None and return_aux.lse
    result = attention(
        query,
        key,
        value,
        seqs=seqs,
        causal=causal,
        window=window,
        scale=scale,
        deterministic=num_splits == 1 or None,
        return_lse=return_lse,
    )
    return (result[0], result[1].detach().masked_fill(result[1] == -math.inf, math.inf)) if return_lse else result


def varlen_attn_out(out: Tensor, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        result = varlen_attn(*args, **kwargs)
        return (out.copy_(result[0]), result[1]) if isinstance(result, tuple) else out.copy_(result)
