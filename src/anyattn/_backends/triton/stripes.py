"""Cuts a call into stripes of query rows, if its tile lists would not fit the scratch cap."""

from __future__ import annotations

from collections.abc import Iterator

from ..._call import Call, Term
from .. import scratch

_SMALLEST_TILE = 32 * 64


def stripes(call: Call) -> Iterator[tuple[slice, Call]]:
    """Yields ranges of rows, each with the call for those rows."""
    (batch, rows, heads, _), columns, room = call.q.shape, call.columns, scratch.cap(call.q.device) // 2
    if not call.terms:
        yield slice(0, rows), call
        return
    # Two lists of int32 entries, for each head if a mask has heads.
    row_bytes = batch * (heads if call.predicates or any(mask.tensors[0].shape[1] > 1 for mask in call.masks) else 1)
    row_bytes = row_bytes * columns * 8 // _SMALLEST_TILE
    step = max(1, room // max(1, row_bytes))
    if step >= rows:
        yield slice(0, rows), call
        return
    step = step if step < 256 else step // 128 * 128
    for first in range(0, rows, step):
        end = min(first + step, rows)
        terms = [_rows_of(term, first, end) if term.kind == "tensor" else term for term in call.terms]
        bias = call.bias if call.bias is None or call.bias.shape[2] == 1 else call.bias[:, :, first:end]
        yield slice(first, end), call._replace(q=call.q[:, first:end], bias=bias, terms=tuple(terms))


def _rows_of(mask: Term, first: int, end: int) -> Term:
    (tensor,), (block, _) = mask.tensors, mask.numbers
    return mask if tensor.shape[2] == 1 else mask._replace(tensors=(tensor[:, :, first // block : -(-end // block)],))
