"""`flash_mla_with_kvcache`: decoding over a paged latent cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import attention, merge
from .._float8 import kv_scale, widened
from .._numbers import real, truth
from .._offsets import cached
from ._conventions import laid_out, refuse, their_lse, value_dim
from ._quantised import format_of, over_rows
from ._sparse import over_slots, visible, with_sink

_CACHE = "pages", "page_size", "kv_heads"
_FIRST = "k_cache", "indices", "topk_length"
_EXTRA = "extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"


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
    and `block_table` and `cache_seqlens` are not read. `tile_scheduler_metadata` and `num_splits` only tune FlashMLA's
    kernels, and have no effect.
    """
    q = widened(laid_out("q", q, "batch", "q_len", "heads", "dim"))
    batch, q_len, heads, dim = q.shape
    width, causal = value_dim("head_dim_v", head_dim_v, dim), truth("causal", causal)
    k_cache = laid_out("k_cache", k_cache, *_CACHE, "dim")
    if is_fp8_kvcache is not None and truth("is_fp8_kvcache", is_fp8_kvcache) != (k_cache.element_size() == 1):
        raise ValueError(f"is_fp8_kvcache is {is_fp8_kvcache}, but k_cache has dtype {k_cache.dtype}")
    descale_q, descale_k = _descale("descale_q", descale_q), _descale("descale_k", descale_k)
    options: dict[str, Any] = {
        "scale": real("softmax_scale", softmax_scale),
        "kv_scale": kv_scale(("descale_q", descale_q), ("descale_k", descale_k), ("descale_k", descale_k)),
        "deterministic": truth("enable_batch_invariant", enable_batch_invariant) or None,
    }
    if indices is None:
        refuse("without indices", attn_sink=attn_sink, topk_length=topk_length, extra_topk_length=extra_topk_length)
        refuse("without indices", extra_k_cache=extra_k_cache, extra_indices_in_kvcache=extra_indices_in_kvcache)
        refuse("without indices", kv_format=kv_format)
        seqs = cached(laid_out("cache_seqlens", cache_seqlens, batch), laid_out("block_table", block_table, batch, "n"))
        k = _keys("k_cache", k_cache, dim)
        out, lse = attention(q, k, k[..., :width], seqs=seqs, causal=causal, return_lse=True, **options)
        return out, their_lse(lse)

    if causal:
        raise ValueError("causal is True and indices is given; hide later keys with an index of -1 instead")
    # `deterministic` keeps a result from depending on the batch only if the sequences are short, so they stay apart.
    tokens = q if options["deterministic"] else q.reshape(1, batch * q_len, heads, dim)

    def over(names: tuple[str, str, str], cache: Any, slots: Any, length: Tensor | None) -> tuple[Tensor, Tensor]:
        pages, page_size, _, size = laid_out(names[0], cache, *_CACHE, "dim").shape
        slots = visible(names[1], laid_out(names[1], slots, batch, q_len, "k"), pages * page_size, names[2], length)
        slots = slots.reshape(*tokens.shape[:2], slots.shape[2])
        if kv_format is None and (cache.element_size() > 1 or size == dim):
            return over_slots(tokens, _keys(names[0], cache, dim), width, slots, **options)
        if cache.element_size() > 1:
            raise ValueError(f"kv_format is {kv_format!r}, but {names[0]} has dtype {cache.dtype}")
        form = format_of(names[0], cache, dim, kv_format, truth("use_legacy", use_legacy))
        return over_rows(tokens, cache, form, width, slots, **options)

    if extra_k_cache is None and (extra_indices_in_kvcache is not None or extra_topk_length is not None):
        raise ValueError("extra_indices_in_kvcache and extra_topk_length need extra_k_cache, which is None")
    out, lse = over(_FIRST, k_cache, indices, topk_length)
    if extra_k_cache is not None:
        more, more_lse = over(_EXTRA, extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
        out, lse = merge([out, more], [lse, more_lse])
    out = with_sink(out, lse, attn_sink).view(batch, q_len, heads, width)
    return out, their_lse(lse).transpose(0, 1).reshape(heads, batch, q_len).transpose(0, 1).contiguous()


def _keys(name: str, cache: Tensor, dim: int) -> Tensor:
    """A cache with no scales in its rows. Servers keep e4m3 as plain bytes."""
    cache = laid_out(name, cache, *_CACHE, dim)
    return cache.view(torch.float8_e4m3fn) if cache.dtype in (torch.uint8, torch.int8) else cache


def _descale(name: str, scale: Any) -> Tensor | None:
    return None if scale is None else laid_out(name, scale.flatten() if isinstance(scale, Tensor) else scale, 1)
