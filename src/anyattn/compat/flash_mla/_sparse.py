"""`flash_mla_sparse_fwd`, and the steps that sparse decoding shares with it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ... import Sequences, attention, masks
from ..._features.arguments import float_tensor, integer_tensor, on_device
from .._numbers import real, truth
from ._conventions import laid_out, operand, their_lse, value_dim


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output `[tokens, heads, d_v]`, and each row's largest score and LSE, `[tokens, heads]`, without the sink.

    `indices` is `[tokens, kv_heads, k]`; one that is negative or past the end hides, and a repeat counts once.
    The largest score costs a second pass. `return_log2_lse=False` gives None for both statistics and spares that
    pass, and True gives both in base 2. `use_legacy` only chooses among FlashMLA's kernels, and has no effect.
    """
    tokens, _, dim = operand("q", q, "tokens", "heads", "dim").shape
    keys, kv_heads, _ = operand("kv", kv, "keys", "kv_heads", dim).shape
    indices = visible("indices", laid_out("indices", indices, tokens, kv_heads, "k"), keys, "topk_length", topk_length)
    mask = masks.selected(indices.transpose(0, 1)[None])
    cache = kv[None]
    operands = q[None], cache, cache[..., : value_dim("d_v", d_v, dim)]
    scale = dim**-0.5 if sm_scale is None else real("sm_scale", sm_scale)
    out, lse = attention(*operands, mask=mask, scale=scale, return_lse=True)
    out = with_sink(out, lse, attn_sink)[0]
    if return_log2_lse is not None and not truth("return_log2_lse", return_log2_lse):
        return out, None, None
    # The LSE of `gain * scores` is `gain * maximum`, plus at most log(k). This gain makes that less than a rounding.
    gain = 2.0**60 if q.dtype == torch.float64 else 2.0**30
    with torch.no_grad():
        largest = attention(*operands, mask=mask, scale=scale * gain, return_lse=True)[1] / gain
    largest, lse = largest[0].T.contiguous(), their_lse(lse)[0].T.contiguous()
    return (out, largest / math.log(2), lse / math.log(2)) if return_log2_lse else (out, largest, lse)


def visible(name: str, indices: Tensor, keys: int, length_name: str, length: Tensor | None) -> Tensor:
    """-1 in place of an index past the end, and of all but the first `length[n]` in each row of `indices[n]`."""
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {indices.dtype}; it must be int32 or int64")
    hidden = indices >= keys
    if length is not None:
        length = integer_tensor(length_name, laid_out(length_name, length, indices.shape[0]), 1)
        places = torch.arange(indices.shape[2], device=indices.device)
        hidden = hidden | (places >= on_device(length_name, length, indices.device)[:, None, None])
    return indices.masked_fill(hidden, -1)


def over_slots(q: Tensor, cache: Tensor, width: int, slots: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """Attention over a whole paged cache, in which a key's number is its slot. `slots` is `[batch, q_len, k]`."""
    (pages, page_size), seqs = cache.shape[:2], None
    if cache.stride(0) == page_size * cache.stride(1):
        cache, pages = cache.flatten(0, 1)[None], 1
    if pages != 1 or q.shape[0] != 1:
        table = torch.arange(pages, dtype=torch.int32, device=cache.device)
        seqs = Sequences.from_padding(pages=table.expand(q.shape[0], pages))
    mask = masks.selected(slots[:, None])
    return attention(q, cache, cache[..., :width], seqs=seqs, mask=mask, return_lse=True, **options)


def with_sink(out: Tensor, lse: Tensor, sink: Tensor | None) -> Tensor:
    """Apply the sink to a new output `[batch, q_len, heads, dim]`.

    `attention` would put the sink into the LSE too, and one that outweighs the keys cannot be taken out again.
    """
    if sink is None:
        return out
    sink = float_tensor("attn_sink", laid_out("attn_sink", sink, out.shape[2]), out.device)
    kept = (lse.nan_to_num(torch.nan, torch.inf, 0.0).mT - sink).sigmoid()[..., None]  # an empty row's output is zero
    return (out * kept).to(out.dtype) if kept.requires_grad else out.mul_(kept)
