"""Gives the kernels aligned operands. Most calls have those already, and nothing is copied."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._call import Call
from ..._features.scales import USUAL_FLOAT8
from ..._problem import Problem
from .compiler import Macros


def macros(problem: Problem) -> Macros:
    """What every attention kernel is told of its operands."""
    return (
        ("FLOAT16", problem.dtype == torch.float16),
        ("FLOAT32", problem.dtype == torch.float32),
        ("CACHE", 0 if problem.kv_dtype is None else 4 + USUAL_FLOAT8.index(problem.kv_dtype)),
        ("DIM", problem.dim + -problem.dim % 8),
        ("VALUE_DIM", problem.value_dim + -problem.value_dim % 8),
    )


def readable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy padded with zeros if its rows are not aligned to 16 bytes as the kernels require."""
    batch, tokens, heads, dim = tensor.shape
    if not (dim % 8 or tensor.data_ptr() % 16):
        if tensor.is_contiguous():
            return tensor
        batch_step, token_step, head_step, step = tensor.stride()
        steps = (batch > 1) * batch_step | (tokens > 1) * token_step | (heads > 1) * head_step
        if step == 1 and (token_step or tokens == 1) and not steps % (16 if tensor.element_size() == 1 else 8):
            return tensor
    copy = tensor.new_empty((batch, tokens, heads, dim + -dim % 8))
    copy[..., :dim] = tensor
    if dim % 8:
        copy.view(torch.uint8)[..., dim * copy.element_size() :] = 0
    return copy


def trimmed(tensor: Tensor, like: Tensor) -> Tensor:
    """Without the columns that `readable` added to `like`."""
    dim = like.shape[3]
    return tensor[..., :dim].contiguous() if dim % 8 else tensor


def prepared(call: Call) -> Call:
    q, k, v = readable(call.q), readable(call.k), readable(call.v)
    return call if q is call.q and k is call.k and v is call.v else call._replace(q=q, k=k, v=v)
