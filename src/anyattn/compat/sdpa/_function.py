"""torch's `scaled_dot_product_attention`: its ranks, broadcasting and masks."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ... import masks
from .._translation import Operands, Options, Translation, attend, from_heads_first, from_one_head

_TOP_LEFT = masks.band(None, 0, align="top_left")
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
    """
    band = _TOP_LEFT if is_causal else None
    if attn_mask is not None and type(attn_mask) is not Tensor and hasattr(attn_mask, "seq_len_kv"):
        band, attn_mask = _causal_bias(attn_mask, is_causal, query, key), None
    options: Options = {"scale": scale, "dropout": dropout_p}
    if attn_mask is not None:
        options["mask" if attn_mask.dtype is torch.bool else "bias"] = attn_mask
    heads_first = query.is_contiguous()
    form = band, enable_gqa, heads_first, heads_first and key.is_contiguous() and value.is_contiguous()
    try:
        return attend(_translate, query, key, value, options, form)
    except (TypeError, ValueError) as error:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
        raise RuntimeError(f"scaled_dot_product_attention on {shapes}: {error}") from error


def _translate(query: Tensor, key: Tensor, value: Tensor, options: Options, form: tuple[Any, ...]) -> Translation:
    band, grouped, heads_first, contiguous = form
    q, k, v = query.shape, key.shape, value.shape
    rank = len(q)
    if 2 < rank == len(k) == len(v) and q[0] == k[0] == v[0] and q[-1] and v[-1]:
        if rank == 4 and k[1] == v[1] and (grouped or q[1] == k[1]):
            return _rank_4(q, k, v, options, band, heads_first, contiguous)
        if rank == 3 and _dense(options) is None:
            return Translation(from_one_head, _banded(options, band, q[1], k[1]), lambda out: out.squeeze(2))
    return _any_rank(tuple(q), tuple(k), tuple(v), options, band, grouped, contiguous)


def _banded(options: Options, band: masks.Mask | None, q_len: int, kv_len: int) -> Options:
    if band is None:
        return options
    if band is _BOTTOM_RIGHT or q_len == kv_len:
        return {**options, "causal": True}
    return {**options, "mask": band & options["mask"] if "mask" in options else band}


def _dense(options: Options) -> Tensor | None:
    """`attn_mask`."""
    return options.get("mask", options.get("bias"))


def _rank_4(
    q: Shape, k: Shape, v: Shape, options: Options, band: masks.Mask | None, heads_first: bool, contiguous: bool
) -> Translation:
    """Like torch's, the result is laid out as the query is, and programs rely on that to `view` it."""
    (batch, heads, q_len, dim), (_, kv_heads, kv_len, key_dim), (_, _, v_len, v_dim) = q, k, v
    mask, options = _dense(options), _banded(options, band, q_len, kv_len)
    if not heads_first:
        return Translation(from_heads_first, options, lambda out: out.transpose(1, 2))
    if not contiguous or heads != kv_heads or (mask is not None and mask.dim() > 2):
        return Translation(from_heads_first, options, lambda out: out.transpose(1, 2).contiguous())
    items = batch * heads

    def as_items(q: Tensor, k: Tensor, v: Tensor) -> Operands:
        """With each head as an item of the batch, neither the result nor the gradients need a copy."""
        return q.view(items, q_len, 1, dim), k.view(items, kv_len, 1, key_dim), v.view(items, v_len, 1, v_dim)

    return Translation(as_items, options, lambda out: out.view(batch, heads, q_len, v_dim))


def _any_rank(
    q: Shape, k: Shape, v: Shape, options: Options, band: masks.Mask | None, grouped: bool, contiguous: bool
) -> Translation:
    if min(len(q), len(k), len(v)) < (3 if grouped else 2):
        raise ValueError("query, key and value need a rank of 2 or more, and with enable_gqa 3 or more")
    rank, mask, value_dim = max(len(q), len(k), len(v)), _dense(options), v[-1]
    if mask is not None and mask.dim() > rank:
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}; it must broadcast to the scores, of rank {rank}")
    options, contiguous = dict(options), contiguous and q[:-2] == k[:-2] == v[:-2]
    padding = 1 if q[-1] == k[-1] == 0 or value_dim == 0 else 0
    if padding and options["scale"] is None:
        options["scale"] = max(q[-1], 1) ** -0.5
    as_batch = rank == 3 and not grouped  # rather than as heads: then the result needs no copy
    q, k, v = (_raised(shape, rank, as_batch) for shape in (q, k, v))
    batch = tuple(torch.broadcast_shapes(q[:-3], k[:-3], v[:-3]))
    heads = q[-3] if grouped else torch.broadcast_shapes(q[-3:-2], k[-3:-2], v[-3:-2])[0]
    kv_heads = math.lcm(k[-3], v[-3])
    if mask is not None:
        mask = mask.view(_raised(tuple(mask.shape), rank, True)) if as_batch else mask
        options["mask" if "mask" in options else "bias"] = _merged_mask(mask, batch)
    sides = (q, heads), (k, kv_heads), (v, kv_heads)
    q_4, k_4, v_4 = ((math.prod(batch), count, shape[-2], shape[-1] + padding) for shape, count in sides)
    split, options, join = _rank_4(q_4, k_4, v_4, options, band, True, contiguous and not padding)
    lead = (*batch, heads) if rank > 3 else (batch[0] * heads,)[: rank - 2]

    def enter(*operands: Tensor) -> Operands:
        merged = [_merged(x.view(shape), batch, count) for x, (shape, count) in zip(operands, sides)]
        return split(*[torch.nn.functional.pad(x, (0, 1)) if padding else x for x in merged])

    def leave(out: Tensor) -> Tensor:
        return join(out)[..., :value_dim].reshape(*lead, q[-2], value_dim).contiguous()

    return Translation(enter, options, leave)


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
        return _TOP_LEFT
    if (bias.seq_len_q, bias.seq_len_kv) != (query.shape[-2], key.shape[-2]):
        raise RuntimeError(
            f"attn_mask is a CausalBias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {query.shape[-2]} and {key.shape[-2]}"
        )
    return _BOTTOM_RIGHT
