"""Maps TransformerEngine's context-parallel groups and `cp_comm_type` to `anyattn.parallel`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import parallel
from ...parallel import _two_level

_STRATEGIES = {None: None, "p2p": "ring", "all_gather": "all_gather", "a2a": "all_to_all", "a2a+p2p": None}


class Context(NamedTuple):
    groups: tuple[Any, ...]  # one, or the two of "a2a+p2p"
    layout: str
    strategy: str | None

    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        if len(self.groups) > 1:
            return _two_level.attention(q, k, v, groups=self.groups, layout=self.layout, **options)
        return parallel.attention(q, k, v, group=self.groups[0], layout=self.layout, strategy=self.strategy, **options)

    def maximum(self, tensor: Tensor) -> Tensor:
        for group in self.groups:
            torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX, group)
        return tensor


def context_of(group: Any, comm_type: str | None, zigzag: bool) -> Context | None:
    """None if this rank has all the tokens."""
    if comm_type not in _STRATEGIES:
        raise ValueError(f"cp_comm_type is {comm_type!r}; it must be one of {', '.join(map(repr, _STRATEGIES))}")
    strategy = _STRATEGIES[comm_type]
    if isinstance(group, (list, tuple)):
        if comm_type != "a2a+p2p" or len(group) != 2:
            raise ValueError(
                f"cp_group holds {len(group)} groups and cp_comm_type is {comm_type!r}; a list must be the two groups"
                " of 'a2a+p2p'"
            )
        if group[0].size() > 1 and group[1].size() > 1:
            return Context(tuple(group), "zigzag" if zigzag else "contiguous", None)
        group, strategy = (group[1], "ring") if group[0].size() == 1 else (group[0], "all_to_all")
    return None if group.size() == 1 else Context((group,), "zigzag" if zigzag else "contiguous", strategy)
