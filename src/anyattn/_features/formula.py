"""Attention as a formula in differentiable PyTorch operations, over all the scores that it is given at once."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from .._call import Call


def formula(
    call: Call, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, terms: Iterable[Tensor], gains: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output and the statistics, for operands `[batch, heads, tokens, dim]` with one KV head for each head.

    `terms` are added to the scores after the soft cap, and hide where they are -inf or True. `gains` multiply the
    weights, as dropout does.
    """
    scores = q @ k.transpose(2, 3) * call.scale
    if call.softcap is not None:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    for term in terms:
        scores = scores.masked_fill(term, -torch.inf) if term.dtype is torch.bool else scores + term
    sink = torch.zeros_like(q[..., :1]) + (-torch.inf if sinks is None else sinks[:, None, None])
    scores = torch.cat((scores, sink), 3)
    shift = scores.detach().amax(3, keepdim=True)
    empty = shift == -torch.inf
    shift = shift.masked_fill(empty, 0)
    weights = (scores - shift).exp()
    total = weights.sum(3, keepdim=True).masked_fill(empty, 1)
    weights = weights[..., :-1] if gains is None else weights[..., :-1] * gains
    out = (weights @ v / total).masked_fill(empty, 0)
    return out, torch.stack((shift, total.log().masked_fill(empty, -torch.inf)))[..., 0]
