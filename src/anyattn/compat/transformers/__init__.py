"""transformers' `attn_implementation="anyattn"`, which `anyattn.patch("transformers")` registers."""

from __future__ import annotations

import importlib.util
import warnings
from typing import Any

import torch
from torch import Tensor

from ... import attention
from .._patching import Patcher
from ._layout import Frame, Layout, lay_out, real_keys
from ._mask import ModelMask, attention_mask, stated_documents
from ._pattern import Pattern

__all__ = ["attention_forward", "attention_mask"]

_NAME = "anyattn"
# Paged caches, sparse selections and weights that only one model's own kernel knows.
_REFUSED = frozenset(("block_table", "k_cache", "read_index", "indices", "block_indices", "sinks", "head_mask"))
_NO_LIMIT = Layout()


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """transformers' `AttentionInterface` function: `[batch, heads, len, dim]` in, `[batch, len, heads, dim]` out."""
    for name in options:
        if name in _REFUSED and options[name] is not None:
            raise NotImplementedError(f'attn_implementation="{_NAME}" does not take {name}, which this model passes')
    if options.get("output_attentions"):
        warnings.warn(f'"{_NAME}" stores no weights, so output_attentions gives None; use "eager"', stacklevel=2)
    shape, kv_len, bias = query.shape, key.shape[2], position_bias
    batch, q_len = shape[0], shape[2]
    if type(attention_mask) is ModelMask and attention_mask.sizes == (batch, q_len, kv_len):
        seqs, window, mask, keep, flat = attention_mask.layout(options, bias is None)
    else:
        layout = _without_structure(module, query, key, attention_mask is not None, bias is None, options)
        seqs, window, mask, keep, flat = layout
        if attention_mask is not None:
            dense = attention_mask[..., :kv_len]
            if dense.is_floating_point():
                bias = dense if bias is None else bias + dense
            else:
                keep = dense
    if keep is not None:
        mask = keep.to(query.device) if mask is None else mask & keep.to(query.device)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if joined := flat and batch != 1:
        q, k, v = (tensor.flatten(0, 1)[None] for tensor in (q, k, v))
    out = attention(
        q,
        k,
        v,
        seqs=seqs,
        window=window,
        mask=mask,
        bias=bias,
        sinks=s_aux,
        scale=scaling,
        softcap=softcap,
        dropout=dropout,
        deterministic=options.get("deterministic") or None,
    )
    return out.view(batch, q_len, *out.shape[2:]) if joined else out, None


def _without_structure(
    module: torch.nn.Module, q: Tensor, k: Tensor, has_mask: bool, may_flatten: bool, options: dict[str, Any]
) -> Layout:
    """A tensor mask says all that is visible. With no mask, the layer's own arguments do."""
    left = right = None
    if not has_mask:
        window, causal = options.get("sliding_window"), options.get("is_causal")
        if window is not None:
            edges = window if isinstance(window, (tuple, list)) else (window - 1, window - 1)
            left, right = (None if edge < 0 else edge for edge in edges)
        if getattr(module, "is_causal", True) if causal is None else causal:
            right = 0
    if (documents := stated_documents(options)) is None:
        return _NO_LIMIT if left is None and right is None else Layout(None, (left, right))
    pattern = Pattern(left, right)
    frame = Frame(q.shape[0], q.shape[2], k.shape[2], k.shape[2] - q.shape[2], 0, q.device)
    return lay_out(pattern, real_keys(pattern, None, frame), documents, frame, may_flatten and not has_mask)


def _patch(patcher: Patcher) -> None:
    def register(interface: Any, function: Any) -> None:
        interface.register(_NAME, function)
        patcher.on_undo(lambda: interface._global_mapping.pop(_NAME, None))

    def register_attention(module: Any) -> None:
        # Releases before 4.53 have no mask registry, and would leave padding unmasked.
        if hasattr(module, "ALL_ATTENTION_FUNCTIONS") and importlib.util.find_spec("transformers.masking_utils"):
            register(module.AttentionInterface, attention_forward)

    patcher.when_imported("transformers.modeling_utils", register_attention)
    patcher.when_imported("transformers.masking_utils", lambda m: register(m.AttentionMaskInterface, attention_mask))
