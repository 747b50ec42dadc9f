"""Attention on `sbhd`, `bshd` and `thd`, with the heads of the result merged."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import attention
from ._context import Context
from ._visibility import is_dense

Options = dict[str, Any]

_RANKS = {"sbhd": 4, "bshd": 4, "thd": 3}
_SHARPNESS = 2.0**14


def attend(q: Tensor, k: Tensor, v: Tensor, layout: str, options: Options, context: Context | None) -> Tensor:
    """The result is `[s, b, h * d]`, `[b, s, h * d]` or `[t, h * d]`, contiguous."""
    check_ranks(q, k, v, layout)
    run: Any = attention if context is None else context.attention
    if layout != "sbhd":
        return run(q, k, v, **options).flatten(-2)
    length, batch, heads, _ = q.shape
    if batch == k.shape[1] == v.shape[1] > 1 and heads % (k.shape[2] or 1) == 0 and _same_for_all_rows(options):
        # Treat the batch as more heads of one row. The output and the gradients are then `sbhd` with no transpose.
        out = run(*[tensor.flatten(1, 2).unsqueeze(0) for tensor in (q, k, v)], **options)
        return out.view(length, batch, heads * v.shape[3])
    return run(*_batch_first(q, k, v), **options).flatten(-2).transpose(0, 1).contiguous()


def check_ranks(q: Tensor, k: Tensor, v: Tensor, layout: str) -> None:
    if not q.dim() == k.dim() == v.dim() == _RANKS.get(layout):
        raise ValueError(
            f"qkv_format is {layout!r}, and query, key and value have shapes {tuple(q.shape)}, {tuple(k.shape)} and"
            f" {tuple(v.shape)}; it must be 'sbhd', 'bshd' or 'thd', with a letter for each dim"
        )


def _same_for_all_rows(options: Options) -> bool:
    return not (is_dense(options) or "seqs" in options or "bias" in options or "alibi" in options or "sinks" in options)


def _batch_first(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)


@torch.no_grad()
def max_logit(q: Tensor, k: Tensor, v: Tensor, layout: str, options: Options, context: Context | None) -> Tensor:
    """Each head's largest visible score, from a second forward pass.

    With T = `_SHARPNESS`, `lse(T * scores) / T` exceeds the maximum by at most `log(keys) / T`, and by far less if
    there are no ties.
    """
    sharp = {name: value for name, value in options.items() if name not in ("sinks", "dropout")}
    sharp["scale"] = q.shape[-1] ** -0.5 if options["scale"] is None else options["scale"]
    for name in ("scale", "softcap", "bias", "alibi"):
        if (value := sharp.get(name)) is not None:
            sharp[name] = (value.float() if isinstance(value, Tensor) else value) * _SHARPNESS
    if layout == "sbhd":
        q, k, v = _batch_first(q, k, v)
    lse = (attention if context is None else context.attention)(q, k, v, return_lse=True, **sharp)[1]
    largest = lse.amax(-1 if layout == "thd" else (0, 2)) / _SHARPNESS
    return (largest if context is None else context.maximum(largest)).to(q.dtype)
