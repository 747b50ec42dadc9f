"""Where FlashAttention's arguments say that the sequences lie. Any of them may come with any other."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import Sequences, masks
from ..._features.arguments import integer_tensor
from ..._features.lengths import owners
from ..._features.tracing import is_compiling
from .._float8 import widened
from .._numbers import bound, whole
from .._offsets import cached, packed
from ._conventions import Scores, attend


class Layout(NamedTuple):
    q_offsets: Tensor | None = None  # without them, q is [batch, len, heads, dim]
    kv_offsets: Tensor | None = None
    max_q_len: Any = None
    max_kv_len: Any = None
    q_used: Tensor | None = None
    kv_ends: Any = None  # they count the left padding, and are negative in a row that only pads the batch
    left_padding: Tensor | None = None
    pages: Tensor | None = None
    kv_used: Tensor | None = None  # in place of the ends: the counts of keys that an append has found


def attend_in(
    layout: Layout, q: Tensor, k: Tensor, v: Tensor, scores: Scores, qv: Tensor | None = None, **options: Any
) -> Any:
    if qv is not None:
        q, k = _with_qv(widened(q), k, v, widened(qv))
    if layout.q_offsets is None and layout.kv_offsets is not None:
        return _as_packed(layout, q, k, v, scores, options)
    try:
        options = placed(layout, k, q.shape[0], **options)
    except (TypeError, ValueError) as error:
        raise RuntimeError(str(error)) from error
    return attend(q, k, v, scores, **options)


def placed(layout: Layout, k: Tensor, size: int, chunk: Any = 0, **options: Any) -> dict[str, Any]:
    """The options with `seqs`, and with the mask of chunks. `size` is that of q's first dim."""
    q_offsets, kv_offsets, max_q_len, max_kv_len, q_used, ends, left, pages, used = layout
    chunk = whole("attention_chunk", chunk)
    mask = masks.chunks(chunk) if chunk else None
    if q_offsets is None:
        if ends is not None:
            used = (ends if left is None else ends - left).clamp(min=0)
        if q_used is None and left is None:
            seqs = cached(used, pages)
        else:
            seqs = Sequences.from_padding(q_used=q_used, kv_starts=left, kv_used=used, pages=pages)
        return dict(options, seqs=seqs, mask=mask)
    bounds = {"max_q_len": bound("max_seqlen_q", max_q_len), "max_kv_len": bound("max_seqlen_k", max_kv_len)}
    if kv_offsets is not None and q_used is None and ends is None and left is None and pages is None:
        return dict(options, seqs=packed(q_offsets, kv_offsets, *bounds.values()), mask=mask)
    if kv_offsets is None and pages is None:  # each row of k is one long page
        pages = torch.arange(q_offsets.shape[0] - 1, dtype=torch.int32, device=k.device)[:, None]
    if used is not None:
        ends = used if left is None else used + left
    elif ends is None and kv_offsets is not None:
        ends = kv_offsets.diff()
    elif ends is None and pages is not None:
        ends = torch.full_like(q_offsets[1:], pages.shape[1] * k.shape[1])
    if left is not None and pages is None and kv_offsets is not None:
        kv_offsets, ends = kv_offsets + torch.nn.functional.pad(left, (0, 1)), ends - left
    elif left is not None:  # with packed queries, paged keys have no starts of their own
        starts = left[owners(q_offsets[:-1], torch.arange(size, device=left.device))]
        mask = masks.intervals(starts, torch.full_like(starts, torch.iinfo(starts.dtype).max))
        mask = mask & masks.chunks(chunk, offset=-left) if chunk else mask
    seqs = Sequences.from_offsets(
        q_offsets, kv_offsets, q_used=q_used, kv_used=ends.clamp(min=0), pages=pages, **bounds
    )
    return dict(options, seqs=seqs, mask=mask)


def page_table(pages: Tensor | None, rows: Tensor | None) -> Tensor | None:
    """For sequences that lie in these `rows` of the table, or without one, of the cache."""
    if rows is None:
        return pages
    rows = integer_tensor("cache_batch_idx", rows, 1)[:, None]
    if pages is None:
        return rows  # each row of the cache is one long page
    inside = rows.clamp(0, pages.shape[0] - 1)
    return torch.where(rows == inside, pages[inside[:, 0].long()], -1)


def check_qv(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> None:
    if qv is not None and (qv.shape != (*q.shape[:-1], v.shape[-1]) or k.shape[:-1] != v.shape[:-1]):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (q, k, v, qv))
        raise RuntimeError(
            f"q, k, v and qv have shapes {shapes}; qv needs q's with v's last dim, and k and v must pair"
        )


def _with_qv(q: Tensor, k: Tensor, v: Tensor, qv: Tensor) -> tuple[Tensor, Tensor]:
    """A score is `q.k + qv.v`, and the default scale counts both widths."""
    check_qv(q, k, v, qv)
    if not (is_compiling() or k.requires_grad or v.requires_grad) and k.stride() == v.stride() and k.stride(-1) == 1:
        # Latent attention keeps both in one cache, which must not be copied at each step.
        for queries, (first, second) in (((q, qv), (k, v)), ((qv, q), (v, k))):
            together = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
            if together and first.storage_offset() + first.shape[-1] == second.storage_offset():
                return torch.cat(queries, -1), first.as_strided((*k.shape[:-1], k.shape[-1] + v.shape[-1]), k.stride())
    return torch.cat((q, qv), -1), torch.cat((k, v), -1)


def _as_packed(layout: Layout, q: Tensor, k: Tensor, v: Tensor, scores: Scores, options: dict[str, Any]) -> Any:
    """Rows of queries over packed keys."""
    batch, length = rows = q.shape[:2]
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * length
    _, kv_offsets, _, *rest = layout
    found = attend_in(Layout(offsets, kv_offsets, length, *rest), q.flatten(0, 1), k, v, scores, **options)
    if isinstance(found, Tensor):
        return found.unflatten(0, rows)
    return found[0].unflatten(0, rows), found[1].unflatten(1, rows).transpose(0, 1).contiguous()
