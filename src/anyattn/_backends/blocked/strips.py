"""A group as strips: a block of queries with all the keys that any of them sees, and what masks and biases it.

A strip holds whole rows, so a softmax needs no running statistics. Its size is bounded, down to one query a head.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._problem import Keep
from .groups import Group


class Chunk(NamedTuple):
    """Some members and heads of a group."""

    members: slice
    heads: slice
    kv_heads: slice


class Strip(NamedTuple):
    group: Group
    chunk: Chunk
    rows: slice  # like the columns, counted inside the sequence
    columns: slice | Tensor

    @property
    def queries(self) -> tuple[slice, slice, slice]:
        return self.chunk.members, self.chunk.heads, self.rows

    @property
    def keys(self) -> tuple[slice, slice, slice | Tensor]:
        return self.chunk.members, self.chunk.kv_heads, self.columns

    def indices(self) -> tuple[Tensor, Tensor]:
        """i `[rows, 1]` and j `[columns]`."""
        return self._range(self.rows)[:, None], self._range(self.columns)

    def address(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The batch, head, row and column where each score is stored, at rank 4."""
        group, (i, j) = self.group, self.indices()
        batch = self._numbers()[:, None, None, None]
        row, column = (
            index + (start if isinstance(start, int) else start[self.chunk.members, None, None, None])
            for index, start in ((i[None, None], group.queries.start), (j[None, None, None], group.keys.start))
        )
        heads = self._range(self.chunk.heads)[None, :, None, None]
        return batch[:1] * 0 if group.call.q_side.packed else batch, heads, row, column

    def within(self, shape: torch.Size, block_q: int = 1, block_kv: int = 1) -> tuple[slice | Tensor, ...]:
        """The index of this strip in a tensor that broadcasts over the scores, or over blocks of them."""
        group, members = self.group, self.chunk.members
        # Gathered groups have no bias and no mask tensors.
        assert isinstance(group.numbers, range)
        assert isinstance(group.queries.start, int) and isinstance(group.keys.start, int)
        numbers = group.numbers[members]
        rows, columns = _moved(self.rows, group.queries.start), _moved(self.columns, group.keys.start)
        assert isinstance(rows, slice)
        index = (
            slice(numbers.start, numbers.stop),
            self.chunk.heads,
            slice(rows.start // block_q, (rows.stop - 1) // block_q + 1),
            columns if block_kv == 1 else self._range(columns) // block_kv,
        )
        return tuple(slice(None) if size == 1 else part for size, part in zip(shape, index))

    def terms(self, dtype: torch.dtype) -> Iterator[Tensor]:
        """What is added to the scores."""
        call = self.group.call
        if call.bias is not None:
            bias = call.bias[self.within(call.bias.shape)]
            if bias.dtype == torch.float64 != dtype:  # a finite bias must stay finite
                bias = bias.where(bias.isinf(), bias.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max))
            yield bias.to(dtype)
        if call.alibi is not None:
            i, j = self.indices()
            slopes = call.alibi if call.alibi.shape[0] == 1 else call.alibi[self._numbers()]
            distance = (i + (self.group.k.shape[2] - self.group.q.shape[2]) - j).abs().to(dtype)
            yield -slopes[:, self.chunk.heads, None, None] * distance

    def hidden(self) -> Iterator[tuple[slice, Tensor]]:
        """Ranges of the strip's columns, each with the scores to hide in it. Only a band's edges pay for it."""
        call, rows, columns, (low, high) = self.group.call, self.rows, self.columns, self.group.limits()
        everywhere, parts = slice(None), []
        if isinstance(columns, Tensor):
            i, j = self.indices()
            parts.append((j < i + low) | (j > i + high))
        else:
            if (stop := min(columns.stop, rows.stop - 1 + low)) > columns.start:
                i, j = self._replace(columns=slice(columns.start, stop)).indices()
                yield slice(0, stop - columns.start), j < i + low
            if (start := max(columns.start, rows.start + high + 1)) < columns.stop:
                i, j = self._replace(columns=slice(start, columns.stop)).indices()
                yield slice(start - columns.start, None), j > i + high
        if call.intervals is not None:
            edges, j = self._intervals(call.intervals), self._range(columns)
            parts.append((j < edges[..., :1]) | (j >= edges[..., 1:]))
        parts += [~self._kept(keep) for keep in call.keeps]
        parts += [~predicate(*self.address()) for predicate in call.predicates]
        if parts:
            hidden = parts[0]
            for part in parts[1:]:
                hidden = hidden | part
            yield everywhere, hidden

    def narrowed(self) -> Strip | None:
        """Without the keys that intervals or mask tensors hide from every query; None if that is all."""
        call, strip = self.group.call, self
        assert isinstance(self.columns, slice)
        start, stop = self.columns.start, self.columns.stop
        if call.intervals is not None:
            edges = self._intervals(call.intervals)
            start, stop = max(start, int(edges[..., 0].min())), min(stop, int(edges[..., 1].max()))
            strip = self._replace(columns=slice(start, stop))
        if start >= stop:
            return None
        if not call.keeps:
            return strip
        wanted = torch.ones(stop - start, dtype=torch.bool, device=call.q.device)
        for keep in call.keeps:
            wanted &= keep.tensor[strip.within(keep.tensor.shape, *keep[1:])].view(torch.uint8).amax((0, 1, 2)).bool()
        seen = wanted.nonzero()[:, 0] + start
        if not len(seen):
            return None
        start, stop = int(seen[0]), int(seen[-1]) + 1
        # Gathering keys costs a copy, which must save a good part of the work.
        return self._replace(columns=seen if 4 * len(seen) < 3 * (stop - start) else slice(start, stop))

    def _kept(self, keep: Keep) -> Tensor:
        tile = keep.tensor[self.within(keep.tensor.shape, *keep[1:])]
        if keep.block_q == 1 or tile.shape[2] == 1:
            return tile
        blocks = (self._range(self.rows) + self.group.queries.start) // keep.block_q
        return tile[:, :, blocks - blocks[0]]

    def _intervals(self, table: Tensor) -> Tensor:
        return self.group.queries.take(table[:, :, None])[self.chunk.members, :, self.rows]

    def _numbers(self) -> Tensor:
        numbers = self.group.numbers[self.chunk.members]
        return numbers if isinstance(numbers, Tensor) else self._range(slice(numbers.start, numbers.stop))

    def _range(self, span: slice | Tensor) -> Tensor:
        return span if isinstance(span, Tensor) else torch.arange(span.start, span.stop, device=self.group.q.device)


