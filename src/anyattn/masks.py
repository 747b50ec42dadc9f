"""Masks as values. They compose with `&`, with each other and with bool tensors, and none is ever made dense.

Below, query `i` and key `j` are counted inside their sequence, and a query's position `p` is `i + kv_len - q_len`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ._features.arguments import integer, integer_tensor
from ._features.tracing import untraced_on_old_torch
from ._features.visibility import Interval, Mask, Rows
from ._problem import UNLIMITED, Band, Keep, Predicate

__all__ = ["Mask", "band", "blocks", "chunks", "intervals", "predicate", "prefix", "spans"]

_FARTHEST = 1 << 60  # of a chunk's offset: sums of such numbers fit int64


@untraced_on_old_torch
def band(left: int | None = None, right: int | None = None, *, align: str = "bottom_right") -> Mask:
    """Keep keys `p - left <= j <= p + right`; with `align="top_left"`, `i - left <= j <= i + right`.

    `None` is unlimited. An edge may be negative, which moves the band off the diagonal.
    """
    low = -UNLIMITED if left is None else -_extent("left", left)
    high = UNLIMITED if right is None else _extent("right", right)
    if align == "bottom_right":
        return Mask(Band(bottom_low=low, bottom_high=high))
    if align == "top_left":
        return Mask(Band(top_low=low, top_high=high))
    raise ValueError(f"align is {align!r}; it must be 'bottom_right' or 'top_left'")


@untraced_on_old_torch
def prefix(length: int | Tensor) -> Mask:
    """A prefix language model: keep `j <= p`, and also `j < length`, which is one number or one a sequence."""
    length = integer_tensor("length", length, 1) if isinstance(length, Tensor) else _extent("length", length, 0)
    return Mask(intervals=(Interval(_prefix, length),))


@untraced_on_old_torch
def chunks(size: int, *, offset: int | Tensor = 0) -> Mask:
    """Keep the keys of the query's own chunk: `(j + offset) // size == (p + offset) // size`. It is not causal.

    `offset`, one number or one a sequence, counts the keys that a cache has dropped.
    """
    size = min(integer("size", size, 1), 2 * _FARTHEST)
    if isinstance(offset, Tensor):
        offset = integer_tensor("offset", offset, 1)
    elif not -_FARTHEST <= (offset := integer("offset", offset)) <= _FARTHEST:
        raise ValueError(f"offset is {offset}; it must be at most {_FARTHEST} in size")
    return Mask(intervals=(Interval(_chunks, size, offset),))


@untraced_on_old_torch
def spans(ids: Tensor, *, left: int | None = None) -> Mask:
    """Causal, looking back `left` keys at most, except that the tokens of one span all see each other.

    `ids` labels the stored keys: `[batch or 1, kv_len]` or `[kv_len]`. A span is a run of one id that is not negative.
    """
    ids = integer_tensor("ids", ids, 1, 2)
    reach = UNLIMITED if left is None else _extent("left", left, 0)
    return Mask(intervals=(Interval(_spans, ids, reach),))


@untraced_on_old_torch
def intervals(start: Tensor, stop: Tensor) -> Mask:
    """Keep `start <= j < stop`, given for each stored query: `[batch or 1, q_len]` or `[q_len]`."""
    start, stop = integer_tensor("start", start, 1, 2), integer_tensor("stop", stop, 1, 2)
    return Mask(intervals=(Interval(_intervals, start, stop),))


@untraced_on_old_torch
def blocks(layout: Tensor, size: int | tuple[int, int]) -> Mask:
    """Block-sparse: bool `layout` broadcasts to `[batch, heads, query blocks, key blocks]` over the stored tokens."""
    if not isinstance(layout, Tensor) or layout.dtype != torch.bool:
        raise TypeError(f"layout is {getattr(layout, 'dtype', type(layout).__name__)}; it must be a bool tensor")
    block_q, block_kv = size if isinstance(size, (tuple, list)) and len(size) == 2 else (size, size)
    return Mask(keeps=(Keep(layout, _extent("size", block_q, 1), _extent("size", block_kv, 1)),))


@untraced_on_old_torch
def predicate(function: Predicate) -> Mask:
    """Keep the scores where `function(batch, head, row, column)` is true.

    It is called block by block, with int64 index tensors of the stored tokens that broadcast against each other.
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}; it must be callable")
    return Mask(predicates=(function,))


def _extent(name: str, value: object, least: int | None = None) -> int:
    """A number of tokens. All those that no sequence can reach mean the same."""
    return max(-UNLIMITED, min(integer(name, value, least), UNLIMITED))


def _prefix(rows: Rows, length: int | Tensor) -> tuple[Tensor, Tensor]:
    return torch.zeros_like(rows.local), torch.maximum(rows.position + 1, _each("prefix length", length, rows))


def _chunks(rows: Rows, size: int, offset: int | Tensor) -> tuple[Tensor, Tensor]:
    start = rows.position - (rows.position + _each("chunk offset", offset, rows)) % size
    return start, start + size


def _spans(rows: Rows, ids: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    labels = ids.to(rows.local.device)
    labels = labels[None] if labels.dim() == 1 else labels
    if labels.shape[1] != rows.columns or labels.shape[0] not in (1, rows.local.shape[0], rows.sequences):
        raise ValueError(f"spans: ids has shape {tuple(ids.shape)}; it needs one entry a key, {rows.columns} a row")
    edge = (labels != labels.roll(1, 1)) | (labels < 0)
    runs = edge.cumsum(1)
    first, end = torch.searchsorted(runs, runs), torch.searchsorted(runs, runs, right=True)
    at = (rows.sequence % labels.shape[0], (rows.kv_start + rows.position).clamp(0, rows.columns - 1))
    stop = torch.where(rows.position < 0, 0, end[at] - rows.kv_start)
    return torch.minimum(rows.position - reach, first[at] - rows.kv_start), stop


def _intervals(rows: Rows, start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
    batch, size = rows.local.shape
    for name, edge in (("start", start), ("stop", stop)):
        if edge.shape[-1] != size or (edge.dim() == 2 and edge.shape[0] not in (1, batch)):
            raise ValueError(f"intervals: {name} has shape {tuple(edge.shape)}; it must fit {(batch, size)}")
    return start.to(rows.local.device), stop.to(rows.local.device)


def _each(name: str, value: int | Tensor, rows: Rows) -> Tensor:
    """A number, or one a sequence, for each query."""
    if not isinstance(value, Tensor):
        return torch.full_like(rows.local, value)
    if value.shape[0] != rows.sequences:
        raise ValueError(f"the {name} has {value.shape[0]} entries; it needs one a sequence, {rows.sequences}")
    return value.to(rows.local.device)[rows.sequence]
