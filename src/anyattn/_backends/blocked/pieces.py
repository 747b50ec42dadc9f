"""Cuts a call into pieces, and sorts small pieces into batches. Everything here is integers on the host.

A piece is a run of one sequence's queries with the keys that they see. Usually it is the whole sequence. Under a narrow
window a sequence is cut into many. Running a piece costs dozens of PyTorch operations whatever its size, so small ones
are padded to one shape and run together.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..._call import UNLIMITED, Band, Call
from ..._features.lengths import read_call
from .. import scratch


class Piece(NamedTuple):
    """Its query i sees its keys `i + low` to `i + high`."""

    sequence: int
    row: int  # where its first query is stored
    column: int
    rows: int
    columns: int
    low: int
    high: int
    repeats: int = 1  # it stands for so many, each `rows` tokens after the one before


class Batch(NamedTuple):
    """Pieces, with the shape and the band that cover them all."""

    pieces: list[Piece]
    members: int
    rows: int
    columns: int
    low: int
    high: int
    ragged: bool  # that band would show some query a key that is not its own

    def joined(self, other: Batch) -> Batch:
        rows, columns = max(self.rows, other.rows), max(self.columns, other.columns)
        low, high = min(self.low, other.low), max(self.high, other.high)
        ragged = any(
            part.ragged or (part.low, part.high) != (low, high) or part.columns < min(columns, part.rows + high)
            for part in (self, other)
        )
        return Batch(self.pieces + other.pieces, self.members + other.members, rows, columns, low, high, ragged)


class _Costs(NamedTuple):
    """In multiply-adds of the products."""

    batch: int  # of the operations that run one
    copy: int  # of gathering one element
    least_rows: int  # of a piece of a window
    most_elements: int  # that a batch gathers


_CPU = _Costs(batch=1 << 23, copy=48, least_rows=32, most_elements=1 << 20)
_GPU = _Costs(batch=1 << 35, copy=400, least_rows=128, most_elements=1 << 30)


def batches(call: Call) -> Iterator[Batch]:
    """Every query of every sequence is in one of them."""
    costs = _CPU if call.q.is_cpu else _GPU
    heads, kv_heads, width = call.q.shape[2], call.k.shape[2], call.q.shape[3] + call.v.shape[3]
    most = min(costs.most_elements, scratch.cap(call.q.device) // (2 + 2 * call.q.element_size()))

    def elements(rows: int, columns: int) -> int:
        return (rows * heads + columns * kv_heads) * width

    def cost(batch: Batch) -> float:
        products = batch.rows * batch.columns * heads * width * (1.5 if batch.ragged else 1)
        return costs.batch + batch.members * (products + costs.copy * elements(batch.rows, batch.columns))

    window = call.band.width()
    step = max(costs.least_rows, 1 << window.bit_length() >> 2)
    step *= elements(step, step + window) <= most and not call.batch_invariant
    alike: dict[tuple[int, ...], list[Piece]] = defaultdict(list)
    largest = -1 if call.batch_invariant else min(costs.batch // costs.copy, most // 2)  # that is worth a copy

    @functools.cache
    def cut(q_len: int, kv_len: int) -> list[tuple[Piece, list[Piece] | None]]:
        """Each piece of such a sequence, and the list that collects those like it: within a factor of 1.41 in size."""
        found = []
        for piece in _pieces(call.band, q_len, kv_len, step):
            _, _, _, rows, columns, low, high, _ = piece
            kind = min(columns, 2), low, high, (columns * columns).bit_length(), (rows * rows).bit_length()
            found.append((piece, alike[kind] if piece.repeats * elements(rows, columns) <= largest else None))
        return found

    queries, keys = read_call(call)
    for n, (row, q_len, column, kv_len) in enumerate(zip(*queries, *keys)):
        for own, others in cut(q_len, kv_len):
            piece = Piece._make((n, row + own.row, column + own.column, *own[3:]))
            if others is None:  # a view, which leaves room for twice as much as a copy
                yield from _within(_batch([piece]), max(1, 2 * most // elements(piece.rows, piece.columns)))
            else:
                others.append(piece)
    merged: list[Batch] = []
    for key in sorted(alike):
        batch = _batch(alike[key])
        # Pieces with no key, and with one, have exact results that batching must not blur.
        both = merged[-1].joined(batch) if merged and min(merged[-1].columns, 2) == key[0] else None
        if both is not None and cost(both) < cost(merged[-1]) + cost(batch):
            merged[-1] = both
        else:
            merged.append(batch)
    for batch in merged:
        yield from _within(batch, max(1, most // elements(batch.rows, batch.columns)))


def _pieces(band: Band, q_len: int, kv_len: int, step: int) -> Iterator[Piece]:
    """Of a sequence stored at 0. The queries whose window lies inside it make pieces of `step`, unless that is 0."""
    low, high = band.limits(q_len, kv_len)
    whole, first = Piece(0, 0, 0, q_len, kv_len, low, high), max(0, -low)
    repeats = (min(q_len, kv_len - high) - first) // step if step and low <= high else 0
    if repeats < 2:
        first = repeats = 0
    if first > 0:
        yield _trimmed(whole, 0, first)
    if repeats:
        yield _trimmed(whole, first, first + step)._replace(repeats=repeats)
    if first + repeats * step < q_len:
        yield _trimmed(whole, first + repeats * step, q_len)


def _trimmed(whole: Piece, first: int, end: int) -> Piece:
    """Some of its queries, with only the keys that they see. An edge of the band that hides none is unlimited."""
    n, row, column, _, kv_len, low, high, _ = whole
    start = min(max(0, first + low), kv_len)
    rows, columns = end - first, max(0, min(kv_len, end + high) - start) if low <= high else 0
    low, high = low + first - start, high + first - start
    low, high = -UNLIMITED if low <= 1 - rows else low, UNLIMITED if high >= columns else high
    return Piece(n, row + first, column + start, rows, columns, low, high)


def _batch(pieces: list[Piece]) -> Batch:
    """Of pieces with one band."""
    _, _, _, rows, columns, (low, *_), (high, *_), repeats = zip(*pieces)
    widest = max(columns)
    ragged = any(own < widest and own < length + high for length, own in zip(rows, columns))
    return Batch(pieces, sum(repeats), max(rows), widest, low, high, ragged)


def _within(batch: Batch, most: int) -> Iterator[Batch]:
    """In parts of at most so many members."""
    if batch.members <= most:
        yield batch
        return
    pieces, members = [], 0
    for piece in batch.pieces:
        while piece.repeats:
            taken = min(piece.repeats, most - members)
            pieces.append(piece if taken == piece.repeats else piece._replace(repeats=taken))
            members += taken
            if members == most:
                yield batch._replace(pieces=pieces, members=members)
                pieces, members = [], 0
            if taken == piece.repeats:
                break
            moved = taken * piece.rows
            piece = piece._replace(row=piece.row + moved, column=piece.column + moved, repeats=piece.repeats - taken)
    if pieces:
        yield batch._replace(pieces=pieces, members=members)
