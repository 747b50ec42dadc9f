"""FlashAttention 3's `flash_attn_interface` module.

`num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` tune its kernels and change no result.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import masks
from ..._features.sequences import Sequences
from .._offsets import packed
from ._cache import attend_to_cache
from ._conventions import attend, refuse

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: None = None,
    k_descale: None = None,
    v_descale: None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q is `[batch, q_len, heads, dim]`; k and v are `[batch, kv_len, kv_heads, dim]`."""
    refuse(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    tail = softmax_scale, causal, qv, window_size, attention_chunk, softcap, deterministic, return_attn_probs
    return _run(q, k, v, None, *tail)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: None = None,
    k_descale: None = None,
    v_descale: None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are `[tokens, heads, dim]`."""
    if seqused_q is None and seqused_k is None:
        seqs = packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    else:
        seqs = Sequences.from_offsets(
            cu_seqlens_q,
            cu_seqlens_k,
            q_used=seqused_q,
            kv_used=seqused_k,
            max_q_len=max_seqlen_q,
            max_kv_len=max_seqlen_k,
        )
    refuse(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    tail = softmax_scale, causal, qv, window_size, attention_chunk, softcap, deterministic, return_attn_probs
    return _run(q, k, v, seqs, *tail)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: None = None,
    cu_seqlens_k_new: None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: None = None,
    q_descale: None = None,
    k_descale: None = None,
    v_descale: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """As FlashAttention 2's, with `page_table` for `block_table`. The queries cannot be packed."""
    refuse(qv=qv, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k_new=cu_seqlens_k_new, rotary_seqlens=rotary_seqlens)
    refuse(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    return attend_to_cache(
        q,
        (k_cache, v_cache),
        (k, v),
        (rotary_cos, rotary_sin, rotary_interleaved),
        cache_seqlens,
        cache_batch_idx,
        cache_leftpad,
        page_table,
        (softmax_scale, causal, window_size, softcap),
        mask=masks.chunks(attention_chunk) if attention_chunk else None,
        return_lse=return_softmax_lse,
    )


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqs: Sequences | None,
    scale: float | None,
    causal: bool,
    qv: Tensor | None,
    window_size: tuple[int, int],
    chunk: int,
    softcap: float,
    deterministic: bool,
    return_lse: bool,
) -> Any:
    if qv is not None:
        # A score is q.k + qv.v, and the default scale counts both widths.
        q, k = torch.cat((q, qv), -1), torch.cat((k, v), -1)
    result = attend(
        q,
        k,
        v,
        scale,
        causal,
        window_size,
        softcap,
        seqs=seqs,
        mask=masks.chunks(chunk) if chunk else None,
        deterministic=deterministic or None,
        return_lse=return_lse,
    )
    return (result[0], result[1].detach()) if return_lse else result
