"""torch's memory-efficient kernel through its variable-length entry point, which takes documents and a window."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .operands import Attend, Pattern


class _Varlen(torch.autograd.Function):
    """torch's own derivative does not pass the window on, so its gradients are wrong and slow."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        out, lse, seed, offset, *_ = torch.ops.aten._efficient_attention_forward(
            q, k, v, compute_log_sumexp=True, **options
        )
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.options = {**options, "philox_seed": seed, "philox_offset": offset, "bias_requires_grad": False}
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        found = torch.ops.aten._efficient_attention_backward(d_out, q, k, v, out=out, logsumexp=lse, **ctx.options)
        return *found[:3], None


def varlen(pattern: Pattern) -> Attend:
    work, causal = pattern.work, pattern.work.mask == "causal"
    if work.window is not None and not causal:
        raise ValueError("its window needs a causal mask")
    group = work.heads // work.kv_heads
    options = {
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), pattern.offsets),
        **dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(work.lengths)),
        "bias": None,
        "dropout_p": 0.0,
        "custom_mask_type": int(causal),
        "scale": work.scale,
        "window_size": None if work.window is None else work.window + 1,  # it counts the query's own key
    }

    def attend(*inputs: Tensor) -> Tensor:
        q, k, v = (tensor.view(1, -1, *tensor.shape[-2:]) for tensor in inputs)
        if group > 1:
            k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
        return _Varlen.apply(q, k, v, options).view(*inputs[0].shape[:-1], -1)

    return attend
