"""`Mask`, the value behind `anyattn.masks`, and how its per-query key intervals are worked out."""

from __future__ import annotations

from typing import Callable, NamedTuple

import torch
from torch import Tensor
from torch.cuda import current_stream, is_current_stream_capturing

from .._problem import UNLIMITED, Band, Keep, Predicate, Side
from .sequences import extents, owners
from .tracing import is_compiling, untraced_on_old_torch


class Rows(NamedTuple):
    """Facts about each stored query, as int64 [batch, rows]. They mean nothing in padding."""

    sequence: Tensor
    local: Tensor  # its index inside its sequence
    position: Tensor  # the index of the key on its bottom-right diagonal
    kv_start: Tensor  # the column of its sequence's first key
    sequences: int
    columns: int


class Interval:
    """`function(rows, *arguments)` gives each query the keys start <= j < stop of its sequence."""

    def __init__(self, function: Callable[..., tuple[Tensor, Tensor]], *arguments: object) -> None:
        self._function, self._arguments = function, arguments
        self.sources = [argument for argument in arguments if isinstance(argument, Tensor)]
        # The last table that began with this interval: its key, the objects whose ids are in the key, and itself.
        self.last: tuple[object, object, Tensor] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """A copy leaves the last table behind: the ids in its key would name other objects."""
        return Interval, (self._function, *self._arguments)

    def edges(self, rows: Rows) -> tuple[Tensor, Tensor]:
        return self._function(rows, *self._arguments)


class Mask:
    """Which keys each query sees. Make one with `anyattn.masks`, and intersect masks and bool tensors with `&`."""

    def __init__(
        self,
        band: Band | None = None,
        intervals: tuple[Interval, ...] = (),
        keeps: tuple[Keep, ...] = (),
        predicates: tuple[Predicate, ...] = (),
    ) -> None:
        """Private: use the functions of `anyattn.masks`."""
        self._band = Band() if band is None else band
        self._intervals, self._keeps, self._predicates = intervals, keeps, predicates

    @untraced_on_old_torch
    def __and__(self, other: Mask | Tensor) -> Mask:
        other = as_mask(other)
        return Mask(
            self._band.intersect(other._band),
            self._intervals + other._intervals,
            self._keeps + other._keeps,
            self._predicates + other._predicates,
        )

    __rand__ = __and__

    def __bool__(self) -> bool:
        """`first and second` would silently drop the first."""
        raise TypeError("a mask has no truth value; intersect masks with &, and test for one with `is None`")


def as_mask(mask: Mask | Tensor) -> Mask:
    if isinstance(mask, Mask):
        return mask
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask is a {type(mask).__name__}; it must be a value from anyattn.masks or a bool tensor")
    if mask.dtype != torch.bool:
        raise TypeError(f"mask has dtype {mask.dtype}; it must be bool (True keeps). Pass additive masks as bias")
    return Mask(keeps=(Keep(mask, 1, 1),))


def interval_table(
    intervals: tuple[Interval, ...], q: Tensor, q_side: Side, kv_side: Side, count: int, columns: int
) -> Tensor:
    """The intersection of the intervals, as `Call.intervals`. It takes dozens of launches, so layers share it."""
    layout = q, q_side, kv_side, count, columns
    if is_compiling() or torch._C._len_torch_dispatch_stack():
        return _table(intervals, _rows(*layout))
    (_, packed, *q_tensors), (_, kv_packed, *kv_tensors) = q_side, kv_side
    tensors = [*q_tensors, *kv_tensors, *(source for interval in intervals for source in interval.sources)]
    # Edits of an inference tensor leave no trace, and a graph must redo the work at each replay.
    if any(t is not None and t.is_inference() for t in tensors) or (q.is_cuda and is_current_stream_capturing()):
        return _table(intervals, _rows(*layout))
    key = (
        (q.shape[:2], columns, packed, kv_packed, torch.is_inference_mode_enabled(), intervals[1:]),
        current_stream(q.device).cuda_stream if q.is_cuda else None,
        q.device,
        [None if tensor is None else (id(tensor), tensor._version) for tensor in tensors],
    )
    last = intervals[0].last
    if last is None or last[0] != key:
        last = intervals[0].last = key, tensors, _table(intervals, _rows(*layout))
    return last[2]


def _table(intervals: tuple[Interval, ...], rows: Rows) -> Tensor:
    start, stop = torch.zeros_like(rows.local), torch.full_like(rows.local, UNLIMITED)
    for interval in intervals:
        first, end = interval.edges(rows)
        start, stop = torch.maximum(start, first), torch.minimum(stop, end)
    return torch.stack((start, stop), dim=-1).clamp(0, rows.columns).int()


def _rows(q: Tensor, q_side: Side, kv_side: Side, count: int, columns: int) -> Rows:
    (batch, size), device = q.shape[:2], q.device
    q_start, q_len = extents(q_side, count, size, device)
    kv_start, kv_len = extents(kv_side, count, columns, device)
    stored = torch.arange(size, device=device)
    if q_side.packed:
        sequence = owners(q_start, stored)[None]
    else:
        sequence = torch.arange(batch, device=device)[:, None].expand(batch, size)
    index = stored - q_start[sequence]
    return Rows(sequence, index, index + (kv_len - q_len)[sequence], kv_start[sequence], count, columns)
