"""`flash_attn_with_kvcache`: append, then attend."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import _settings
from ..._api import explain
from ..._append import append
from ..._features import cache
from ..._features.arguments import integer, integer_tensor
from ..._features.sequences import Sequences
from ..._features.tracing import is_compiling
from .._offsets import cached
from ._conventions import attend, cap, window


def attend_to_cache(
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    new: tuple[Tensor | None, Tensor | None],
    rotary: tuple[Tensor | None, Tensor | None, bool],
    lengths: int | Tensor | None,
    rows: Tensor | None,
    left_padding: Tensor | None,
    pages: Tensor | None,
    scores: tuple[float | None, bool, Any, float],
    **options: Any,
) -> Any:
    """`scores` is the scale, `causal`, the window and the soft cap."""
    (k_cache, v_cache), (k, v), (cos, sin, _) = caches, new, rotary
    if q.dim() != 4 or k_cache.dim() != 4:
        raise RuntimeError(f"q has shape {tuple(q.shape)} and k_cache {tuple(k_cache.shape)}; both need rank 4")
    if rows is not None and pages is not None:
        raise RuntimeError("cache_batch_idx and a page table were both given; the table already says where rows lie")
    if (cos is None) != (sin is None) or (cos is not None and k is None):
        raise RuntimeError("rotary_cos and rotary_sin come together, and with the new k and v")
    if (k is None) != (v is None) or (k is not None and lengths is None):
        raise RuntimeError("k, v and cache_seqlens must all be given to append to the cache")
    batch = q.shape[0]
    if rows is None and pages is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    if torch.is_grad_enabled() and (q.requires_grad or k_cache.requires_grad or v_cache.requires_grad):
        q, k_cache, v_cache = q.detach(), k_cache.detach(), v_cache.detach()
    seqs: Sequences | None
    try:
        if rows is not None:
            pages = integer_tensor("cache_batch_idx", rows, 1)[:, None]  # each row of the cache is one long page
        if lengths is not None and not isinstance(lengths, Tensor):
            added, room = 0 if k is None else k.shape[1], k_cache.shape[1] * (1 if pages is None else pages.shape[1])
            if integer("cache_seqlens", lengths, 0) > room - added:
                raise ValueError(f"cache_seqlens is {lengths}, with {added} new tokens; the cache has room for {room}")
            lengths = torch.full((batch,), lengths, dtype=torch.int32, device=q.device)
        if k is not None and v is not None:
            places = (
                _int32("cache_seqlens", lengths, 1, q),
                _int32("cache_leftpad", left_padding, 1, q),
                _int32("the page table", pages, 2, q),
            )
            ordered = scores[1] or window(scores[2]) is not None or options.get("mask") is not None
            turn = None if cos is None or sin is None else cache.Rotary(cos, sin, rotary[2], ordered)
            q, seqs = _append(cache.Append(q, k, v, k_cache, v_cache, *places, turn), scores, options)
        elif left_padding is None:
            seqs = cached(lengths, pages)
        else:
            used = None if lengths is None else lengths - left_padding
            seqs = Sequences.from_padding(kv_starts=left_padding, kv_used=used, pages=pages)
    except (TypeError, ValueError) as error:
        raise RuntimeError(str(error)) from error
    return attend(q, k_cache, v_cache, *scores, seqs=seqs, **options)


def _append(step: cache.Append, scores: tuple[Any, ...], options: dict[str, Any]) -> tuple[Tensor, Sequences]:
    cache.check(step)
    if not is_compiling() and (step.q.is_cpu or _settings.checking()):
        # Where the lengths can be read, nothing is overwritten until the whole call is known to be valid.
        Sequences.from_padding(kv_used=step.lengths)
        seqs = Sequences.from_padding(kv_starts=step.left_padding, kv_used=cache.used_after(step), pages=step.pages)
        scale, causal, window_size, softcap = scores
        options = dict(options, scale=scale, causal=causal, window=window(window_size), softcap=cap(softcap))
        explain(step.q, step.k_cache, step.v_cache, seqs=seqs, **options)
        cache.check_positions(step)
    with torch.no_grad():
        q, used = append(step)
    return q, Sequences.from_padding(kv_starts=step.left_padding, kv_used=used, pages=step.pages)


def _int32(name: str, values: Tensor | None, rank: int, q: Tensor) -> Any:
    return None if values is None else integer_tensor(name, values, rank).to(q.device, torch.int32).contiguous()
