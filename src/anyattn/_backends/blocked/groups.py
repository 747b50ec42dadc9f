"""A call as dense batches. Padding ends here: nothing further in ever reads it.

A group of one piece, or of one repeated along a window, is a view of the operands. Any other is a copy, in which a
short member is filled up with its own last token. So it holds no NaN but its own. The filling's results are dropped.
"""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._call import Call
from ..._features import intervals
from ..._features.statistics import deltas
from . import chosen
from .pieces import Batch, Piece, batches
from .places import Place, Windows
from .rules import Rules


class Group(NamedTuple):
    """Query i of a member sees no keys but `i + low` to `i + high`."""

    call: Call
    rules: Rules
    numbers: slice | Tensor  # of its members' sequences
    queries: Place
    keys: Place
    q: Tensor  # [members, heads, rows, dim]
    k: Tensor
    v: Tensor
    low: int
    high: int
    intervals: Tensor | None  # [members, 1, rows, 2]: the keys start <= j < stop, where a query sees fewer than those


class Given(NamedTuple):
    """A group's part of `Result` and `Upstream`, heads before rows."""

    out: Tensor
    stats: Tensor
    d_out: Tensor
    d_lse: Tensor | None
    partial: bool

    def delta(self) -> Tensor:
        return deltas(self.out, self.d_out, self.d_lse, self.stats.dtype)


def is_one_group(call: Call) -> bool:
    """Whole batch rows, and no window that is narrow beside them."""
    plain = call.q_starts is call.q_used is call.kv_starts is call.kv_used is call.pages is None
    plain = plain and not call.batch_invariant and not call.selections
    return plain and (call.q.shape[1] < 256 or 3 * call.band.width() > call.k.shape[1])


def groups(call: Call) -> Iterator[Group]:
    table, rules = None, Rules(call)
    if call.selections:
        yield from _selected(call, rules) if call.sequences else ()
        return
    if call.intervals and call.columns and call.sequences:
        table = torch.stack(intervals.seen_columns(call, rules.places), -1)[:, :, None]
    if is_one_group(call):
        (members, rows, _, _), columns = call.q.shape, call.k.shape[1]
        numbers, by_row, by_column = slice(0, members), slice(0, rows), slice(0, columns)
        places = Place((numbers, by_row), by_row), Place((numbers, by_column), by_column)
        operands = call.q.transpose(1, 2), call.k.transpose(1, 2), call.v.transpose(1, 2)
        edges = None if table is None else table.transpose(1, 2)
        yield Group(call, rules, numbers, *places, *operands, *call.band.limits(rows, columns), edges)
        return
    for batch in batches(call):
        if batch.members == 1:
            yield _viewed(call, rules, batch.pieces[0], table)
        elif len(batch.pieces) == 1 and call.pages is None:
            yield _repeated(call, rules, batch.pieces[0], table)
        else:
            yield _gathered(call, rules, batch, table)


def _selected(call: Call, rules: Rules) -> Iterator[Group]:
    k, v = call.k, call.v
    latent = v.data_ptr() == k.data_ptr() and v.stride() == k.stride() and v.shape[3] <= k.shape[3]
    for numbers, queries, keys in chosen.blocks(call, rules.places):
        own = keys.take(k)
        operands = queries.take(call.q), own, own[..., : v.shape[3]] if latent else keys.take(v)
        yield Group(call, rules, numbers, queries, keys, *operands, 0, own.shape[2] - 1, None)


def _viewed(call: Call, rules: Rules, piece: Piece, table: Tensor | None) -> Group:
    numbers = slice(piece.sequence, piece.sequence + 1)
    rows, columns = slice(piece.row, piece.row + piece.rows), slice(piece.column, piece.column + piece.columns)
    queries = Place((slice(0, 1) if call.q_packed else numbers, rows), rows)
    keys = Place((slice(0, 1) if call.kv_packed else numbers, columns), columns)
    if call.pages is not None:
        stored = torch.arange(columns.start, columns.stop, device=call.q.device)[None]
        keys = Place(_in_pages(call.pages[numbers], stored, call.k.shape[1]), columns)
    edges = None if table is None else queries.take(table) - piece.column
    operands = queries.take(call.q), keys.take(call.k), keys.take(call.v)
    return Group(call, rules, numbers, queries, keys, *operands, piece.low, piece.high, edges)


def _repeated(call: Call, rules: Rules, piece: Piece, table: Tensor | None) -> Group:
    n, along = piece.sequence, (piece.rows, piece.repeats, call.q.device)
    queries = Windows(0 if call.q_packed else n, piece.row, piece.rows, *along)
    keys = Windows(0 if call.kv_packed else n, piece.column, piece.columns, *along)
    edges = None if table is None else queries.take(table) - keys.stored[:, :1, None, None]  # type: ignore[index]
    operands = queries.take(call.q), keys.take(call.k), keys.take(call.v)
    numbers = torch.full((piece.repeats,), n, device=call.q.device)
    return Group(call, rules, numbers, queries, keys, *operands, piece.low, piece.high, edges)


def _gathered(call: Call, rules: Rules, batch: Batch, table: Tensor | None) -> Group:
    own = _members(batch, call.q.device)
    _, row, column, rows, columns, *_ = zip(*batch.pieces)
    queries = _placed(own.sequence, own.row, own.rows, rows)
    if call.pages is None and (row, rows) == (column, columns):
        keys = queries
    else:
        keys = _placed(own.sequence, own.column, own.columns, columns)
    if call.pages is not None:
        keys.where = _in_pages(call.pages[own.sequence[:, 0]], keys.where[1], call.k.shape[1])
    edges = None
    if batch.ragged or table is not None:
        i = queries.stored - own.row
        start, stop = i + own.low, torch.minimum(i + own.high + 1, own.columns)
        if table is not None:
            first, end = (queries.take(table)[:, 0] - own.column[..., None]).unbind(-1)
            start, stop = torch.maximum(start, first), torch.minimum(stop, end)
        edges = torch.stack((start, stop), -1)[:, None]
    operands = queries.take(call.q), keys.take(call.k), keys.take(call.v)
    return Group(call, rules, own.sequence[:, 0], queries, keys, *operands, batch.low, batch.high, edges)


def _placed(sequence: Tensor, first: Tensor, length: Tensor, lengths: tuple[int, ...]) -> Place:
    """The tensors are `[members, 1]`. `lengths` are those of the pieces."""
    inside = torch.arange(max(lengths), device=first.device)
    if min(lengths) == max(lengths):
        return Place((sequence, stored := first + inside), stored)
    return Place((sequence, stored := first + inside.minimum(length - 1)), stored, inside < length)


def _members(batch: Batch, device: torch.device) -> Any:
    """A `Piece` whose fields are tensors `[members, 1]`."""
    numbers = array("q", itertools.chain.from_iterable(batch.pieces))
    table = torch.frombuffer(numbers, dtype=torch.int64).view(len(batch.pieces), -1)
    if batch.members > len(batch.pieces):
        repeats = table[:, -1]
        earlier = (repeats.cumsum(0) - repeats).repeat_interleave(repeats)
        table = table.repeat_interleave(repeats, 0)
        given: Any = Piece(*table.T)
        moved = (torch.arange(batch.members, device="cpu") - earlier) * given.rows
        given.row.add_(moved)
        given.column.add_(moved)
    return Piece(*table.to(device, non_blocking=device.type == "cuda").T[..., None])


def _in_pages(pages: Tensor, columns: Tensor, size: int) -> tuple[Tensor, Tensor]:
    return pages.gather(1, columns // size).long(), columns % size
