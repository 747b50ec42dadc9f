"""The softmax and its product with v in differentiable PyTorch operations, over all the scores that it is given."""

from __future__ import annotations

import torch
from torch import Tensor


def formula(
    scores: Tensor, v: Tensor, sinks: Tensor | None, hidden: Tensor | None, gains: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output and the statistics, from final scores and values `[batch, heads, tokens, ...]`.

    `gains` multiply the weights, as dropout does.
    """
    if hidden is not None:
        scores = scores.masked_fill(hidden, -torch.inf)
    sink = torch.zeros_like(scores.sum(3, keepdim=True)) + (-torch.inf if sinks is None else sinks[:, None, None])
    scores = torch.cat((scores, sink), 3)
    shift = scores.detach().amax(3, keepdim=True)
    empty = shift == -torch.inf
    shift = shift.masked_fill(empty, 0)
    weights = (scores - shift).exp()
    total = weights.sum(3, keepdim=True).masked_fill(empty, 1)
    weights = weights[..., :-1] if gains is None else weights[..., :-1] * gains
    out = (weights @ v / total).masked_fill(empty, 0)
    return out, torch.stack((shift, total.log().masked_fill(empty, -torch.inf)))[..., 0]
