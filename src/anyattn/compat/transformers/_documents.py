"""Where packed documents start, as bool `[batch or 1, len]`, from either way in which a batch tells."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._features.lengths import count_up_to
from ._pattern import Frame


def are_positions(position_ids: Any, batch: int, length: int) -> bool:
    """Those of images, with several axes, tell of no documents."""
    if not isinstance(position_ids, Tensor) or position_ids.dim() != 2 or position_ids.is_floating_point():
        return False
    return position_ids.shape[1] == length and (position_ids.shape[0] == batch or position_ids.shape[0] == 1)


def restarts(position_ids: Tensor, keep: Tensor | None) -> Tensor:
    """The tokens whose position goes back, or is the lowest again. Those of padding mean nothing.

    A position that skips ahead is no start: pruned tokens and evicted keys leave such gaps.
    """
    steps = torch.arange(position_ids.shape[1], device=position_ids.device)
    if keep is None:
        lowest = position_ids.amin(1, keepdim=True)
        return ((position_ids == lowest) | (position_ids < position_ids.roll(1, 1))) & (steps > 0)
    position_ids, keep = position_ids.expand(keep.shape), keep.to(position_ids.device)
    lowest = position_ids.masked_fill(~keep, torch.iinfo(position_ids.dtype).max).amin(1, keepdim=True)
    counts = keep.long().cumsum(1)
    previous = position_ids.gather(1, count_up_to(counts, counts - 2).clamp(max=position_ids.shape[1] - 1))
    return ((position_ids == lowest) | (position_ids < previous)) & keep & (counts > 1)


def stated_offsets(options: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """Of the queries and the keys in the joined rows, as a flattening collator or a vision tower spells them out."""
    q_offsets, kv_offsets = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if q_offsets is None and kv_offsets is None:
        return None
    if q_offsets is None or kv_offsets is None:
        raise ValueError("only one of cu_seq_lens_q and cu_seq_lens_k was given; a packed batch needs both")
    return q_offsets, kv_offsets


def at_offsets(offsets: Tensor, frame: Frame) -> Tensor:
    tokens = torch.arange(frame.batch * frame.q_len, device=frame.device)
    offsets = offsets.to(frame.device, torch.int64)
    return (count_up_to(offsets, tokens) > count_up_to(offsets, tokens - 1)).view(frame.batch, frame.q_len)
