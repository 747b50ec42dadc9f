"""A call as dense batches of equally long sequences. Padding ends here: nothing further in ever reads it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._features.sequences import extents
from ..._problem import Call

# A sequence with fewer scores than this costs less to copy into a batch than to run alone.
_GATHER_BELOW = 1 << 16


class Place(NamedTuple):
    """Where the tokens of a group lie in tensors `[batch, tokens, heads, ...]`."""

    where: tuple[slice, slice] | tuple[Tensor, Tensor]
    start: int | Tensor  # the row or column of each sequence's first token: one for all, or [members]

    def take(self, tensor: Tensor) -> Tensor:
        """`[members, heads, length, ...]`"""
        return tensor[self.where].transpose(1, 2)

    def put(self, tensor: Tensor, part: Tensor, add: bool = False) -> None:
        if isinstance(self.where[0], slice):
            self.take(tensor).copy_(part)
        else:
            tensor.index_put_(self.where, part.transpose(1, 2).to(tensor.dtype), accumulate=add)  # type: ignore[arg-type]


class Group(NamedTuple):
    call: Call
    numbers: range | Tensor  # of its sequences
    queries: Place
    keys: Place
    q: Tensor  # [members, heads, q_len, dim]
    k: Tensor
    v: Tensor

    def limits(self) -> tuple[int, int]:
        return self.call.band.limits(self.q.shape[2], self.k.shape[2])


class Given(NamedTuple):
    """A group's part of `Result` and `Upstream`, heads before rows."""

    out: Tensor
    stats: Tensor
    d_out: Tensor
    d_lse: Tensor | None
    partial: bool

    def delta(self) -> Tensor:
        delta = (self.out.to(self.stats.dtype) * self.d_out).sum(-1)
        return delta if self.d_lse is None else delta - self.d_lse


def groups(call: Call, whole: bool) -> Iterator[Group]:
    """Every sequence that has a query, once."""
    if whole:
        place = Place((slice(None), slice(None)), 0)
        q, k, v = call.q.transpose(1, 2), call.k.transpose(1, 2), call.v.transpose(1, 2)
        yield Group(call, range(q.shape[0]), place, place, q, k, v)
        return
    device = call.q.device
    q_starts, q_lens = extents(call.q_side, call.sequences, call.q.shape[1], device)
    kv_starts, kv_lens = extents(call.kv_side, call.sequences, call.columns, device)
    table = torch.stack((q_starts, kv_starts, q_lens, kv_lens), 1).tolist()
    alike = defaultdict(list)
    for number, (_, _, q_len, kv_len) in enumerate(table):
        if q_len:
            alike[q_len, kv_len].append(number)
    may_gather = call.bias is None and not call.keeps and call.pages is None and not call.batch_invariant
    for (q_len, kv_len), numbers in alike.items():
        if may_gather and len(numbers) > 2 and q_len * kv_len * call.q.shape[2] < _GATHER_BELOW:
            chosen = torch.tensor(numbers, device=device)
            queries = _gathered(call.q_side.packed, chosen, q_starts[chosen], q_len)
            yield _group(call, chosen, queries, _gathered(call.kv_side.packed, chosen, kv_starts[chosen], kv_len))
            continue
        for number in numbers:
            q_start, kv_start = table[number][:2]
            if call.pages is None:
                keys = _sliced(call.kv_side.packed, number, kv_start, kv_len)
            else:
                keys = _paged(call.pages[number], call.k, kv_start, kv_len)
            yield _group(call, range(number, number + 1), _sliced(call.q_side.packed, number, q_start, q_len), keys)


def _group(call: Call, numbers: range | Tensor, queries: Place, keys: Place) -> Group:
    return Group(call, numbers, queries, keys, queries.take(call.q), keys.take(call.k), keys.take(call.v))


def _sliced(packed: bool, number: int, start: int, length: int) -> Place:
    return Place((slice(0, 1) if packed else slice(number, number + 1), slice(start, start + length)), start)


def _gathered(packed: bool, numbers: Tensor, starts: Tensor, length: int) -> Place:
    batch = torch.zeros_like(numbers) if packed else numbers
    return Place((batch[:, None], starts[:, None] + torch.arange(length, device=starts.device)), starts)


def _paged(pages: Tensor, k: Tensor, start: int, length: int) -> Place:
    columns = torch.arange(start, start + length, device=k.device)[None]
    return Place((pages[columns // k.shape[1]].long().clamp(0, k.shape[0] - 1), columns % k.shape[1]), start)
