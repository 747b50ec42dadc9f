"""Attention on `sbhd`, `bshd` and `thd`, with the heads of the result merged."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import attention
from ._context import Context

_RANKS = {"sbhd": 4, "bshd": 4, "thd": 3}
_SHARPNESS = 2.0**14


def attend(q: Tensor, k: Tensor, v: Tensor, layout: str, options: dict[str, Any], context: Context | None) -> Tensor:
    """The result is `[s, b, h * d]`, `[b, s, h * d]` or `[t, h * d]`, contiguous."""
    if not q.dim() == k.dim() == v.dim() == _RANKS.get(layout):
        raise ValueError(
            f"qkv_format is {layout!r}, and query, key and value have shapes {tuple(q.shape)}, {tuple(k.shape)} and"
            f" {tuple(v.shape)}; it must be 'sbhd', 'bshd' or 'thd', with a letter for each dim"
        )
    run = attention if context is None else context.attention
    if layout != "sbhd":
        return run(q, k, v, **options).flatten(-2)
    length, batch, heads, _ = q.shape
    if batch == k.shape[1] == v.shape[1] and heads % (k.shape[2] or 1) == 0 and _same_for_all_rows(options):
        # As more heads of one batch row, the batch comes back in place, and so do the gradients: nothing is transposed.
        return run(_folded(q), _folded(k), _folded(v), **options).view(length, batch, heads * v.shape[3])
    out = run(q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1), **options)
    return out.flatten(-2).transpose(0, 1).contiguous()


def _same_for_all_rows(options: dict[str, Any]) -> bool:
    mask = options.get("mask")
    dense = mask is not None and (isinstance(mask, Tensor) or bool(mask._keeps))
    return not dense and options.keys().isdisjoint(("seqs", "bias", "alibi", "sinks"))


def _folded(tensor: Tensor) -> Tensor:
    length, batch, heads, dim = tensor.shape
    return tensor.reshape(1, length, batch * heads, dim)


@torch.no_grad()
def max_logit(q: Tensor, k: Tensor, v: Tensor, layout: str, options: dict[str, Any], context: Context | None) -> Tensor:
    """Each head's largest visible score, from a second forward pass.

    The LSE of scores times T, over T, exceeds their maximum by at most `log(keys) / T`, and by far less without ties.
    """
    sharp = {name: value for name, value in options.items() if name not in ("sinks", "dropout")}
    sharp["scale"] = options["scale"] or q.shape[-1] ** -0.5
    for name in ("scale", "softcap", "bias", "alibi"):
        if (value := sharp.get(name)) is not None:
            sharp[name] = (value.float() if isinstance(value, Tensor) else value) * _SHARPNESS
    if layout == "sbhd":
        q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
    lse = (attention if context is None else context.attention)(q, k, v, return_lse=True, **sharp)[1]
    largest = lse.amax(-1 if layout == "thd" else (0, 2)) / _SHARPNESS
    return (largest if context is None else context.maximum(largest)).to(q.dtype)
