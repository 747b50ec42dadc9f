"""Attention on `sbhd`, `bshd` and `thd`, with the heads of the result merged."""

from __future__ import annotations

import torch
from torch import Tensor

from ... import attention
from .. import _translation
from .._offsets import in_row
from .._translation import Operands, Options, Translation, as_given
from ._context import Context
from ._visibility import is_dense

_RANKS = {"sbhd": 4, "bshd": 4, "thd": 3}
_SHARPNESS = 2.0**14


def attend(q: Tensor, k: Tensor, v: Tensor, layout: str, options: Options, context: Context | None) -> Tensor:
    """The result is `[s, b, h * d]`, `[b, s, h * d]` or `[t, h * d]`, contiguous."""
    if context is None:
        return _translation.attend(_translate, q, k, v, options, layout)
    translation = _translate(q, k, v, options, layout)
    if layout == "thd":  # ranks split packed operands of rank 3
        translation = Translation(as_given, options, translation.leave)
    return _translation.run(translation, q, k, v, context.attention)


def check_ranks(q: Tensor, k: Tensor, v: Tensor, layout: str) -> None:
    if not q.dim() == k.dim() == v.dim() == _RANKS.get(layout):
        raise ValueError(
            f"qkv_format is {layout!r}, and query, key and value have shapes {tuple(q.shape)}, {tuple(k.shape)} and"
            f" {tuple(v.shape)}; it must be 'sbhd', 'bshd' or 'thd', with a letter for each dim"
        )


def _translate(q: Tensor, k: Tensor, v: Tensor, options: Options, layout: str) -> Translation:
    check_ranks(q, k, v, layout)
    shape = q.shape
    first, second, width = shape[0], shape[1], shape[-2] * v.shape[-1]
    if layout == "thd":
        return Translation(_as_row, {**options, "seqs": in_row(options["seqs"])}, lambda out: out.view(first, width))
    if layout == "bshd":
        enter = as_given
    elif second == 1:
        enter = _batch_first
    elif second == k.shape[1] == v.shape[1] and shape[2] % (k.shape[2] or 1) == 0 and _same_for_all_rows(options):
        enter = _batch_as_heads
    else:
        return Translation(_batch_first, options, lambda out: out.flatten(-2).transpose(0, 1).contiguous())
    return Translation(enter, options, lambda out: out.view(first, second, width))


def _same_for_all_rows(options: Options) -> bool:
    return not (is_dense(options) or "seqs" in options or "bias" in options or "alibi" in options or "sinks" in options)


def _as_row(q: Tensor, k: Tensor, v: Tensor) -> Operands:
    return q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0)


def _batch_first(q: Tensor, k: Tensor, v: Tensor) -> Operands:
    return q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)


def _batch_as_heads(q: Tensor, k: Tensor, v: Tensor) -> Operands:
    """As more heads of one batch row, the batch comes back in place, and so do the gradients: nothing is transposed."""
    return _folded(q), _folded(k), _folded(v)


def _folded(tensor: Tensor) -> Tensor:
    length, batch, heads, dim = tensor.shape
    return tensor.reshape(1, length, batch * heads, dim)


@torch.no_grad()
def max_logit(q: Tensor, k: Tensor, v: Tensor, layout: str, options: Options, context: Context | None) -> Tensor:
    """Each head's largest visible score, from a second forward pass.

    The LSE of scores times T, over T, exceeds their maximum by at most `log(keys) / T`, and by far less without ties.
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