def reach(group: Group, rows: int) -> int:
    """A bound on the keys in a strip of that many queries."""
    low, high = group.limits()
    return max(1, min(group.k.shape[2], high - low + rows))


def chunks(group: Group, members: int, kv_heads: int) -> Iterator[Chunk]:
    """The group in pieces of at most that many members and KV heads."""
    all_members, all_kv_heads = group.k.shape[:2]
    share = group.q.shape[1] // all_kv_heads
    for member in range(0, all_members, members):
        for head in range(0, all_kv_heads, kv_heads):
            end = min(head + kv_heads, all_kv_heads)
            yield Chunk(
                slice(member, min(member + members, all_members)), slice(head * share, end * share), slice(head, end)
            )


def strips(group: Group, chunk: Chunk, rows: int) -> Iterator[Strip]:
    """The strips of at most that many queries in which anything may be visible."""
    q_len, kv_len, (low, high) = group.q.shape[2], group.k.shape[2], group.limits()
    if low > high:
        return
    end = min(q_len, kv_len - low)
    for first in range(max(0, -high), end, rows):
        stop = min(first + rows, end)
        strip = Strip(group, chunk, slice(first, stop), slice(max(0, first + low), min(kv_len, stop + high))).narrowed()
        if strip is not None:
            yield strip


def _moved(span: slice | Tensor, by: int) -> slice | Tensor:
    return span + by if isinstance(span, Tensor) else slice(span.start + by, span.stop + by)
