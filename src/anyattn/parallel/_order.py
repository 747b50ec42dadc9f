"""Converts between the stacked shards of all ranks and the whole row of tokens in its original order."""

from __future__ import annotations

from torch import Tensor

from .._features.sequences import Listed
from ._tokens import Tokens, indices, remembered


def joined(shards: Tensor, tokens: Tokens) -> Tensor:
    """`[ranks, batch, local, ...]` -> `[batch, ranks * local, ...]`"""
    row = shards.transpose(0, 1).flatten(1, 2)
    return row if tokens.layout == "contiguous" else row.index_select(1, _orders(tokens)[1].on(row.device))


def parted(row: Tensor, tokens: Tokens) -> Tensor:
    """The inverse of `joined`."""
    row = row if tokens.layout == "contiguous" else row.index_select(1, _orders(tokens)[0].on(row.device))
    return row.unflatten(1, (tokens.ranks, tokens.local)).transpose(0, 1)


@remembered
def _orders(tokens: Tokens) -> tuple[Listed, Listed]:
    held = indices([span for rank in range(tokens.ranks) for span in tokens.held(rank)])
    return Listed(held), Listed(held.argsort())
