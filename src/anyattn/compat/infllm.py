"""InfLLM's and EM-LLM's multi-stage attention: one softmax over keys that arrive in stages."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import attention, masks, merge
from ._patching import Patcher

__all__ = ["MultiStageDotProductionAttention", "get_multi_stage_dot_production_attention"]

_UNUSED_VALUE_DIM = 16  # the narrowest product that tensor cores take


class _Scored(NamedTuple):
    """What is kept of a stage, to compute its key scores once the final LSE is known."""

    q: Tensor
    k: Tensor
    left: int | None
    right: int | None


class MultiStageDotProductionAttention:
    """Attention for one chunk of queries `[batch, heads, q_len, dim]`: `append` each stage, then `get_result`."""

    def __init__(
        self, q_shape: Sequence[int], dtype: torch.dtype, device: torch.device, output_softmax_denom: bool = False
    ) -> None:
        if output_softmax_denom:
            raise NotImplementedError("output_softmax_denom is not supported; anyattn.attention returns the LSE")
        self.q_shape, self.dtype, self.device = tuple(q_shape), dtype, device
        self.end = False
        self._outs: list[Tensor] = []
        self._lses: list[Tensor] = []
        self._scored: list[_Scored | None] = []
        self._result: tuple[Tensor, list[Tensor | None]] | None = None

    def append(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sliding_window: int | tuple[int, int] | None = None,
        complement_sliding_window: bool = False,
        end: bool = False,
        get_score: bool = False,
    ) -> None:
        """Add the keys and values `[batch, kv_heads, kv_len, dim]`. q's values may differ between stages.

        Args:
            sliding_window: `(offset, size)` keeps `0 <= i - j + offset < size`. A size alone has the offset
                `kv_len - q_len`. `None` keeps every key.
            complement_sliding_window: keep the keys older than that window instead.
            end: this is the last stage.
            get_score: also sum each of these keys' probabilities over the queries. q and k are read again for
                that when the last stage arrives, so they must not change before.
        """
        if self.end:
            raise RuntimeError("append came after the stage with end=True; use a new object for each chunk of queries")
        if q.shape != self.q_shape or not q.dim() == k.dim() == v.dim() == 4:
            raise ValueError(
                f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}; they must be"
                f" [batch, heads, len, dim], and q must have q_shape, {self.q_shape}"
            )
        left, right = _edges(q, k, sliding_window, complement_sliding_window)
        mask = masks.band(left, right, align="top_left")
        out, lse = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask=mask, return_lse=True)
        self._outs.append(out)
        self._lses.append(lse)
        self._scored.append(_Scored(q, k, left, right) if get_score else None)
        if end:
            self.finalize()

    def finalize(self) -> None:
        """Merge the stages and compute the key scores, as `end=True` does."""
        if self.end:
            return
        if not self._outs:
            raise RuntimeError("there is no stage to finish: call append first")
        out, lse = merge(self._outs, self._lses) if len(self._outs) > 1 else (self._outs[0], self._lses[0])
        scores = [None if stage is None else _key_scores(stage, lse) for stage in self._scored]
        self._result = out.transpose(1, 2).to(self.dtype).contiguous(), scores
        self.end, self._outs, self._lses, self._scored = True, [], [], []

    def get_result(self) -> tuple[Tensor, list[Tensor | None]]:
        """The output `[batch, heads, q_len, dim]` and, for each stage, `None` or scores `[batch, heads, kv_len]`."""
        if self._result is None:
            raise RuntimeError("get_result came before the last stage: pass end=True to that append")
        return self._result


def _edges(q: Tensor, k: Tensor, window: Any, complement: bool) -> tuple[int | None, int | None]:
    """Query i sees the keys `i - left` to `i + right`."""
    if window is None:
        return None, None
    offset, size = window if isinstance(window, (tuple, list)) else (k.shape[2] - q.shape[2], window)
    return (None, offset - size) if complement else (size - 1 - offset, offset)


def _key_scores(stage: _Scored, lse: Tensor) -> Tensor:
    """Each key's probability, summed over the queries.

    That is the sum of `exp(score - lse)`. Its log is the LSE of attention with queries and keys swapped and `-lse` as
    the bias, so one more call computes it in linear memory.
    """
    batch, heads, q_len, dim = stage.q.shape
    _, kv_heads, kv_len, _ = stage.k.shape
    groups, size = batch * kv_heads, heads // (kv_heads or 1)
    # Each group is a batch row, so that its key head can be expanded instead of repeated.
    keys = stage.k.reshape(groups, kv_len, 1, dim).expand(-1, -1, size, -1)
    queries = stage.q.reshape(groups, size, q_len, dim).transpose(1, 2)
    bias = lse.neg().nan_to_num(nan=torch.nan, posinf=0.0).reshape(groups, size, 1, q_len)
    mask = masks.band(stage.right, stage.left, align="top_left")
    log_sums = attention(keys, queries, queries[..., :_UNUSED_VALUE_DIM], bias=bias, mask=mask, return_lse=True)[1]
    return log_sums.exp().reshape(batch, heads, kv_len).to(stage.q.dtype)


def get_multi_stage_dot_production_attention(
    flash_attn: bool = False,
) -> tuple[type[MultiStageDotProductionAttention], bool]:
    """The class, and True: it is fused whichever implementation `flash_attn` asks for."""
    return MultiStageDotProductionAttention, True


def _patch(patcher: Patcher) -> None:
    def replace_factory(module: ModuleType) -> None:
        patcher.replace(module, {"get_multi_stage_dot_production_attention": get_multi_stage_dot_production_attention})

    def replace_class(module: ModuleType) -> None:
        patcher.replace(module, {"TorchMultiStageDotProductAttention": MultiStageDotProductionAttention})

    patcher.when_imported("inf_llm.attention.dot_production_attention", replace_factory)
    patcher.when_imported("em_llm.attention.dot_production_attention", replace_factory)  # forks that keep the name
    patcher.when_imported("em_llm.attention.dot_product_attention", replace_class)
