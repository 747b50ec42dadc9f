"""Attention inside PyTorch: autograd, torch.func, tracers and DTensor, written once for all backends.

A pass is `(spec, chain, tensors)`: a call as `split` gives it, the derivative to compute, and the call's tensors
followed by those that the derivative needs.
"""

from __future__ import annotations

from torch import Tensor

from .._call import Call, split
from .._features.arguments import is_distributed
from . import autograd, sharding


def attend(call: Call, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    """The output `[batch, rows, heads, value_dim]` and, if asked for, the LSE `[batch, heads, rows]`."""
    tensors, spec = split(call)
    for tensor in tensors:
        if tensor is not None and type(tensor) is not Tensor and is_distributed(tensor):
            return sharding.attend(call, lambda local: attend(local, return_lse))
    out, stats = autograd.apply(spec, "", tensors)
    return out, stats.sum(0) if return_lse else None
