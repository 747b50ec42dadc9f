"""A group as strips: a block of queries with all the keys that any of them sees, and what masks and biases it.

A strip holds whole rows, so a softmax needs no running statistics. Its size is bounded, down to one query a head.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._call import Term, stats_dtype
from ..._features import dropout, intervals
from ..._score.evaluate import evaluate, in_dtype
from ..._score.values import VARIABLES, Value
from ..sums import accumulate
from .groups import Group
from .places import Chosen, Place


class Chunk(NamedTuple):
    """Some members and heads of a group."""

    members: slice
    heads: slice
    kv_heads: slice


class Strip(NamedTuple):
    group: Group
    chunk: Chunk
    rows: slice  # like the columns, counted inside the group
    columns: slice | Tensor

    @property
    def queries(self) -> tuple[slice, slice, slice]:
        return self.chunk.members, self.chunk.heads, self.rows

    @property
    def keys(self) -> tuple[slice, slice, slice | Tensor]:
        return self.chunk.members, self.chunk.kv_heads, self.columns

    @property
    def is_whole(self) -> bool:
        """It is all of its group."""
        (members, heads, rows, _), columns = self.group.q.shape, self.group.k.shape[2]
        return isinstance(self.columns, slice) and (*self.queries, self.columns) == tuple(
            slice(0, size) for size in (members, heads, rows, columns)
        )

    def indices(self) -> tuple[Tensor, Tensor]:
        """i `[rows, 1]` and j `[columns]`."""
        return self._range(self.rows)[:, None], self._range(self.columns)

    def address(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The batch, head, row and column where each score is stored, at rank 4."""
        group, batch = self.group, self._numbers()[:, None, None, None]
        row, keys = self._stored(group.queries, self.rows), group.keys
        column = self._chosen(keys.stored) if type(keys) is Chosen else self._stored(keys, self.columns)[:, None, None]
        heads = self._range(self.chunk.heads)[None, :, None, None]
        return batch[:1] * 0 if group.call.q_packed else batch, heads, row[:, None, :, None], column

    def read(self, tensor: Tensor, block_q: int = 1, block_kv: int = 1) -> Tensor:
        """This strip of a tensor that broadcasts over the scores, or over blocks of them."""
        if isinstance(self.group.numbers, Tensor):
            return tensor[self._gathered(tensor.shape, block_q, block_kv)]
        tile = tensor[self._sliced(tensor.shape, block_q, block_kv)]
        if block_q == 1 or tile.shape[2] == 1:
            return tile
        blocks = self._stored(self.group.queries, self.rows)[0] // block_q
        return tile[:, :, blocks - blocks[0]]

    def add_to(self, total: Tensor, part: Tensor) -> None:
        """The converse of `read`, for a contiguous tensor such as the gradient of the bias."""
        if isinstance(self.group.numbers, Tensor):
            index: Any = sum(at * step for at, step in zip(self._gathered(total.shape), total.stride()))
            part = part.sum_to_size(index.shape)
            accumulate(total.view(-1), index.flatten(), part.flatten(), self.group.call.deterministic)
        else:
            shape = [1 if size == 1 else have for size, have in zip(total.shape, part.shape)]
            total[self._sliced(total.shape)] += part.sum_to_size(shape)

    def evaluate(self, roots: Sequence[Value], dtype: torch.dtype, **known: Any) -> list[Tensor]:
        """`known` has the scaled scores, and may have others in place of the call's bias and captured tensors."""
        call, address = self.group.call, functools.cache(self.address)

        def given(name: str) -> Any:
            if name in known:
                return known[name]
            if name in VARIABLES[:4]:
                return address()[VARIABLES.index(name)]
            if name in VARIABLES:
                return intervals.variable(name, self.group.rules.places, address()[0], address()[2])
            return in_dtype(self.read(call.bias), dtype) if name == "bias" and call.bias is not None else call.captured

        return evaluate(roots, given, dtype, call.q.device)

    def hidden_at_once(self) -> Tensor | None:
        """The same as `hidden`, as one tensor."""
        width, parts = len(self._range(self.columns)), []
        for columns, hidden in self.hidden() if width else ():
            first, end, _ = columns.indices(width)
            parts.append(hidden if end - first == width else torch.nn.functional.pad(hidden, (first, width - end)))
        return functools.reduce(operator.or_, parts) if parts else None

    def hidden(self) -> Iterator[tuple[slice, Tensor]]:
        """Ranges of the strip's columns, each with the scores to hide in it. Only a band's edges pay for it."""
        group, rows, columns = self.group, self.rows, self.columns
        low, high, parts = group.low, group.high, []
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
        if group.intervals is not None:
            edges, j = group.intervals[self.chunk.members, :, rows], self._range(columns)
            parts.append((j < edges[..., :1]) | (j >= edges[..., 1:]))
        if type(group.keys) is Chosen:
            parts.append(self._chosen(group.keys.filling))
        parts += [~self.read(mask.tensors[0], *mask.numbers) for mask in group.call.masks]
        if (visible := group.rules.visible) is not None:
            parts.append(~self.evaluate([visible], stats_dtype(group.q.dtype))[0])
        if parts:
            yield slice(None), functools.reduce(operator.or_, parts)

    def dropped(self) -> Tensor:
        call = self.group.call
        assert call.seed is not None
        return ~dropout.kept(call.seed, call.dropout, *self.address())

    def narrowed(self) -> Strip | None:
        """Without the keys that intervals or mask tensors hide from every query; None if that is all."""
        group, strip = self.group, self
        assert isinstance(self.columns, slice)
        start, stop = self.columns.start, self.columns.stop
        if group.intervals is not None and group.call.intervals:
            edges = group.intervals[self.chunk.members, :, self.rows]
            start, stop = max(start, int(edges[..., 0].min())), min(stop, int(edges[..., 1].max()))
            strip = self._replace(columns=slice(start, stop))
        if start >= stop:
            return None
        if not group.call.masks or isinstance(group.numbers, Tensor):
            return strip
        wanted = torch.ones(stop - start, dtype=torch.bool, device=group.q.device)
        for mask in group.call.masks:
            wanted &= strip._any_by_key(mask)
        seen = wanted.nonzero()[:, 0] + start
        if not len(seen):
            return None
        start, stop = int(seen[0]), int(seen[-1]) + 1
        # Gathering keys costs a copy, which must save a good part of the work.
        return self._replace(columns=seen if 4 * len(seen) < 3 * (stop - start) else slice(start, stop))

    def _any_by_key(self, mask: Term) -> Tensor:
        (tensor,) = mask.tensors
        return tensor[self._sliced(tensor.shape, *mask.numbers)].view(torch.uint8).amax((0, 1, 2)).bool()

    def _sliced(self, shape: torch.Size, block_q: int = 1, block_kv: int = 1) -> tuple[slice | Tensor, ...]:
        group: Any = self.group
        rows: Any = _moved(self.rows, group.queries.stored.start)
        columns = _moved(self.columns, group.keys.stored.start)
        index = (
            _moved(self.chunk.members, group.numbers.start),
            self.chunk.heads,
            slice(rows.start // block_q, (rows.stop - 1) // block_q + 1),
            columns if block_kv == 1 else self._range(columns) // block_kv,
        )
        return tuple(slice(None) if size == 1 else part for size, part in zip(shape, index))

    def _gathered(self, shape: torch.Size, block_q: int = 1, block_kv: int = 1) -> tuple[Tensor, ...]:
        batch, head, row, column = self.address()
        index, nowhere = (batch, head, row // block_q, column // block_kv), batch.new_zeros((1, 1, 1, 1))
        return tuple(nowhere if size == 1 else part for size, part in zip(shape, index))

    def _stored(self, place: Place, span: slice | Tensor) -> Tensor:
        """`[members or 1, length]`"""
        if isinstance(place.stored, Tensor):
            return place.stored[self.chunk.members][:, span]
        return self._range(_moved(span, place.stored.start))[None]

    def _chosen(self, tensor: Tensor) -> Tensor:
        """From `[members, kv_heads or 1, length]` to this strip's `[members, heads or 1, 1, columns]`."""
        part = tensor[self.chunk.members, :, None, self.columns]
        share = self.group.q.shape[1] // self.group.k.shape[1]
        return part if part.shape[1] == 1 else part[:, self.chunk.kv_heads].repeat_interleave(share, 1)

    def _numbers(self) -> Tensor:
        numbers, members = self.group.numbers, self.chunk.members
        return numbers[members] if isinstance(numbers, Tensor) else self._range(_moved(members, numbers.start))

    def _range(self, span: slice | Tensor) -> Tensor:
        return span if isinstance(span, Tensor) else torch.arange(span.start, span.stop, device=self.group.q.device)


def reach(group: Group, rows: int) -> int:
    """A bound on the keys in a strip of that many queries."""
    return max(1, min(group.k.shape[2], group.high - group.low + rows))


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
    q_len, kv_len, low, high = group.q.shape[2], group.k.shape[2], group.low, group.high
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
