"""`flash_attn.ops.triton.cross_entropy` and `flash_attn.losses.cross_entropy`, in plain PyTorch.

Trainers choose these to save memory, so the logits are widened to float32 only a few rows at a time.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._distributed import all_gather_raw

_PIECE = 1 << 25  # logits at a time


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the z-loss that is part of it. With a group, each rank holds a slice of the classes."""
    if logits.dim() != 2 or labels.shape != logits.shape[:1]:
        raise ValueError(
            f"logits has shape {tuple(logits.shape)} and labels {tuple(labels.shape)}; they must be [rows, classes] "
            "and [rows]"
        )
    known = precomputed_lse if logit_scale == 1 and label_smoothing == 0 else None
    steps = label_smoothing, logit_scale, lse_square_scale
    return _CrossEntropy.apply(logits, labels, labels != ignore_index, known, steps, inplace_backward, process_group)


class CrossEntropyLoss(torch.nn.Module):
    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise NotImplementedError(f"reduction is {reduction!r}; it must be 'mean', 'sum' or 'none'")
        self.ignore_index, self.reduction, self.return_z_loss = ignore_index, reduction, return_z_loss
        self.label_smoothing, self.logit_scale, self.lse_square_scale = label_smoothing, logit_scale, lse_square_scale
        self.inplace_backward, self.process_group = inplace_backward, process_group

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        steps = self.label_smoothing, self.logit_scale, self.lse_square_scale
        rest = self.ignore_index, self.inplace_backward, self.process_group
        losses: tuple[Tensor, ...] = cross_entropy_loss(input, target, precomputed_lse, *steps, *rest)
        if self.reduction != "none":
            count = (target != self.ignore_index).sum() if self.reduction == "mean" else 1
            losses = tuple(loss.sum() / count for loss in losses)
        return losses if self.return_z_loss else losses[0]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, counted: Tensor, lse: Any, steps: Any, inplace: bool, group: Any
    ) -> tuple[Tensor, Tensor]:
        (smoothing, scale, z_scale), columns = steps, logits.shape[1]
        ranks, rank = (1, 0) if group is None else (dist.get_world_size(group), dist.get_rank(group))
        wide = torch.promote_types(logits.dtype, torch.float32)
        if lse is None:
            lse = torch.cat([(piece.to(wide) * scale).logsumexp(1) for piece in logits.split(_rows(logits))])
        local = labels.long()[:, None] - rank * columns
        column = local.clamp(0, columns - 1)
        own = column == local
        target = torch.where(own, logits.gather(1, column).to(wide), 0)[:, 0] * (1 - smoothing)
        if smoothing:
            sums = torch.cat([piece.sum(1, dtype=wide) for piece in logits.split(_rows(logits))])
            target += sums * (smoothing / (ranks * columns))
        if ranks > 1:
            lse = all_gather_raw(lse[None], group)[0].logsumexp(0)
            dist.all_reduce(target, group=group)
        z_loss = torch.where(counted, z_scale * lse.square(), 0)
        ctx.save_for_backward(logits, lse, column, own, counted)
        ctx.steps, ctx.classes, ctx.inplace = steps, ranks * columns, inplace
        ctx.mark_non_differentiable(z_loss)
        return torch.where(counted, lse - scale * target, 0) + z_loss, z_loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_loss: Tensor, _: Tensor) -> tuple[Any, ...]:
        (logits, lse, column, own, counted), (smoothing, scale, z_scale) = ctx.saved_tensors, ctx.steps
        d_logits = logits.data if ctx.inplace else torch.empty_like(logits)
        whole = logits, d_logits, lse[:, None], column, own, counted[:, None], d_loss[:, None] * scale
        for x, out, total, at, mine, kept, weight in zip(*(tensor.split(_rows(logits)) for tensor in whole)):
            gradient = (x.to(weight.dtype) * scale).sub_(total).exp_().mul_(1 + 2 * z_scale * total)
            gradient.scatter_add_(1, at, mine.to(gradient.dtype) * (smoothing - 1)).sub_(smoothing / ctx.classes)
            out.copy_(gradient.mul_(weight).masked_fill_(~kept, 0))
        return d_logits, *[None] * 6


def _rows(logits: Tensor) -> int:
    return max(1, _PIECE // max(1, logits.shape[1]))
