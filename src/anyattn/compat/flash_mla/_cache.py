"""`flash_mla_with_kvcache`: decoding over a paged latent cache."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ... import attention, merge
from .._numbers import real, truth
from .._offsets import cached
from ._conventions import laid_out, operand, refuse, their_lse, values
from ._sparse import over_slots, visible, with_sink

_CACHE = "pages", "page_size", "kv_heads"


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
    kv_format: str | None = None,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output `[batch, q_len, heads, head_dim_v]`, and the LSE `[batch, heads, q_len]` without the sink.

    With `indices`, `[batch, q_len, k]`, each query sees those slots (`page * page_size + offset`) of the whole cache,
    and `block_table` and `cache_seqlens` are not read. `tile_scheduler_metadata`, `num_splits` and `use_legacy` only
    choose and tune FlashMLA's kernels, and have no effect.
    """
    fp8 = truth("is_fp8_kvcache", is_fp8_kvcache)
    refuse("(an FP8 cache)", is_fp8_kvcache=fp8, kv_format=kv_format, descale_q=descale_q, descale_k=descale_k)
    invariant = truth("enable_batch_invariant", enable_batch_invariant)
    refuse("(how it splits the keys depends on the batch)", enable_batch_invariant=invariant)
    batch, q_len, heads, dim = operand("q", q, "batch", "q_len", "heads", "dim").shape
    v = values(operand("k_cache", k_cache, *_CACHE, dim), "head_dim_v", head_dim_v)
    scale, causal = real("softmax_scale", softmax_scale), truth("causal", causal)
    if indices is None:
        refuse("without indices", attn_sink=attn_sink, topk_length=topk_length, extra_topk_length=extra_topk_length)
        refuse("without indices", extra_k_cache=extra_k_cache, extra_indices_in_kvcache=extra_indices_in_kvcache)
        seqs = cached(laid_out("cache_seqlens", cache_seqlens, batch), laid_out("block_table", block_table, batch, "n"))
        out, lse = attention(q, k_cache, v, seqs=seqs, scale=scale, causal=causal, return_lse=True)
        return out, their_lse(lse)

    if causal:
        raise ValueError("causal is True and indices is given; hide later keys with an index of -1 instead")
    tokens = q.reshape(1, batch * q_len, heads, dim)

    def over(cache: Tensor, name: str, slots: Any, length_name: str, length: Tensor | None) -> tuple[Tensor, Tensor]:
        slots = laid_out(name, slots, batch, q_len, "k")
        slots = visible(name, slots, cache.shape[0] * cache.shape[1], length_name, length)
        return over_slots(tokens, cache, v.shape[-1], slots.flatten(0, 1)[None, None], scale)

    if extra_k_cache is None:
        if extra_indices_in_kvcache is not None or extra_topk_length is not None:
            raise ValueError("extra_indices_in_kvcache and extra_topk_length need extra_k_cache, which is None")
        out, lse = over(k_cache, "indices", indices, "topk_length", topk_length)
    else:
        more = operand("extra_k_cache", extra_k_cache, *_CACHE, dim)
        first = over(k_cache, "indices", indices, "topk_length", topk_length)
        second = over(
            more, "extra_indices_in_kvcache", extra_indices_in_kvcache, "extra_topk_length", extra_topk_length
        )
        out, lse = merge([first[0], second[0]], [first[1], second[1]])
    out = with_sink(out, lse, attn_sink).view(batch, q_len, heads, v.shape[-1])
    return out, their_lse(lse).reshape(heads, batch, q_len).transpose(0, 1).contiguous()
