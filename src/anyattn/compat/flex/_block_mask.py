"""A `BlockMask` as a mask. As in FlexAttention's kernels, `mask_mod` applies only in the listed partial blocks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import masks
from ._mods import Mod, as_predicate

_UNBOUNDED = 1 << 30  # the block size of torch's mask that fits any lengths


def check(block_mask: Any, query: Tensor, key: Tensor) -> None:
    if not hasattr(block_mask, "kv_indices"):
        raise TypeError(f"block_mask is a {type(block_mask).__name__}; it must be a BlockMask")
    if _is_torchs(block_mask.mask_mod, "_sliced_mask_mod_error"):
        raise RuntimeError("block_mask is a slice, which has no mask_mod; set its mask_mod and seq_lengths")
    (batch, heads, q_len, _), kv_len = query.shape, key.shape[2]
    made_for = getattr(block_mask, "seq_lengths", (q_len, kv_len))  # torch 2.5 keeps none
    if block_mask.BLOCK_SIZE[0] != _UNBOUNDED and (made_for[0] != q_len or made_for[1] != kv_len):
        raise ValueError(f"block_mask is for the lengths {tuple(made_for)}, but query and key have {(q_len, kv_len)}")
    for counts, indices in _lists(block_mask):
        if counts.device != query.device or indices.device != query.device:
            raise RuntimeError(f"block_mask is on {indices.device}; it must be on query's device, {query.device}")
        if not 2 <= indices.dim() <= 4 or counts.shape != indices.shape[:-1]:
            raise ValueError(
                f"block_mask has counts of shape {tuple(counts.shape)} and indices of {tuple(indices.shape)}; "
                "they must be [batch, heads, rows] and [batch, heads, rows, blocks]"
            )
        own_batch, own_heads, rows = (1, 1, *counts.shape)[-3:]
        if 1 != own_batch != batch or 1 != own_heads != heads:
            raise ValueError(
                f"block_mask has a batch of {own_batch} and {own_heads} heads; they must broadcast to {(batch, heads)}"
            )
        if rows * block_mask.BLOCK_SIZE[0] < q_len:
            raise ValueError(f"block_mask lists {rows} rows of blocks, which do not cover {q_len} queries")


def mask_mod_of(block_mask: Any) -> Mod | None:
    """None if it hides nothing."""
    return None if block_mask is None or _is_torchs(block_mask.mask_mod, "noop_mask") else block_mask.mask_mod


def as_mask(block_mask: Any, q_len: int, kv_len: int) -> masks.Mask:
    block_q, block_kv = size = tuple(block_mask.BLOCK_SIZE)
    rows, columns = (q_len + block_q - 1) // block_q, (kv_len + block_kv - 1) // block_kv
    lists = [(counts[..., :rows], indices[..., :rows, :]) for counts, indices in _lists(block_mask)]
    if len(lists) == 2 and lists[0][1].shape == lists[1][1].shape:  # as one, they take half the launches
        both = _layout(torch.stack([x[0] for x in lists]), torch.stack([x[1] for x in lists]), columns)
        layouts = [both[0], both[1]]
    else:
        layouts = [_layout(counts, indices, columns) for counts, indices in lists]
    if (mask_mod := mask_mod_of(block_mask)) is None:
        return masks.blocks(layouts[0] if len(layouts) == 1 else layouts[0] | layouts[1], size)
    partial = masks.blocks(layouts[0], size) & masks.predicate(as_predicate(mask_mod))
    return partial if len(layouts) == 1 else masks.blocks(layouts[1], size) | partial


def _lists(block_mask: Any) -> list[tuple[Tensor, Tensor]]:
    """The counts and indices of the partial blocks, and then of the full ones if it has any."""
    partial = block_mask.kv_num_blocks, block_mask.kv_indices
    full = block_mask.full_kv_num_blocks, block_mask.full_kv_indices
    return [partial] if full[0] is None else [partial, full]


def _layout(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Which blocks are listed. Entries that are unused or out of range land in a spare column at either end."""
    ordinals = torch.arange(1, indices.shape[-1] + 1, device=indices.device)
    # Adding a tensor, and not the number 1, also widens the indices to int64.
    targets = (indices + ordinals[:1]).mul_(ordinals <= counts[..., None]).clamp_(0, columns + 1)
    return targets.new_zeros((*counts.shape, columns + 2), dtype=torch.bool).scatter_(-1, targets, True)[..., 1:-1]


def _is_torchs(mod: Mod, name: str) -> bool:
    import torch.nn.attention.flex_attention as theirs  # loaded already, since it made the BlockMask

    return mod is getattr(theirs, name, None)
