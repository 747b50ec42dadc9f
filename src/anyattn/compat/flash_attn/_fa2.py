"""FlashAttention 2's calls."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._features.sequences import Sequences
from .._offsets import packed
from ._cache import attend_to_cache
from ._conventions import attend, fa2_lse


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
    if block_table is None:
        seqs = packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    else:
        seqs = Sequences.from_offsets(
            cu_seqlens_q, cu_seqlens_k, pages=block_table, max_q_len=max_seqlen_q, max_kv_len=max_seqlen_k
        )
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _run(q, k, v, seqs, *tail)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """kv is `[batch, kv_len, 2, kv_heads, dim]`. The other arguments are those of `flash_attn_func`."""
    k, v = _parts("kv", kv, 2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """qkv is `[batch, len, 3, heads, dim]`. The other arguments are those of `flash_attn_func`."""
    q, k, v = _parts("qkv", qkv, 3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """kv is `[tokens, 2, kv_heads, dim]`. The other arguments are those of `flash_attn_varlen_func`."""
    k, v = _parts("kv", kv, 2)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int | Tensor, *args: Any, **kwargs: Any
) -> Any:
    """qkv is `[tokens, 3, heads, dim]`. The other arguments are those of `flash_attn_varlen_func`."""
    q, k, v = _parts("qkv", qkv, 3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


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
    result = attend_to_cache(
        q,
        (k_cache, v_cache),
        (k, v),
        (rotary_cos, rotary_sin, rotary_interleaved),
        cache_seqlens,
        cache_batch_idx,
        cache_leftpad,
        block_table,
        (softmax_scale, causal, window_size, softcap),
        alibi=alibi_slopes,
        return_lse=return_softmax_lse,
    )
    return (result[0], fa2_lse(result[1])) if return_softmax_lse else result


def _parts(name: str, joined: Tensor, count: int) -> tuple[Tensor, ...]:
    if joined.dim() < 4 or joined.shape[-3] != count:
        raise RuntimeError(f"{name} has shape {tuple(joined.shape)}; it must be [..., {count}, heads, dim]")
    return joined.unbind(-3)


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqs: Sequences | None,
    dropout: float,
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    if return_attn_probs and dropout > 0:
        raise NotImplementedError("return_attn_probs with dropout_p > 0 asks for every score, which is never stored")
    result = attend(
        q,
        k,
        v,
        scale,
        causal,
        window_size,
        softcap,
        seqs=seqs,
        dropout=dropout,
        alibi=alibi.detach() if isinstance(alibi, Tensor) and alibi.requires_grad else alibi,
        deterministic=deterministic or None,
        return_lse=return_attn_probs,
    )
    return (result[0], fa2_lse(result[1]), q.new_empty(0)) if return_attn_probs else result
