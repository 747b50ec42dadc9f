"""float8 keys and values, and the scales that turn what is stored into what is meant."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._call import Call, stats_dtype
from . import intervals
from .arguments import finite, float_tensor
from .tracing import needs_gradient

_NAMES = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
FLOAT8 = tuple(getattr(torch, name) for name in _NAMES if hasattr(torch, name))
USUAL_FLOAT8 = FLOAT8[:2]  # the other two are AMD's


def checked(kv_scale: Any, q: Tensor, sequences: int, kv_heads: int) -> list[tuple[float, Tensor | None]]:
    """For k and for v: a number, and a tensor `[sequences or 1, kv_heads or 1]` or None. The scale is their product."""
    if not isinstance(kv_scale, (tuple, list)) or len(kv_scale) != 2:
        raise TypeError(f"kv_scale is a {type(kv_scale).__name__}; it must be a pair, the scales of k and of v")
    found: list[tuple[float, Tensor | None]] = []
    for name, scale in (("the kv_scale of k", kv_scale[0]), ("the kv_scale of v", kv_scale[1])):
        if not isinstance(scale, Tensor):
            found.append((finite(name, scale), None))
            continue
        scale = float_tensor(name, scale, q.device)
        lines, heads = (1, 1, *scale.shape)[-2:]
        if scale.dim() > 2 or 1 != lines != sequences or 1 != heads != kv_heads:
            shape = f"[sequences, kv_heads] = {sequences, kv_heads}"
            raise ValueError(f"{name} has shape {tuple(scale.shape)}; it must broadcast to {shape}")
        if scale.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, but scales get none; detach it")
        found.append((1.0, scale.reshape(lines, heads).to(stats_dtype(q.dtype))))
    return found


def refuse_derivatives(call: Call) -> None:
    """Backends read float8, and scale v, in the forward pass alone: see `_ops/widening.py`."""
    if call.k.dtype != call.q.dtype or call.scales_v:
        raise RuntimeError("a graph with float8 or kv_scale has derivatives only if it was traced with gradients on")


def any_needs_gradient(*tensors: Tensor | None) -> bool:
    return any([x is not None and needs_gradient(x) for x in tensors])


def gains(call: Call) -> Tensor | float:
    """What the scale of v multiplies the output `[batch, rows, heads, value_dim]` by."""
    if (scale := call.v_scale) is None:
        return call.v_factor
    if scale.shape[1] > 1:
        scale = scale.repeat_interleave(call.q.shape[2] // scale.shape[1], 1)
    if call.q_packed and scale.shape[0] > 1:
        return scale[intervals.places(call).sequence][..., None]
    return scale[:, None, :, None]
