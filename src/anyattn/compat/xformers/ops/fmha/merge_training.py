"""`xformers.ops.fmha.merge_training`. anyattn's LSE has a gradient, so a part is only an output and its LSE."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ._functions import memory_efficient_attention_partial, merge_attentions, wants_packed_lse

__all__ = ["Partial", "memory_efficient_attention_partial_autograd", "merge_attentions_autograd"]


class Partial:
    """Attention over some of the keys."""

    def __init__(self, attn: Tensor, lse: Tensor) -> None:
        self._attn, self._lse = attn, lse

    def is_bmghk(self) -> bool:
        return self._attn.dim() == 5

    def apply(self, fn: Callable[[Tensor], Tensor]) -> Partial:
        """`fn` may move, pad or slice any dim of the output but the last."""
        lse = fn(self._lse.movedim(-1, 1).unsqueeze(-1)).squeeze(-1).movedim(1, -1)
        return type(self)(fn(self._attn), lse)


def memory_efficient_attention_partial_autograd(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Partial:
    wants_packed_lse(op)
    attn, lse = memory_efficient_attention_partial(query, key, value, attn_bias, p, scale, output_dtype=output_dtype)
    return Partial(attn, lse)


def merge_attentions_autograd(*partials: Partial) -> Tensor:
    if not partials:
        raise ValueError("merge_attentions_autograd got no partials; it needs at least one")
    return merge_attentions([part._attn for part in partials], [part._lse for part in partials])[0]
