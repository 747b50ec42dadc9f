"""Cuts a call into stripes of query rows, if a predicate's mask or the tile lists would not fit the scratch cap."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator

import torch
from torch import Tensor

from ..._call import Call, Term
from ..._features.predicates import answers
from .. import scratch

_TEMPORARY_BYTES = 32  # an estimate of what a predicate allocates for each score while it runs
_SMALLEST_TILE = 32 * 64


def stripes(call: Call) -> Iterator[tuple[slice, Call]]:
    """Yields ranges of rows, each with the call for those rows. Its predicates are evaluated into a mask tensor."""
    (batch, rows, heads, _), columns, room = call.q.shape, call.columns, scratch.cap(call.q.device) // 2
    if not call.terms:
        yield slice(0, rows), call
        return
    # Two lists of int32 entries, for each head if a mask has heads.
    row_bytes = batch * (heads if call.predicates or any(mask.tensors[0].shape[1] > 1 for mask in call.masks) else 1)
    row_bytes = row_bytes * columns * 8 // _SMALLEST_TILE
    if call.predicates:
        shape = _evaluate(call, 0, 1, min(columns, 2)).shape[:2]
        row_bytes += shape.numel() * columns
    step = max(1, room // max(1, row_bytes))
    if step >= rows and not call.predicates:
        yield slice(0, rows), call
        return
    step = step if step < 256 else step // 128 * 128
    for first in range(0, rows, step):
        end = min(first + step, rows)
        terms = [*call.intervals, *(_rows_of(mask, first, end) for mask in call.masks)]
        if call.predicates:
            terms.append(Term("tensor", (_mask(call, first, end, shape, room),), (1, 1)))
        bias = call.bias if call.bias is None or call.bias.shape[2] == 1 else call.bias[:, :, first:end]
        yield slice(first, end), call._replace(q=call.q[:, first:end], bias=bias, terms=tuple(terms))


def _rows_of(mask: Term, first: int, end: int) -> Term:
    (tensor,), (block, _) = mask.tensors, mask.numbers
    return mask if tensor.shape[2] == 1 else mask._replace(tensors=(tensor[:, :, first // block : -(-end // block)],))


def _mask(call: Call, first: int, end: int, shape: torch.Size, room: int) -> Tensor:
    columns = call.columns
    mask = torch.empty((*shape, end - first, -(-columns // 16) * 16), dtype=torch.bool, device=call.q.device)
    step = max(1, room // (_TEMPORARY_BYTES * shape.numel() * columns))
    for row in range(first, end, step):
        stop = min(row + step, end)
        mask[:, :, row - first : stop - first, :columns] = _evaluate(call, row, stop, columns)
    return mask[..., :columns]


def _evaluate(call: Call, first: int, end: int, columns: int) -> Tensor:
    batch, _, heads, _ = call.q.shape
    ranges = ((0, batch), (0, heads), (first, end), (0, columns))
    indices = [
        torch.arange(*bounds, device=call.q.device).view([-1 if n == axis else 1 for n in range(4)])
        for axis, bounds in enumerate(ranges)
    ]
    return functools.reduce(operator.and_, (answers(term, *indices) for term in call.predicates))
