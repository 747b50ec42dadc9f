"""FlashAttention 2's calls."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._numbers import truth
from ._cache import New, attend_to_cache
from ._conventions import attend, fa2_lse, probability, unbind
from ._layout import Layout, attend_in


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is `[batch, q_len, heads, dim]`; k and v are `[batch, kv_len, kv_heads, dim]`."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _run(q, k, v, None, *tail)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q, k and v are `[tokens, heads, dim]`; with `block_table`, k and v are `[pages, page_size, kv_heads, dim]`."""
    layout = Layout(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, pages=block_table)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _run(q, k, v, layout, *tail)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is `[batch, kv_len, 2, kv_heads, dim]`."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = unbind("kv", kv, 2)
    return _run(q, k, v, None, *tail)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is `[batch, len, 3, heads, dim]`."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = unbind("qkv", qkv, 3)
    return _run(q, k, v, None, *tail)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is `[tokens, 2, kv_heads, dim]`."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = unbind("kv", kv, 2)
    return _run(q, k, v, Layout(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), *tail)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is `[tokens, 3, heads, dim]`."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = unbind("qkv", qkv, 3)
    return _run(q, k, v, Layout(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen), *tail)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write k and v into the cache from `cache_seqlens` on, then attend to it. There is no backward.

    Pages may have any size. `num_splits` changes no result; the planner chooses the split.
    """
    if cache_batch_idx is not None and block_table is not None:
        raise RuntimeError("cache_batch_idx and block_table were both given; the table already says where rows lie")
    layout = Layout(kv_ends=cache_seqlens, left_padding=cache_leftpad, pages=block_table)
    new, scores = New(k, v, rotary_cos, rotary_sin, rotary_interleaved), (softmax_scale, causal, window_size, softcap)
    return_lse = bool(return_softmax_lse)
    result = attend_to_cache(
        layout, cache_batch_idx, q, k_cache, v_cache, new, scores, alibi=alibi_slopes, return_lse=return_lse
    )
    return (result[0], fa2_lse(result[1])) if return_lse else result


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout | None,
    dropout: float,
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    dropout, return_lse = probability(dropout), truth("return_attn_probs", return_attn_probs)
    if return_lse and dropout > 0:
        raise NotImplementedError("return_attn_probs with dropout_p > 0 asks for every score, which is never stored")
    options: dict[str, Any] = {
        "dropout": dropout,
        "alibi": alibi.detach() if isinstance(alibi, Tensor) and alibi.requires_grad else alibi,
        "deterministic": truth("deterministic", deterministic) or None,
        "return_lse": return_lse,
    }
    scores = scale, causal, window_size, softcap
    result = attend(q, k, v, scores, **options) if layout is None else attend_in(layout, q, k, v, scores, **options)
    return (result[0], fa2_lse(result[1]), q.new_empty(0)) if return_lse else result
