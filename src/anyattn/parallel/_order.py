"""Between the shards of all ranks, stacked, and the whole row in its true order."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from ._tokens import Tokens, indices


def joined(shards: Tensor, tokens: Tokens) -> Tensor:
    """`[ranks, batch, local, ...]` -> `[batch, ranks * local, ...]`"""
    row = shards.transpose(0, 1).flatten(1, 2)
    return row if tokens.layout == "contiguous" else row.index_select(1, _orders(tokens, row.device)[1])


def parted(row: Tensor, tokens: Tokens) -> Tensor:
    """The inverse of `joined`."""
    row = row if tokens.layout == "contiguous" else row.index_select(1, _orders(tokens, row.device)[0])
    return row.unflatten(1, (tokens.ranks, tokens.local)).transpose(0, 1)


@lru_cache(maxsize=16)
def _orders(tokens: Tokens, device: torch.device) -> tuple[Tensor, Tensor]:
    held = indices([span for rank in range(tokens.ranks) for span in tokens.held(rank)])
    held = held.to(device, non_blocking=device.type == "cuda")
    return held, held.argsort()
