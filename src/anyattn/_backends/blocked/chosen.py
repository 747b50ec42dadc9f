"""The keys of a call with `masks.selected`, a block of queries at a time.

Each query becomes a member of its own, with one row and a copy of the keys that it sees. So the work follows the number
of keys chosen, and all that comes after treats such a block like any other group.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._call import Call, stats_dtype
from ..._features import intervals, lengths
from ..._features.selection import NO_KEY, is_listed, listed_columns
from ..._features.snapshots import is_capturing
from .. import scratch
from .places import Chosen, Place

_COPIES = 4  # of a block's keys and values: as stored, widened, their gradients, and a product on its way to those
_BYTES_AN_INDEX = 64
_CPU_BYTES_A_THREAD = 1 << 25  # larger blocks fall out of the cache


def blocks(call: Call, places: intervals.QueryPlaces) -> Iterator[tuple[Tensor, Place, Chosen]]:
    """The sequence of each query of a block, where the queries lie, and where their keys do."""
    if is_capturing(call.q.device):
        raise RuntimeError("a CUDA graph cannot hold masks.selected on the blocked backend, which reads the indices")
    queries, keys = lengths.read_call(call)
    used = lengths.in_use(call.q_side, call.sequences, call.q.shape[1], call.q.device).nonzero()
    start, stop = _in_reach(call, places)
    alone = call.batch_invariant
    for run in used.split(queries.lengths) if alone else [used]:
        step = _queries_a_block(call, NO_KEY if alone else max(keys.lengths))
        for first in range(0, len(run), step):
            batch, row = run[first : first + step].unbind(1)
            columns, *others = [listed_columns(term, places, batch, row) for term in call.selections]
            seen = (columns >= start[batch, row, None, None]) & (columns < stop[batch, row, None, None])
            for other in others:
                seen = seen & is_listed(columns, other)
            sequence = places.sequence[batch, row]
            own = Place((batch[:, None], row[:, None]), row[:, None])
            yield sequence, own, _stored(call, sequence, _distinct(torch.where(seen, columns, NO_KEY)))


def _in_reach(call: Call, places: intervals.QueryPlaces) -> tuple[Tensor, Tensor]:
    """The columns `start <= c < stop` that its sequence, the intervals and the band leave to each stored query."""
    (start, stop), band = intervals.seen_columns(call, places), call.band
    low = torch.maximum(places.index + band.top_low, places.position + band.bottom_low)
    high = torch.minimum(places.index + band.top_high, places.position + band.bottom_high)
    return torch.maximum(start, places.kv_start + low), torch.minimum(stop, places.kv_start + high + 1)


def _queries_a_block(call: Call, longest: int) -> int:
    (_, _, kv_heads, dim), device = call.k.shape, call.q.device
    counts = [term.tensors[0].shape[3] for term in call.selections]
    tokens = kv_heads * min(counts[0], longest) + call.q.shape[2]
    element = torch.finfo(stats_dtype(call.q.dtype)).bits // 8
    size = tokens * (dim + call.v.shape[3]) * element * _COPIES + kv_heads * sum(counts) * _BYTES_AN_INDEX
    room = scratch.cap(device) // 2  # the rest is for the scores
    return max(1, (min(room, _CPU_BYTES_A_THREAD * torch.get_num_threads()) if device.type == "cpu" else room) // size)


def _distinct(columns: Tensor) -> Tensor:
    """Each list in order and without repeats, cut to the length of the longest."""
    columns = columns.sort().values
    later = columns[..., 1:]
    if (repeats := (later == columns[..., :-1]) & (later != NO_KEY)).any():
        later.masked_fill_(repeats, NO_KEY)
        columns = columns.sort().values
    return columns[..., : int((columns != NO_KEY).sum(2).max())]


def _stored(call: Call, sequence: Tensor, columns: Tensor) -> Chosen:
    """A short list is filled up with its own first key, so that it holds no NaN but its own."""
    filling = columns == NO_KEY
    columns = torch.where(filling, columns[..., :1].masked_fill(filling[..., :1], 0), columns)
    line = sequence[:, None, None]
    if call.pages is None:
        return Chosen((line * 0 if call.kv_packed else line, columns), columns, filling)
    count, size = call.k.shape[:2]
    page = call.pages[line, columns // size].long().clamp_(0, count - 1)  # an empty list may name any page
    return Chosen((page, columns % size), columns, filling)
