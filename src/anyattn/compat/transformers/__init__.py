"""transformers' `attn_implementation="anyattn"`, which `anyattn.patch("transformers")` registers as the default."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor

from ... import attention
from .. import _tally
from .._patching import Patcher
from . import _cpu_step, _sparse
from ._choice import FLASH_NAME, NAME, replaced_attention
from ._documents import stated_offsets
from ._layout import Layout, lay_out
from ._mask import PADDING, POSITIONS, ModelMask, attention_mask, is_context_parallel
from ._pattern import Frame, Pattern
from ._supply import supply

__all__ = ["attention_forward", "attention_mask"]

# A flash kernel's own paged cache, and selections of whole blocks.
_REFUSED = frozenset(("block_table", "k_cache", "block_indices"))
_NO_LIMIT = Layout()


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """transformers' `AttentionInterface` function: `[batch, heads, len, dim]` in, `[batch, len, heads, dim]` out."""
    for name in _REFUSED:
        if options.get(name) is not None:
            raise NotImplementedError(f'attn_implementation="{NAME}" does not take {name}, which this model passes')
    if (indices := options.get("indices")) is not None:
        attention_mask = _beside_indices(module, attention_mask, options)
        indices = _sparse.within_documents(indices, options)
    needs_more = options.get("output_attentions") or options.get("head_mask") is not None or is_context_parallel()
    if needs_more and (other := _other_attention(module, attention_mask, options)) is not None:
        mask = attention_mask.dense_for(options) if isinstance(attention_mask, ModelMask) else attention_mask
        mask = mask if indices is None else _sparse.additive(indices, mask, key.shape[2], query.dtype)
        return other(module, query, key, value, mask, dropout=dropout, scaling=scaling, **options)
    (batch, _, q_len, _), kv_len = query.shape, key.shape[2]
    is_cpu_step = q_len == 1 and query.is_cpu and not dropout and indices is None
    if is_cpu_step and (step := _cpu_step.attend(query, key, value, attention_mask, scaling, options)) is not None:
        return step, None
    bias, sinks = options.get("position_bias"), options.get("sinks")
    if type(attention_mask) is ModelMask and attention_mask.fits(batch, q_len):
        seqs, window, mask, columns, joined = attention_mask.layout(module, kv_len, options, bias is None, query.device)
    else:
        seqs, window, mask, columns, joined = (
            _from_arguments(module, query, kv_len, attention_mask, options)
            if indices is None
            else Layout(mask=_sparse.selection(indices, kv_len))
        )
        if attention_mask is not None and not _is_flash_padding(module, attention_mask):
            given = attention_mask[..., :kv_len].to(query.device)
            if given.is_floating_point():
                bias = given if bias is None else bias + given
            else:
                mask = given if mask is None else mask & given
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if columns is not None and columns != kv_len:
        k, v, bias = k[:, :columns], v[:, :columns], None if bias is None else bias[..., :columns]
    if joined and batch != 1:
        q, k, v = [tensor.flatten(0, 1)[None] for tensor in (q, k, v)]
    out = attention(
        q,
        k,
        v,
        seqs=seqs,
        window=window,
        mask=mask,
        bias=bias,
        sinks=options.get("s_aux"),
        scale=scaling,
        softcap=options.get("softcap"),
        dropout=dropout,
        deterministic=options.get("deterministic") or None,
        return_lse=sinks is not None,
    )
    if sinks is not None:  # one for each query, [batch, heads, q_len, 1], which takes its share of the row
        out, lse = out
        lse = lse.transpose(1, 2).reshape(batch, q_len, -1, 1)
        out = out * torch.sigmoid(lse - sinks.transpose(1, 2)).to(out.dtype).reshape(*out.shape[:3], 1)
    return out.view(batch, q_len, *out.shape[2:]) if joined and batch != 1 else out, None


def _beside_indices(module: Any, mask: Any, options: dict[str, Any]) -> Tensor | None:
    """As for eager attention, the indices and this tensor say all that is visible."""
    if _is_flash(module) and getattr(mask, "ndim", None) != 4:
        raise NotImplementedError(f'"{FLASH_NAME}" does not take indices here; use attn_implementation="{NAME}"')
    return mask.dense_for(options) if isinstance(mask, ModelMask) else mask


def _from_arguments(module: Any, query: Tensor, kv_len: int, mask: Any, options: dict[str, Any]) -> Layout:
    """For a layer that got no mask of ours. A tensor says all that is visible, but for documents.

    With no mask, eager attention hides nothing, whatever the layer's attributes say. They count only where the model
    was promised otherwise: under the name with "flash" in it, and where anyattn stands in for "sdpa" unasked.
    """
    batch, _, q_len, _ = query.shape
    keep = mask.bool() if mask is not None and _is_flash_padding(module, mask) else None
    flash, causal, left, right = _is_flash(module), options.get("is_causal"), None, None
    # This may be cross attention, which gets the arguments that describe its queries' documents all the same.
    packing = options if q_len == kv_len or (mask is None and (flash or causal is not None)) else {}
    if mask is None or keep is not None:
        if causal is None and (flash or replaced_attention(getattr(module, "config", None)) == "sdpa"):
            causal = getattr(module, "is_causal", False)
        if (window := options.get("sliding_window")) is not None and (causal or flash):
            edges = window if isinstance(window, (tuple, list)) else (window - 1, window - 1)
            left, right = [None if edge < 0 else edge for edge in edges]
        right = 0 if causal else right
    bare = (mask is None or keep is not None) and options.get("position_bias") is None
    if right != 0 and keep is None:  # positions count only if the model made its mask without them
        packing = {**packing, "position_ids": None if mask is None else packing.get(POSITIONS)}
        if packing["position_ids"] is not None and (padding := packing[PADDING]) is not None:
            keep = padding.bool() if padding.shape == (batch, kv_len) else None
    if keep is None and packing.get("position_ids") is None and stated_offsets(packing) is None:
        return _NO_LIMIT if left is None and right is None else Layout(None, (left, right))
    frame = Frame(batch, q_len, kv_len, kv_len - q_len, 0, query.device)
    return lay_out(
        Pattern(left, right), frame, None if keep is None else keep[:, -kv_len:], packing, bare, query.device
    )


def _is_flash(module: Any) -> bool:
    return FLASH_NAME in (getattr(getattr(module, "config", None), "_attn_implementation", None) or "")


def _is_flash_padding(module: Any, mask: Any) -> bool:
    return mask.ndim == 2 and _is_flash(module)


def _other_attention(module: Any, mask: Any, options: dict[str, Any]) -> Any:
    """The function for a call that needs what no fused kernel gives."""
    if is_context_parallel():
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        _tally.left["transformers calls left to torch's context parallelism"] += 1
        return sdpa_attention_forward
    forward = inspect.unwrap(type(module).forward)
    names = [name for name in forward.__code__.co_names if name.endswith("eager_attention_forward")]
    eager = forward.__globals__.get(names[0] if names else "eager_attention_forward")
    if eager is not None and not _is_flash(module) and stated_offsets(options) is None:
        _tally.left["transformers calls that need the weights, left to eager"] += 1
        return eager
    if options.get("head_mask") is not None:
        raise NotImplementedError(f'attn_implementation="{NAME}" does not take head_mask here; use "eager"')
    warnings.warn(f'"{NAME}" stores no weights here, so output_attentions gives None; use "eager"', stacklevel=3)
    return None


def _patch(patcher: Patcher) -> None:
    supply(patcher, attention_forward)
