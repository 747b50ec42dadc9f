"""A sink is one more key in every row, with a given logit and a zero value."""

from __future__ import annotations

import torch
from torch import Tensor


def add_sinks(stats: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """The statistics `[2, ..., heads, rows]` with the sinks counted, and the share of each row left to its keys."""
    shift, log_sum = stats
    logit, empty = sinks[:, None], log_sum == -torch.inf
    top = torch.maximum(shift.masked_fill(empty, -torch.inf), logit)
    top = top.masked_fill(top == -torch.inf, 0)
    keys = shift - top + log_sum
    total = torch.logaddexp(keys, logit - top)
    return torch.stack((top, total)), (keys - total).exp().masked_fill(empty, 0)


def sink_gradient(sinks: Tensor, stats: Tensor, delta: Tensor) -> Tensor:
    """With a zero value, the gradient of a score is `-probability * delta`."""
    shift, log_sum = stats
    share = (sinks[:, None] - shift - log_sum).exp()
    return -torch.where(log_sum == -torch.inf, 0, share * delta).sum((0, 2))
