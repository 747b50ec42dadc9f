"""torch's `scaled_dot_product_attention`: its ranks, broadcasting and masks."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ... import masks
from .._heads_first import TOP_LEFT, attend
from . import _jagged

_BOTTOM_RIGHT = masks.band(None, 0)

Shape = tuple[int, ...]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As torch's: `[..., heads, len, dim]` of any rank from 2, with `is_causal` aligned top-left.

    `attn_mask` is bool (True keeps), additive, or a `CausalBias`. A mask and `is_causal` are intersected.
    Jagged tensors take `is_causal` and no mask.
    """
    band = TOP_LEFT if is_causal else None
    if attn_mask is not None and type(attn_mask) is not Tensor and hasattr(attn_mask, "seq_len_kv"):
        band, attn_mask = _causal_bias(attn_mask, is_causal, query, key), None
    try:
        if query.is_nested:
            return _jagged.attend(query, key, value, attn_mask, band, enable_gqa, scale, dropout_p)
        q, k, v = query.shape, key.shape, value.shape
        usual = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and q[3] > 0 and v[3] > 0
        if usual and k[1] == v[1] and (enable_gqa or q[1] == k[1]):
            return attend(query, key, value, attn_mask, band, scale=scale, dropout=dropout_p)[0]
        return _any_rank(query, key, value, attn_mask, band, enable_gqa, scale, dropout_p)
    except (TypeError, ValueError) as error:
        shapes = ", ".join("nested" if tensor.is_nested else str(tuple(tensor.shape)) for tensor in (query, key, value))
        raise RuntimeError(f"scaled_dot_product_attention on {shapes}: {error}") from error


def _any_rank(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, band: Any, grouped: bool, scale: Any, dropout: float
) -> Tensor:
    ranks, value_dim = (query.dim(), key.dim(), value.dim()), value.shape[-1] if value.dim() else 0
    if min(ranks) < (3 if grouped else 2):
        raise ValueError("query, key and value need a rank of 2 or more, and with enable_gqa 3 or more")
    rank = max(ranks)
    if mask is not None and mask.dim() > rank:
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}; it must broadcast to the scores, of rank {rank}")
    as_batch = rank == 3 and not grouped  # rather than as heads: then the result needs no copy
    q, k, v = (x.view(_raised(tuple(x.shape), rank, as_batch)) for x in (query, key, value))
    batch = tuple(map(_broadcast, q.shape[:-3], k.shape[:-3], v.shape[:-3]))
    heads = q.shape[-3] if grouped else _broadcast(q.shape[-3], k.shape[-3], v.shape[-3])
    kv_heads = math.lcm(k.shape[-3], v.shape[-3])
    if mask is not None:
        mask = _merged_mask(mask.view(_raised(tuple(mask.shape), rank, True)) if as_batch else mask, batch)
    q, k, v = _merged(q, batch, heads), _merged(k, batch, kv_heads), _merged(v, batch, kv_heads)
    if q.shape[3] == k.shape[3] == 0 or value_dim == 0:
        scale = max(q.shape[3], 1) ** -0.5 if scale is None else scale
        q, k, v = (torch.nn.functional.pad(x, (0, 1)) for x in (q, k, v))
    lead = (*batch, heads) if rank > 3 else (batch[0] * heads,)[: rank - 2]
    out, _ = attend(q, k, v, mask, band, scale=scale, dropout=dropout)
    return out[..., :value_dim].reshape(*lead, q.shape[2], value_dim).contiguous()


def _broadcast(*sizes: int) -> int:
    found = [*[size for size in sizes if size != 1], sizes[0]][0]
    if any(1 != size != found for size in sizes):
        raise ValueError(f"the sizes {sizes} do not broadcast")
    return found


def _raised(shape: Shape, rank: int, as_batch: bool) -> Shape:
    """With dims of size 1 put in, up to `[*batch, heads, rows, columns]`."""
    shape = (1,) * ((rank if as_batch else max(rank, 4)) - len(shape)) + shape
    return (shape[0], 1, *shape[1:]) if as_batch else shape


def _merged(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """`[..., some heads, rows, columns]` -> `[product of batch, heads, rows, columns]`, as a view where one exists."""
    if tensor.shape[-3] not in (1, heads):
        tensor = tensor.repeat_interleave(heads // max(tensor.shape[-3], 1), -3)
    shape = (heads, *tensor.shape[-2:])
    return tensor.expand(*batch, *shape).reshape(math.prod(batch), *shape)


def _merged_mask(mask: Tensor, batch: Shape) -> Tensor:
    if mask.dim() > 4:
        alike = all(size == 1 for size in mask.shape[:-3])
        return _merged(mask, mask.shape[:-3] if alike else batch, mask.shape[-3])
    return _merged(mask, batch, mask.shape[-3]) if mask.dim() == 4 and len(batch) > 1 and mask.shape[0] != 1 else mask


def _causal_bias(bias: Any, is_causal: bool, query: Tensor, key: Tensor) -> masks.Mask:
    if is_causal:
        raise ValueError("a CausalBias cannot be combined with is_causal=True")
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return TOP_LEFT
    if (bias.seq_len_q, bias.seq_len_kv) != (query.shape[-2], key.shape[-2]):
        raise RuntimeError(
            f"attn_mask is a CausalBias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {query.shape[-2]} and {key.shape[-2]}"
        )
    return _BOTTOM_RIGHT
