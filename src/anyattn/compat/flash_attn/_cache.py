"""`flash_attn_with_kvcache`: rotate, append, attend."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._api import explain
from ..._features.sequences import Sequences, is_compiling
from ._conventions import attend, cap, window


def attend_to_cache(
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    new: tuple[Tensor | None, Tensor | None],
    *,
    rotary: tuple[Tensor | None, Tensor | None, bool],
    lengths: int | Tensor | None,
    rows: Tensor | None,
    left_padding: Tensor | None,
    pages: Tensor | None,
    scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float,
    **options: Any,
) -> Any:
    (k, v), (cos, sin, interleaved) = new, rotary
    if q.dim() != 4 or caches[0].dim() != 4:
        raise RuntimeError(f"q has shape {tuple(q.shape)} and k_cache {tuple(caches[0].shape)}; both need rank 4")
    if rows is not None and pages is not None:
        raise RuntimeError("cache_batch_idx and a page table were both given; the table already says where rows lie")
    if (cos is None) != (sin is None) or (cos is not None and k is None):
        raise RuntimeError("rotary_cos and rotary_sin come together, and with the new k and v")
    added = 0 if k is None and v is None else _new_tokens(q, caches, new, lengths)
    batch, page_size = q.shape[0], caches[0].shape[1]
    if rows is not None:
        pages = rows[:, None]  # each row of the cache is one long page
    elif pages is None and caches[0].shape[0] > batch:
        caches = caches[0][:batch], caches[1][:batch]
    if lengths is not None and not isinstance(lengths, Tensor):
        room = page_size * (1 if pages is None else pages.shape[1])
        if not 0 <= lengths <= room - added:
            raise RuntimeError(f"cache_seqlens is {lengths}, with {added} new tokens; the cache has room for {room}")
        lengths = torch.full((batch,), lengths, dtype=torch.int32, device=q.device)
    used = lengths + added if added and lengths is not None else lengths
    if used is not None and left_padding is not None:
        used = used - left_padding
    with torch.no_grad():
        try:
            seqs = Sequences.from_padding(kv_starts=left_padding, kv_used=used, pages=pages)
            if added and not is_compiling() and not q.is_cuda:
                # Lengths on the host can be checked before anything is overwritten.
                explain(q, *caches, seqs=seqs, window=window(window_size), softcap=cap(softcap), **options)
        except (TypeError, ValueError) as error:
            raise RuntimeError(str(error)) from error
        if k is not None and v is not None and lengths is not None:
            first = lengths.to(q.device)[:, None]
            positions = first + torch.arange(added, device=q.device)
            if cos is not None and sin is not None:
                ordered = causal or window(window_size) is not None or options.get("mask") is not None
                steps = torch.arange(q.shape[1] if ordered else 1, device=q.device)
                q, k = _rotate(q, first + steps, cos, sin, interleaved), _rotate(k, positions, cos, sin, interleaved)
            if pages is None:
                slots = torch.arange(batch, device=q.device)[:, None], positions
            else:
                slots = pages.to(q.device).gather(1, positions // page_size).long(), positions % page_size
            caches[0][slots], caches[1][slots] = k, v
        return attend(q, *caches, scale, causal, window_size, softcap, seqs=seqs, **options)


def _new_tokens(q: Tensor, caches: tuple[Tensor, Tensor], new: tuple[Any, Any], lengths: object) -> int:
    if new[0] is None or new[1] is None or lengths is None:
        raise RuntimeError("k, v and cache_seqlens must all be given to append to the cache")
    for name, tensor, cache in zip("kv", new, caches):
        fitting = (q.shape[0], new[0].shape[1], *cache.shape[2:])
        if tensor.shape != fitting or tensor.dtype != cache.dtype:
            raise RuntimeError(
                f"{name} is {tensor.dtype} {tuple(tensor.shape)}; to fit the cache it must be {cache.dtype} {fitting}"
            )
    return new[0].shape[1]


def _rotate(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    width = 2 * cos.shape[-1]
    if cos.dim() != 2 or cos.shape != sin.shape or width > x.shape[-1]:
        raise RuntimeError(
            f"rotary_cos has shape {tuple(cos.shape)} and rotary_sin {tuple(sin.shape)}; "
            f"both must be [positions, at most {x.shape[-1] // 2}]"
        )
    exact = torch.promote_types(x.dtype, torch.float32)
    cos, sin, turning = cos[positions].unsqueeze(2), sin[positions].unsqueeze(2), x[..., :width].to(exact)
    real, imaginary = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.chunk(2, -1)
    pair = (real * cos - imaginary * sin, real * sin + imaginary * cos)
    turned = torch.stack(pair, -1 if interleaved else -2).flatten(-2).to(x.dtype)
    return turned if width == x.shape[-1] else torch.cat((turned, x[..., width:]), -1)
