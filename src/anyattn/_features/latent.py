"""Latent heads, in which v is a view of the first columns of k. One gradient can then serve for both."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .arguments import is_distributed
from .tracing import is_plainly_eager

# Their backward only moves a gradient into place. A custom Function can return a view too, and do anything.
_VIEWS = {"Slice", "Select", "Split", "SplitWithSizes", "Unbind", "View", "ReshapeAlias", "Alias"}
_VIEWS |= {"Unsqueeze", "Squeeze", "Transpose", "Permute"}


def is_latent(k: Tensor, v: Tensor) -> bool:
    """Whether both gradients end in the same elements of one tensor, and no hook looks at v's on the way."""
    if not (is_plainly_eager() and torch.is_grad_enabled() and k.requires_grad and v.requires_grad):
        return False
    if is_distributed(k) or is_distributed(v) or forward_ad._current_level >= 0:
        return False
    if k is v:
        return True
    if v.data_ptr() != k.data_ptr() or v.stride() != k.stride() or v.shape[-1] > k.shape[-1]:
        return False
    return not (v.retains_grad or v._backward_hooks) and _origin(k) == _origin(v)


def _origin(x: Tensor) -> tuple[Any, int]:
    """The output of autograd's graph that x is a view of."""
    node: Any = x.view_as(x).grad_fn
    edge = node, 0
    while edge[0] is not None and edge[0].name().rstrip("0123456789").removesuffix("Backward") in _VIEWS:
        edge = edge[0].next_functions[0]
    return edge
