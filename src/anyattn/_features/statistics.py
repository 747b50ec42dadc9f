"""Arithmetic on the statistics of `Result`. A sink is one more key in every row, with a zero value."""

from __future__ import annotations

import torch
from torch import Tensor


def combine(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """From the statistics `[2, ...]` of two sets of keys: those of their union, and each set's share `[2, ...]`."""
    shifts, log_sums = torch.stack((first, second), 1)
    empty = log_sums == -torch.inf
    shift = shifts.masked_fill(empty, -torch.inf).amax(0).masked_fill_(empty.all(0), 0)
    parts = shifts - shift + log_sums
    log_sum = torch.logaddexp(parts[0], parts[1])
    return torch.stack((shift, log_sum)), (parts - log_sum).exp_().masked_fill_(empty, 0)


def add_sinks(stats: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """The statistics `[2, ..., heads, rows]` with the sinks counted, and the share of each row left to its keys."""
    absent = sinks == -torch.inf
    own = torch.stack((sinks.masked_fill(absent, 0), sinks.masked_fill(~absent, 0)))
    stats, shares = combine(stats, own.view(2, *[1] * (stats.dim() - 3), -1, 1).expand_as(stats))
    return stats, shares[0]


def deltas(out: Tensor, d_out: Tensor, d_lse: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The mean of dP in each row, less the gradient of the LSE."""
    mean = (out.to(dtype) * d_out).sum(-1)
    return mean if d_lse is None else mean - d_lse


def sink_gradients(sinks: Tensor, stats: Tensor, delta: Tensor) -> Tensor:
    """Each query's share, `[batch, heads, rows]`. With a zero value, a score's gradient is `-probability * delta`."""
    shift, log_sum = stats
    return torch.where(log_sum == -torch.inf, 0, -delta * (sinks[:, None] - shift - log_sum).exp())
