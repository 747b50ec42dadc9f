"""A pattern, padding and a cache's offsets -> the arguments of `attention`, in the form that most kernels take."""

from __future__ import annotations

from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import masks
from ..._features.sequences import Sequences
from ..._features.tracing import is_compiling
from .._offsets import in_row
from ._pattern import MaskFunction, Pattern


class Frame(NamedTuple):
    """The tensors of one layer: stored query i has position `q_offset + i`, and stored key j `kv_offset + j`."""

    batch: int
    q_len: int
    kv_len: int
    q_offset: int
    kv_offset: int
    device: torch.device


class Documents(NamedTuple):
    """Sequences packed into the flattened batch."""

    seqs: Sequences
    q_offsets: Tensor
    kv_offsets: Tensor


class RealKeys(NamedTuple):
    """The keys that are neither padding nor a static cache's empty slots."""

    mask: Tensor | None  # bool [batch, kv_len]
    first: list[int]  # each row's first one; both lists are empty if a row has a hole
    end: list[int]  # one past its last
    whole: bool  # they are all the keys, and the last query lies on the last one


class Layout(NamedTuple):
    seqs: Sequences | None = None
    window: tuple[int | None, int | None] | None = None
    mask: Any = None
    keys: Tensor | None = None  # bool [batch, 1, 1, kv_len], where the real keys are not one run
    flat: bool = False  # the rows of the batch are to be joined into one


def documents_from_starts(starts: Tensor) -> Documents:
    """From a bool `[batch, len]`, which is read back to the host."""
    first = starts.flatten().nonzero().flatten().cpu()
    if is_compiling():
        torch._check(first.shape[0] > 0)
    offsets = torch.nn.functional.pad(first, (0, 1), value=starts.numel())
    return Documents(Sequences.from_offsets(offsets), offsets, offsets)


def real_keys(pattern: Pattern, padding: Tensor | None, frame: Frame) -> RealKeys:
    """From a bool `[batch, kv_len]`, True for the real keys, which is read back to the host."""
    # A static cache hands over all its slots, but a causal query reaches none past the newest.
    horizon = frame.q_offset - frame.kv_offset + frame.q_len
    reach = min(horizon, frame.kv_len) if pattern.right == 0 else frame.kv_len
    if padding is None or reach == 0:
        return RealKeys(padding, [0] * frame.batch, [reach] * frame.batch, horizon == frame.kv_len)
    real = padding[:, :reach].int()
    first, trailing, count = torch.stack((real.argmax(1), real.flip(1).argmax(1), real.sum(1))).tolist()
    if any(n not in (0, reach - before - after) for before, after, n in zip(first, trailing, count)):
        return RealKeys(padding, [], [], False)
    whole = set(count) == {frame.kv_len} == {horizon}
    return RealKeys(padding, first, [before + n for before, n in zip(first, count)], whole)


def lay_out(
    pattern: Pattern, real: RealKeys, documents: Documents | None, frame: Frame, may_flatten: bool = True
) -> Layout:
    """Chunks start anew in each document. No tensor is read back to the host."""
    left, right, shift = pattern.left, pattern.right, frame.q_offset - frame.kv_offset
    banded, horizon = left is not None or right is not None, shift + frame.q_len
    intervals = [(start - frame.kv_offset, stop - frame.kv_offset) for start, stop in pattern.intervals]
    padding, first, end, whole = real

    if documents is not None:
        if may_flatten and whole and not intervals and not pattern.predicates:
            parts = [masks.chunks(size) for size, _ in pattern.chunks]
            return Layout(in_row(documents.seqs), (left, right), reduce(and_, parts) if parts else None, flat=True)
        intervals.append(own := _document_intervals(documents, frame))
    for size, origin in pattern.chunks:
        diagonal = torch.arange(shift, horizon, device=frame.device)
        start = diagonal - (diagonal - (origin - frame.kv_offset if documents is None else own[0])) % size
        intervals.append((start, start + size))

    seqs = keys = starts = window = None
    diagonal_at_end = set(end) == {horizon}
    if not first or (banded and any(first) and not diagonal_at_end):
        keys = None if padding is None else padding[:, None, None, :]
        diagonal_at_end = horizon == frame.kv_len
    elif any(first) or set(end) != {frame.kv_len}:
        # On the device, so that a compiled decoding step sees the same kind of value at each token.
        edges = torch.tensor([first, [b - a for a, b in zip(first, end)]], dtype=torch.int32, device=frame.device)
        starts = edges[0] if any(first) else None
        seqs = Sequences.from_padding(kv_starts=starts, kv_used=edges[1])

    parts = [masks.predicate(_on_stored(function, frame)) for function in pattern.predicates]
    for interval in intervals:
        start, stop = (edge if starts is None else edge - starts[:, None] for edge in interval)
        parts.append(masks.intervals(start, stop))
    if banded and diagonal_at_end:
        window = left, right
    elif banded:
        left, right = None if left is None else left - shift, None if right is None else right + shift
        parts.append(masks.band(left, right, align="top_left"))
    return Layout(seqs, window, reduce(and_, parts) if parts else None, keys)


def _document_intervals(documents: Documents, frame: Frame) -> tuple[Tensor, Tensor]:
    q_offsets, kv_offsets = (offsets.to(frame.device, torch.int64) for offsets in documents[1:])
    tokens = torch.arange(frame.batch * frame.q_len, device=frame.device).view(frame.batch, frame.q_len)
    after = torch.searchsorted(q_offsets, tokens, right=True)
    row_start = torch.arange(frame.batch, device=frame.device)[:, None] * frame.kv_len
    return kv_offsets[after - 1] - row_start, kv_offsets[after.clamp(max=len(kv_offsets) - 1)] - row_start


def _on_stored(function: MaskFunction, frame: Frame) -> MaskFunction:
    """transformers' functions take positions, are the same for all heads, and may be written for one score only."""

    def predicate(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        from transformers.masking_utils import TransformGetItemToIndex

        indices = (batch, head.new_zeros(()), row + frame.q_offset, column + frame.kv_offset)
        grid = torch.broadcast_tensors(*(index.to(frame.device) for index in indices))
        with TransformGetItemToIndex():
            kept = torch.vmap(function)(*(index.flatten() for index in grid))
        return kept.view(grid[0].shape).to(row.device)

    return predicate
