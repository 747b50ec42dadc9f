"""`flash_attn.utils.distributed`: collectives over dim 0, each with its transpose as its backward."""

from __future__ import annotations

from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor

Collective = Callable[[Tensor, Any], tuple[Tensor, Any]]


def all_gather_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    out = input_.new_empty(dist.get_world_size(process_group) * input_.shape[0], *input_.shape[1:])
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch 2.13 renamed both
    return out, gather(out, input_.contiguous(), group=process_group, async_op=async_op)


def reduce_scatter_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    rows, extra = divmod(input_.shape[0], dist.get_world_size(process_group))
    if extra:
        raise ValueError(f"input_ has {input_.shape[0]} rows; they must divide among the group's ranks")
    out, scatter = (
        input_.new_empty(rows, *input_.shape[1:]),
        getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor),
    )
    return out, scatter(out, input_.contiguous(), group=process_group, async_op=async_op)


def all_reduce_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    out = input_.contiguous()
    return out, dist.all_reduce(out, group=process_group, async_op=async_op)


def all_gather(input_: Tensor, process_group: Any) -> Tensor:
    return _Paired.apply(input_, process_group, all_gather_raw, reduce_scatter_raw)


def reduce_scatter(input_: Tensor, process_group: Any) -> Tensor:
    return _Paired.apply(input_, process_group, reduce_scatter_raw, all_gather_raw)


def all_reduce(input_: Tensor, process_group: Any) -> Tensor:
    """Every rank goes on with the same sum, so each has the whole gradient already."""
    return _Paired.apply(input_, process_group, all_reduce_raw, lambda gradient, _: (gradient, None))


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, there: Collective, back: Collective) -> Tensor:
        ctx.group, ctx.back = group, back
        return there(x, group)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.back(gradient, ctx.group)[0], None, None, None


def sync_shared_params(model: torch.nn.Module, process_group: Any) -> None:
    for parameter in _marked(model, "_shared_params"):
        dist.broadcast(parameter.detach(), dist.get_global_rank(process_group, 0), process_group)


def allreduce_sequence_parallel_grad(model: torch.nn.Module, process_group: Any) -> None:
    for parameter in _marked(model, "_sequence_parallel"):
        dist.all_reduce(parameter.grad, group=process_group)


def get_dim_for_local_rank(dim: int, world_size: int, local_rank: int, multiple_of: int = 1) -> int:
    return len(range(local_rank, dim // multiple_of, world_size)) * multiple_of


def _marked(model: torch.nn.Module, mark: str) -> list[Any]:
    """In the same order on every rank."""
    return [parameter for _, parameter in sorted(model.named_parameters()) if getattr(parameter, mark, False)]
