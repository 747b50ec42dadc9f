"""What the terms that leave each query one interval of keys mean, in plain PyTorch."""

from __future__ import annotations

from typing import Callable, NamedTuple

import torch
from torch import Tensor

from .._call import Call, Term
from .lengths import count_up_to, extents, owners


class QueryPlaces(NamedTuple):
    """Facts about each stored query, as int64 [batch, rows]. They mean nothing in padding."""

    sequence: Tensor
    index: Tensor  # type: ignore[assignment]  # inside its sequence
    position: Tensor  # the index of the key on its bottom-right diagonal
    kv_start: Tensor  # the column of its sequence's first key
    kv_len: Tensor


def places(call: Call) -> QueryPlaces:
    (batch, rows), device = call.q.shape[:2], call.q.device
    q_start, q_len = extents(call.q_side, call.sequences, rows, device)
    kv_start, kv_len = extents(call.kv_side, call.sequences, call.columns, device)
    stored = torch.arange(rows, device=device)
    if call.q_packed:
        sequence = owners(q_start, stored)[None]
    else:
        sequence = torch.arange(batch, device=device)[:, None].expand(batch, rows)
    index = stored - q_start[sequence]
    return QueryPlaces(sequence, index, index + (kv_len - q_len)[sequence], kv_start[sequence], kv_len[sequence])


def variable(name: str, queries: QueryPlaces, batch: Tensor, row: Tensor) -> Tensor:
    """One of the variables of an expression that describe a sequence, for the queries that are stored there."""
    if name == "q_start":
        return row - queries.index[batch, row]
    return (queries.position - queries.index if name == "diagonal" else getattr(queries, name))[batch, row]


def seen_columns(call: Call, queries: QueryPlaces) -> tuple[Tensor, Tensor]:
    """The stored columns `start <= c < stop` that each query's sequence and the call's intervals leave to it."""
    start, stop = torch.zeros_like(queries.index), queries.kv_len
    for term in [term for term in call.terms if term.kind in _RULES]:  # torch.compile follows no property before 2.11
        first, end = _RULES[term.kind](queries, term)
        start, stop = torch.maximum(start, first.long()), torch.minimum(stop, end.long())
    return torch.minimum(start, queries.kv_len) + queries.kv_start, stop.clamp(min=0) + queries.kv_start


def _prefix(queries: QueryPlaces, term: Term) -> tuple[Tensor, Tensor]:
    return torch.zeros_like(queries.index), torch.maximum(queries.position + 1, _last_number(queries, term))


def _chunks(queries: QueryPlaces, term: Term) -> tuple[Tensor, Tensor]:
    size = term.numbers[0]
    start = queries.position - (queries.position + _last_number(queries, term)) % size
    return start, start + size


def _spans(queries: QueryPlaces, term: Term) -> tuple[Tensor, Tensor]:
    (runs,), (reach,) = term.tensors, term.numbers
    at = (queries.sequence % runs.shape[0], (queries.kv_start + queries.position).clamp(0, runs.shape[1] - 1))
    first, end = (count_up_to(runs, limit)[at] - queries.kv_start for limit in (runs - 1, runs))
    return torch.minimum(queries.position - reach, first), end.masked_fill(queries.position < 0, 0)


def _last_number(queries: QueryPlaces, term: Term) -> Tensor:
    """For each query. A term may give one for each sequence in its place."""
    return (
        term.tensors[0].long()[queries.sequence] if term.tensors else torch.full_like(queries.index, term.numbers[-1])
    )


_RULES: dict[str, Callable[[QueryPlaces, Term], tuple[Tensor, ...]]] = {
    "prefix": _prefix,
    "chunks": _chunks,
    "spans": _spans,
    "intervals": lambda queries, term: term.tensors,
}
