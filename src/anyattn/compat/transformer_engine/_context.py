"""Context parallelism: TransformerEngine's groups and communication types -> `anyattn.parallel`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Context(NamedTuple):
    group: Any

    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        raise NotImplementedError("context parallelism is not supported")

    def maximum(self, tensor: Tensor) -> Tensor:
        torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX, self.group)
        return tensor


def context_of(group: Any, comm_type: str | None, zigzag: bool) -> Context | None:
    return None if group is None or (not isinstance(group, list) and group.size() == 1) else Context(group)
