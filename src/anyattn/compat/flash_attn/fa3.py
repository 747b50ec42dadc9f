"""FlashAttention 3's `flash_attn_interface` module.

`num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` tune its kernels and change no result.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import merge
from .._numbers import truth
from ._cache import New, attend_to_cache
from ._conventions import attend, descaled, unbind
from ._layout import Layout, attend_in
from ._stages import gradients

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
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
    tail = softmax_scale, causal, qv, window_size, attention_chunk, softcap, deterministic, return_attn_probs
    return _run(q, k, v, None, descaled(qv, q_descale, k_descale, v_descale), *tail)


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
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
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
    layout = Layout(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k)
    tail = softmax_scale, causal, qv, window_size, attention_chunk, softcap, deterministic, return_attn_probs
    return _run(q, k, v, layout, descaled(qv, q_descale, k_descale, v_descale), *tail)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is `[batch, len, 3, heads, dim]`, or `[batch, len, num_heads_q + 2 * kv_heads, dim]`."""
    tail = softmax_scale, causal, None, window_size, attention_chunk, softcap, deterministic, return_attn_probs
    q, k, v = unbind("qkv", qkv, 3, num_heads_q)
    return _run(q, k, v, None, descaled(None, q_descale, k_descale, v_descale), *tail)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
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
    """As FlashAttention 2's, with `page_table` for `block_table`. q and the new tokens may each be packed."""
    layout = Layout(cu_seqlens_q, None, max_seqlen_q, None, None, cache_seqlens, cache_leftpad, page_table)
    new = New(k, v, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new, rotary_seqlens)
    options: dict[str, Any] = {"qv": qv, "chunk": attention_chunk, "return_lse": bool(return_softmax_lse)}
    options["kv_scale"] = descaled(qv, q_descale, k_descale, v_descale)
    scores = softmax_scale, causal, window_size, softcap
    return attend_to_cache(layout, cache_batch_idx, q, k_cache, v_cache, new, scores, **options)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merge `[splits, batch, len, heads, dim]` by `[splits, batch, len, heads]`. The LSE keeps that order."""
    try:
        total, lse = merge(out_partial, lse_partial.mT)
    except (TypeError, ValueError) as error:
        raise RuntimeError(str(error)) from error
    return total.to(out_dtype or total.dtype) if out is None else out.copy_(total), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """The original's order of tiles. anyattn's kernels find their own, so this holds only its zeroed counter."""
    return cache_seqlens.new_zeros(1, dtype=torch.int32)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    *,
    out: Tensor | None = None,
    window_size: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the LSE and two empty accumulators. The last two arguments are the spelling of earlier releases."""
    layout = Layout(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k, leftpad_k, page_table)
    scores = (
        softmax_scale,
        causal,
        (window_size_left, window_size_right) if window_size is None else window_size,
        softcap,
    )
    options: dict[str, Any] = {"qv": qv, "chunk": attention_chunk, "return_lse": True}
    options["kv_scale"] = descaled(qv, q_descale, k_descale, v_descale)
    with torch.no_grad():
        if cu_seqlens_k is None:
            new = New(k_new, v_new, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new, seqlens_rotary)
            found, lse = attend_to_cache(layout, kv_batch_idx, q, k, v, new, scores, **options)
        elif k_new is None and kv_batch_idx is None and rotary_cos is None:
            found, lse = attend_in(layout, q, k, v, scores, **options)
        else:
            raise RuntimeError("k_new, kv_batch_idx and rotary_cos are for a cache, which has no cu_seqlens_k")
        target = out if out_ is None else out_
        return found if target is None else target.copy_(found), lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
    *,
    causal: bool = False,
    window_size: tuple[int, int] | None = None,
) -> Tensor:
    """Fill dq, dk and dv. `sequed` is the original's spelling, and the last two are that of earlier releases."""
    layout = Layout(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, sequed_q, sequed_k)
    window = (window_size_left, window_size_right) if window_size is None else window_size
    scores = softmax_scale, is_causal or causal, window, softcap
    return gradients(layout, (q, k, v), (dq, dk, dv), (out, softmax_lse, dout), scores, deterministic)[0]


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout | None,
    kv_scale: Any,
    scale: float | None,
    causal: bool,
    qv: Tensor | None,
    window_size: tuple[int, int],
    chunk: int,
    softcap: float,
    deterministic: bool,
    return_lse: bool,
) -> Any:
    scores, return_lse = (scale, causal, window_size, softcap), truth("return_attn_probs", return_lse)
    options: dict[str, Any] = {"deterministic": truth("deterministic", deterministic) or None, "return_lse": return_lse}
    if layout is None and qv is None and not chunk:
        result = attend(q, k, v, scores, kv_scale=kv_scale, **options)
    else:
        result = attend_in(layout or Layout(), q, k, v, scores, qv, chunk=chunk, kv_scale=kv_scale, **options)
    return (result[0], result[1].detach()) if return_lse else result
