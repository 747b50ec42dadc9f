"""A pattern, padding, documents and a cache's offsets -> the arguments of `attention`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import masks
from ..._features.sequences import Sequences, settled
from .._offsets import in_row, packed
from ._documents import are_positions, at_offsets, restarts, stated_offsets
from ._pattern import Frame, MaskFunction, Pattern


class Layout(NamedTuple):
    seqs: Sequences | None = None
    window: tuple[int | None, int | None] | None = None
    mask: Any = None
    columns: int | None = None  # no query sees a key from here on
    joined: bool = False  # the rows of the batch are to be joined into one


def lay_out(
    pattern: Pattern, frame: Frame, keep: Tensor | None, packing: dict[str, Any], bare: bool, device: torch.device
) -> Layout:
    """`keep` marks the real keys, and `packing` has a layer's arguments that may tell of documents.

    A layer is `bare` if it adds no bias or mask of its own. Its `device` need not be the mask's.
    """
    left, right, _, _, _, predicates = pattern
    window = None if left is None and right is None else (left, right)
    parts = [masks.predicate(_on_stored(function, frame)) for function in predicates]
    # A static cache hands over all its slots, but a causal query reaches none past the newest.
    shift, causal = frame.q_offset - frame.kv_offset, right == 0 or len(pattern.spans) > 0
    if isinstance(shift, Tensor) and causal:
        seqs = Sequences.from_padding(kv_used=(shift + frame.q_len).expand(frame.batch))
        parts += _inside_sequences(pattern, frame, frame.kv_len, False)
        return Layout(seqs, window, _all_of(parts if keep is None else [*parts, keep[:, None, None, :].to(device)]))
    columns, aligned = frame.kv_len, False
    if not isinstance(shift, Tensor):
        if causal and shift + frame.q_len < columns:
            columns = shift + frame.q_len
            keep = None if keep is None else keep[:, :columns]
        aligned = shift + frame.q_len == columns
    used = columns if causal else None

    stated, starts = stated_offsets(packing), None
    if stated is not None and aligned and bare and keep is None and len(parts) == len(pattern.spans) == 0:
        seqs = in_row(packed(*stated, packing.get("max_length_q"), packing.get("max_length_k")))
        return Layout(seqs, window, _all_of(_inside_sequences(pattern, frame, columns, True)), used, True)
    if frame.q_len == columns and frame.q_len > 1:
        starts = pattern.documents
        if stated is not None:
            starts = at_offsets(stated[0], frame)
        elif starts is None and are_positions(packing.get("position_ids"), frame.batch, frame.q_len):
            starts = restarts(packing["position_ids"], keep).to(frame.device)
    if starts is not None and keep is not None and causal and any([isinstance(x, Tensor) for _, x in pattern.chunks]):
        starts = starts | (keep & (keep.long().cumsum(1) == 1))  # chunks are counted from the first real token

    if aligned:
        window = None if left is None and frame.q_len == 1 else window  # no key comes after a single query
        parts += _inside_sequences(pattern, frame, columns, starts is not None)
    elif window is not None or pattern.chunks:
        parts, window = [*parts, _by_position(pattern, frame)], None
    if starts is not None:
        positions = (~starts).long().cumsum(1)  # they stand still at each start
        seqs = Sequences.from_positions(positions, keep=keep)
    elif keep is not None:
        seqs = Sequences.from_mask(keep, keys_only=True)
    else:
        return Layout(None, window, _all_of(parts), used)
    shape = frame.batch, frame.q_len, columns
    return Layout(settled(seqs, shape, window, bare and len(parts) == 0, device), window, _all_of(parts), used)


def _inside_sequences(pattern: Pattern, frame: Frame, columns: int, in_documents: bool) -> list[Any]:
    """Chunks start anew in each document."""
    parts = [masks.spans(ids[:, :columns], left=left) for ids, left in pattern.spans]
    for size, origin in pattern.chunks:
        offset = 0 if in_documents else frame.kv_offset - origin
        parts.append(masks.chunks(size, offset=offset.expand(frame.batch) if isinstance(offset, Tensor) else offset))
    return parts


def _by_position(pattern: Pattern, frame: Frame) -> Any:
    """The band and the chunks, where the last query does not lie on the last key."""
    diagonal = torch.arange(frame.q_len, device=frame.device)[None] + (frame.q_offset - frame.kv_offset)
    start = torch.zeros_like(diagonal) if pattern.left is None else diagonal - pattern.left
    stop = torch.full_like(diagonal, frame.kv_len) if pattern.right is None else diagonal + pattern.right + 1
    for size, origin in pattern.chunks:
        origin = origin[:, None] if isinstance(origin, Tensor) else origin
        first = diagonal - (diagonal + frame.kv_offset - origin) % size
        start, stop = torch.maximum(start, first), torch.minimum(stop, first + size)
    return masks.intervals(start, stop)


def _all_of(parts: list[Any]) -> Any:
    mask = None
    for part in parts:
        mask = part if mask is None else mask & part
    return mask


def _on_stored(function: MaskFunction, frame: Frame) -> MaskFunction:
    """transformers' functions take positions, are the same for all heads, and may be written for one score only."""

    def predicate(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        from transformers.masking_utils import TransformGetItemToIndex

        if not isinstance(row, Tensor) and row.device == frame.device:  # it is being traced
            return function(batch, head.new_zeros(()), row + frame.q_offset, column + frame.kv_offset)
        indices = (batch, head.new_zeros(()), row + frame.q_offset, column + frame.kv_offset)
        grid = torch.broadcast_tensors(*(index.to(frame.device) for index in indices))
        with TransformGetItemToIndex():
            kept = torch.vmap(function)(*(index.flatten() for index in grid))
        return kept.view(grid[0].shape).to(row.device)

    return predicate
