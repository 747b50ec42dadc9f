"""`flash_attn_with_kvcache`: append, then attend."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _settings, explain
from ..._append import append
from ..._features import cache
from ..._features.arguments import integer_tensor
from ..._features.tracing import is_compiling
from .._float8 import widened
from .._numbers import truth, whole
from ._conventions import Scores, theirs, translated
from ._layout import Layout, attend_in, check_qv, page_table, placed


class New(NamedTuple):
    """The tokens to append, and the rotary tables that turn them and q."""

    k: Tensor | None
    v: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    interleaved: Any
    offsets: Tensor | None = None  # of packed tokens
    positions: Tensor | None = None  # in the tables, where those are not the positions in the cache


def attend_to_cache(
    layout: Layout, rows: Tensor | None, q: Tensor, k: Tensor, v: Tensor, new: New, scores: Scores, **options: Any
) -> Any:
    """k and v are the caches. `layout.kv_ends` may be one number, and `rows` chooses among the rows."""
    q = widened(q)
    if q.dim() != (4 if layout.q_offsets is None else 3) or k.dim() != 4:
        raise RuntimeError(
            f"q has shape {tuple(q.shape)} and k_cache {tuple(k.shape)}; both need rank 4, or a packed q rank 3"
        )
    if (new.cos is None) != (new.sin is None) or (new.cos is not None and new.k is None):
        raise RuntimeError("rotary_cos and rotary_sin come together, and with the new k and v")
    if (new.k is None) != (new.v is None) or (new.k is not None and layout.kv_ends is None):
        raise RuntimeError("k, v and cache_seqlens must all be given to append to the cache")
    q_offsets, _, max_q_len, max_kv_len, q_used, ends, left, pages, _ = layout
    batch = q.shape[0] if q_offsets is None else q_offsets.shape[0] - 1
    if rows is None and pages is None and k.shape[0] > batch:
        k, v = k[:batch], v[:batch]
    queries = q_offsets, None, max_q_len, max_kv_len, q_used
    with torch.no_grad():
        try:
            pages = page_table(pages, rows)
            check_qv(q, k, v, options.get("qv"))
            room = k.shape[1] * (1 if pages is None else pages.shape[1])
            layout = Layout(*queries, None if ends is None else _lengths(ends, batch, new, room, q), left, pages)
            if new.k is not None:
                step = _step(layout, q, k, v, new, scores, options.get("chunk"))
                if not is_compiling() and (q.is_cpu or _settings.checking()):
                    _check_values(step, Layout(*queries, None, left, pages, cache.used_after(step)), scores, **options)
                q, used = append(step)
                layout = Layout(*queries, None, left, pages, used)
        except (TypeError, ValueError) as error:
            raise theirs(error) from error
        return attend_in(layout, q, k, v, scores, **options)


def _lengths(given: Any, batch: int, new: New, room: int, q: Tensor) -> Tensor:
    if isinstance(given, Tensor) and given.dim() > 0:
        return integer_tensor("cache_seqlens", given, 1)
    if isinstance(given, Tensor) and not given.is_cpu:
        return integer_tensor("cache_seqlens", given, 0).expand(batch)
    length, added = whole("cache_seqlens", given), 0 if new.k is None or new.offsets is not None else new.k.shape[1]
    if length > room - added:
        raise ValueError(f"cache_seqlens is {length}, with {added} new tokens; the cache has room for {room}")
    return torch.full((batch,), length, dtype=torch.int32, device=q.device)


def _step(layout: Layout, q: Tensor, k: Tensor, v: Tensor, new: Any, scores: Scores, chunk: Any) -> cache.Append:
    def int32(name: str, values: Tensor | None, rank: int = 1) -> Any:
        return None if values is None else integer_tensor(name, values, rank).to(q.device, torch.int32).contiguous()

    rotary = None
    if new.cos is not None:
        chosen, interleaved = translated(scores), truth("rotary_interleaved", new.interleaved)
        ordered = chosen["causal"] or chosen["window"] is not None or bool(chunk)
        starts = int32("rotary_seqlens", new.positions)
        rotary = cache.Rotary(widened(new.cos), widened(new.sin), interleaved, ordered, starts)
    lengths, left = int32("cache_seqlens", layout.kv_ends), int32("cache_leftpad", layout.left_padding)
    offsets = int32("cu_seqlens_q", layout.q_offsets), int32("cu_seqlens_k_new", new.offsets)
    step = cache.Append(
        q, new.k, new.v, k, v, lengths, left, int32("the page table", layout.pages, 2), rotary, *offsets
    )
    cache.check(step)
    return step


def _check_values(step: cache.Append, after: Layout, scores: Scores, qv: Tensor | None = None, **options: Any) -> None:
    """Where the lengths can be read, nothing is overwritten until the whole call is known to be valid."""
    q, k, v = step.q, step.k_cache, step.v_cache
    explain(q, k, v, **translated(scores), **placed(after, k, q.shape[0], **options))
    cache.check_positions(step)
