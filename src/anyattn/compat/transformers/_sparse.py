"""Layers that pass `indices`: the stored keys that an indexer chose for each query, as in DeepSeek V3.2."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ... import masks
from .._patching import Patcher
from ._choice import NAME, modules_with_indices
from ._documents import are_positions, restarts
from ._mask import PADDING, POSITIONS

_BUILDER = "build_attention_mask_from_topk"


def within_documents(indices: Tensor, options: dict[str, Any]) -> Tensor:
    """An indexer knows only the collator's offsets. So hide what it chose from documents that the positions part."""
    batch, q_len, positions, padding = indices.shape[0], indices.shape[-2], options.get(POSITIONS), options.get(PADDING)
    if q_len == 1 or positions is None or not are_positions(positions, batch, q_len):
        return indices
    if padding is not None and padding.shape != (batch, q_len):  # earlier tokens are in a cache
        return indices
    starts = restarts(positions, None if padding is None else padding.bool()).to(indices.device)
    first = (starts * torch.arange(q_len, device=indices.device)).cummax(1).values
    return indices.masked_fill(indices < first.view(len(first), *[1] * (indices.dim() - 3), q_len, 1), -1)


def selection(indices: Tensor, kv_len: int) -> masks.Mask:
    return masks.selected(_in_range(indices, kv_len))


def additive(indices: Tensor, mask: Tensor | None, kv_len: int, dtype: torch.dtype) -> Tensor:
    """The selection and the layer's own mask, as eager attention takes them."""
    indices = _in_range(indices, kv_len).long() + 1
    shown = indices.new_zeros((*indices.shape[:3], kv_len + 1), dtype=torch.bool).scatter_(3, indices, True)[..., 1:]
    lowest = torch.full((), torch.finfo(dtype).min, dtype=dtype, device=shown.device)
    if mask is not None and mask.is_floating_point():
        return torch.where(shown, mask[..., :kv_len], lowest)
    return lowest.where(~(shown if mask is None else shown & mask[..., :kv_len]), 0)


def spare_dense_masks(patcher: Patcher, cls: type) -> None:
    """transformers also spreads the indices into a flag for each score, for any attention but a flash kernel."""
    for module in modules_with_indices(cls):
        build = getattr(module, _BUILDER, None)
        if build is not None and not hasattr(build, "spares_anyattn"):
            patcher.set(module, _BUILDER, _sparing(build))


def _sparing(build: Any) -> Any:
    @functools.wraps(build)
    def sparing(config: Any, *args: Any, **kwargs: Any) -> Any:
        return None if config._attn_implementation == NAME else build(config, *args, **kwargs)

    vars(sparing)["spares_anyattn"] = True
    return sparing


def _in_range(indices: Tensor, kv_len: int) -> Tensor:
    """At rank 4. In transformers an index past the end hides, like a negative one."""
    indices = indices.masked_fill((indices < 0) | (indices >= kv_len), -1)
    return indices[:, None] if indices.dim() == 3 else indices
