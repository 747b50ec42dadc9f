"""A decoding step on a CPU goes straight to torch's kernel.

`blocked` would end up in the same kernel, after planning and checks that cost a tenth of the layer's time.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._features.autocast import autocast_for
from ..._features.tracing import is_plainly_eager
from .. import _tally
from ._mask import ModelMask

# The public function would come back to anyattn under the SDPA patch.
_KERNEL: Any = getattr(torch, "_scaled_dot_product_flash_attention_for_cpu", None)
_OPTIONS = ("softcap", "s_aux", "sinks", "cu_seq_lens_q", "cu_seq_lens_k", "deterministic")


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float | None, options: dict[str, Any]) -> Tensor | None:
    """For one query a row and no dropout. None if the call needs more than that kernel has, or is invalid."""
    if _KERNEL is None or not is_plainly_eager() or torch.is_grad_enabled() or type(q) is not Tensor:
        return None
    for name in _OPTIONS:
        if options.get(name) is not None:
            return None
    (batch, heads, _, dim), shape, dtype = q.shape, k.shape, q.dtype
    if 0 in shape or shape != v.shape or shape[0] != batch or heads % shape[1] or shape[3] != dim:
        return None
    if k.dtype is not dtype or v.dtype is not dtype or autocast_for(q) not in (None, dtype):
        return None
    if not (q.stride(3) == k.stride(3) == v.stride(3) == 1 and (scale is None or scale > 0)):
        return None
    if type(mask) is ModelMask:
        if (found := mask.last_row(batch, shape[2], dtype)) is None:
            return None
        keys, additive = found
    elif mask is None and options.get("sliding_window") is None:
        keys = additive = None
    else:
        return None
    bias = options.get("position_bias")
    if keys is not None:
        k, v, bias = k[:, :, keys], v[:, :, keys], None if bias is None else bias[..., keys]
    rows = batch, shape[1], heads // shape[1], -1  # the query heads of one KV head, which is then read once
    if bias is not None:
        additive = (bias if additive is None else bias + additive).to(dtype).expand(batch, heads, 1, k.shape[2])
        additive = additive.reshape(rows)
    _tally.left["transformers decoding calls on a CPU left to torch"] += 1
    out = _KERNEL(q.reshape(rows), k, v, attn_mask=additive, scale=scale)[0]
    return out.reshape(batch, 1, heads, dim).contiguous()
