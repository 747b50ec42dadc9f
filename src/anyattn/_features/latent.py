"""Latent heads, in which v is a view of the first columns of k. One gradient can then serve for both."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .arguments import is_distributed
from .tracing import is_plainly_eager

# Their backward only moves a gradient into place. A custom Function can return a view too, and do anything.
_VIEWS = ("Slice", "Split", "SplitWithSizes", "Alias")


def is_latent(k: Tensor, v: Tensor) -> bool:
    """Whether v's gradient goes straight into k's, and no hook looks at it on the way."""
    if not (is_plainly_eager() and torch.is_grad_enabled() and k.requires_grad and v.requires_grad):
        return False
    if is_distributed(k) or is_distributed(v) or forward_ad._current_level >= 0:
        return False
    if k is v:
        return True
    if v.data_ptr() != k.data_ptr() or v.stride() != k.stride() or v.shape[-1] > k.shape[-1]:
        return False
    if v.grad_fn is None or v.retains_grad or v._backward_hooks:
        return False
    is_view = v.grad_fn.name().rstrip("0123456789").removesuffix("Backward") in _VIEWS
    return is_view and (of_k := k.view_as(k).grad_fn) is not None and v.grad_fn.next_functions == of_k.next_functions
