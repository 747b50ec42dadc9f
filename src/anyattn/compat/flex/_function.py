"""torch's `flex_attention`: its checks, layouts and extra outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ... import attention, masks
from ..._features.arguments import FLOATS
from ..._features.autocast import autocast_for
from . import _block_mask
from ._mods import Mod, as_score


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """As torch's when it is compiled: `[batch, heads, len, dim]`, with indices counted from the first query and key.

    `kernel_options` only tunes torch's kernels, and has no effect. `AuxRequest(max_scores=True)` costs a second pass.
    """
    check(query, key, value, score_mod, block_mask, enable_gqa, return_lse, kernel_options, return_aux)
    return attend(query, key, value, score_mod, block_mask, scale, return_lse, return_aux)


def check(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None,
    block_mask: Any,
    enable_gqa: bool,
    return_lse: bool,
    kernel_options: Mapping[str, Any] | None,
    return_aux: Any,
) -> None:
    """`NotImplementedError` is for calls that torch may be able to run."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}; it must be a tensor")
        if x.is_nested or x.dim() != 4:
            raise NotImplementedError(f"{name} is nested or has another rank than [batch, heads, len, dim]")
        if x.dtype not in FLOATS:
            raise NotImplementedError(f"{name} has dtype {x.dtype}; it must be float16, bfloat16, float32 or float64")
        if x.dtype != query.dtype and autocast_for(query) is None:
            raise NotImplementedError(f"{name} has dtype {x.dtype} and query {query.dtype}; they must have the same")
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise ValueError(f"query has {query.shape[1]} heads and key {key.shape[1]}, which needs enable_gqa=True")
    if 1 != key.shape[0] != query.shape[0]:
        raise ValueError(f"query has a batch of {query.shape[0]} and key of {key.shape[0]}; key's must be equal or 1")
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"score_mod is a {type(score_mod).__name__}; it must be a function")
    if kernel_options is not None and not isinstance(kernel_options, Mapping):
        raise TypeError(f"kernel_options is a {type(kernel_options).__name__}; it must be a dict")
    if return_aux is not None and not hasattr(return_aux, "max_scores"):
        raise TypeError(f"return_aux is a {type(return_aux).__name__}; it must be an AuxRequest")
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux are both given; pass only return_aux=AuxRequest(lse=True)")
    if block_mask is not None:
        _block_mask.check(block_mask, query, key)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None,
    block_mask: Any,
    scale: float | None,
    return_lse: bool,
    return_aux: Any,
) -> Any:
    """For arguments that passed `check`."""
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if k.shape[0] != q.shape[0]:
        k, v = k.expand(q.shape[0], -1, -1, -1), v.expand(q.shape[0], -1, -1, -1)
    mask = None if block_mask is None else _block_mask.as_mask(block_mask, q.shape[1], k.shape[1])
    score = None if score_mod is None else as_score(score_mod)
    with_lse = bool(return_lse if return_aux is None else return_aux.lse)
    result = attention(q, k, v, mask=mask, score=score, scale=scale, return_lse=with_lse)
    out, lse = result if with_lse else (result, None)
    out = _laid_out_like(query, out.transpose(1, 2))
    if return_aux is None:
        return (out, lse) if with_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    return out, AuxOutput(lse, _max_scores(q, k, mask, score, scale) if return_aux.max_scores else None)


def _max_scores(q: Tensor, k: Tensor, mask: masks.Mask | None, score: Mod | None, scale: float | None) -> Tensor:
    """The LSE of `gain * scores` is `gain * maximum`, plus at most the log of the number of keys.

    Scaling by a power of two is exact, and this one leaves the second term below the rounding error of a score.
    """
    gain = 2.0**60 if q.dtype == torch.float64 else 2.0**30

    def sharpened(x: Any, batch: Any, head: Any, row: Any, column: Any) -> Any:
        return (x if score is None else score(x, batch, head, row, column)) * gain

    with torch.no_grad():
        return attention(q, k, k, mask=mask, score=sharpened, scale=scale, return_lse=True)[1].detach() / gain


def _laid_out_like(query: Tensor, out: Tensor) -> Tensor:
    """Like torch's, the result has its dims in memory in the query's order, and programs rely on that to `view` it."""
    order: list[int] = []
    for dim in range(3):
        order.insert(sum([1 if query.stride(other) >= query.stride(dim) else 0 for other in order]), dim)
    return out.permute(*order, 3).contiguous().permute(*[order.index(dim) for dim in range(3)], 3)
