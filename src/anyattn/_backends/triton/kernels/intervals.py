"""Computes the interval of keys that each query sees under prefix, chunk, span and interval masks, in a launch each.

`_features/intervals.py` does the same in PyTorch operations, which would often take longer than the forward pass.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._call import Call
from ...tape import Recorder
from ..arguments import sides
from ..launch import launch
from ..records import Long, Pointer, SideLayout
from ..tile.sequence import Extent, clamp, extent, find_tile


class _Integers(NamedTuple):
    """[lines, entries] of any integer type. The stride of a single line is 0."""

    data: Pointer
    line: Long
    entry: Long


class _Term(NamedTuple):
    first: _Integers | None
    second: _Integers | None
    number: Long
    last_number: Long


class _Rule(NamedTuple):
    kind: str
    narrows: bool  # an earlier term has written the table
    block: int = 64
    warps: int = 4
    stages: int = 1


@triton.jit
def _read(x: _Integers, line: tl.tensor, entry: tl.tensor) -> tl.tensor:
    return tl.load(x.data + line.to(tl.int64) * x.line + entry.to(tl.int64) * x.entry).to(tl.int64)


@triton.jit
def _span_edge(
    ids: _Integers, n: tl.tensor, keys: Extent, position: tl.tensor, step: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    """How far the span of each position goes on, backwards (step -1) or forwards (step 1)."""
    found = tl.full((block,), 1 << 30, tl.int32)
    at = tl.min(position * step, 0)
    while tl.max(found, 0) == 1 << 30:
        j = (at + tl.arange(0, block)) * step
        here = _read(ids, n, keys.start + clamp(j, 0, keys.length - 1))
        beyond = _read(ids, n, keys.start + clamp(j + step, 0, keys.length - 1))
        ends = (here < 0) | (here != beyond) | (j + step < 0) | (j + step >= keys.length)
        distance = (j[None, :] - position[:, None]) * step
        found = tl.minimum(found, tl.min(tl.where(ends[None, :] & (distance >= 0), distance, 1 << 30), 1))
        at += block
    return found


@triton.jit
def find_intervals(table: tl.tensor, term: _Term, q: SideLayout, kv: SideLayout, spec: tl.constexpr) -> None:
    n, tile = find_tile(q, tl.program_id(0), spec.block)
    queries, keys = extent(q, n), extent(kv, n)
    if tile * spec.block < queries.length:
        i = tl.minimum(tile * spec.block + tl.arange(0, spec.block), queries.length - 1)
        position = (i + keys.length - queries.length).to(tl.int64)
        start = position * 0
        stop = position * 0
        if spec.kind == "intervals":
            start = _read(term.first, queries.batch, queries.start + i)
            stop = _read(term.second, queries.batch, queries.start + i)
        elif spec.kind == "spans":
            if keys.length > 0:
                inside = tl.maximum(position, 0).to(tl.int32)
                back = _span_edge(term.first, n, keys, inside, -1, spec.block)
                start = position - tl.maximum(back, term.number)
                stop = tl.where(position < 0, 0, position + _span_edge(term.first, n, keys, inside, 1, spec.block) + 1)
        else:
            own = term.last_number if term.first is None else _read(term.first, n * 0, n)
            if spec.kind == "prefix":
                stop = tl.maximum(position + 1, own)
            else:
                tl.static_assert(spec.kind == "chunks")
                start = position - ((position + own) % term.number + term.number) % term.number
                stop = start + term.number
        pair = table + (queries.batch.to(tl.int64) * q.size + queries.start + i) * 2
        real = tile * spec.block + tl.arange(0, spec.block) < queries.length
        if spec.narrows:
            start, stop = tl.maximum(start, tl.load(pair, mask=real)), tl.minimum(stop, tl.load(pair + 1, mask=real))
        tl.store(pair, clamp(start, 0, keys.length).to(tl.int32), mask=real)
        tl.store(pair + 1, clamp(stop, 0, keys.length).to(tl.int32), mask=real)


def run(call: Call, recorder: Recorder) -> Tensor | None:
    """int32 [batch, rows, 2]: a query sees only keys start <= j < stop of its sequence. Padding stays unwritten."""
    if not call.intervals:
        return None
    table, (q, kv) = recorder.buffer((*call.q.shape[:2], 2), torch.int32), sides(call, 0, call.q.shape[1])
    for n, (kind, tensors, numbers, _) in enumerate(call.intervals):
        given = [_Integers(x, x.stride(0) if x.dim() == 2 and len(x) > 1 else 0, x.stride(-1)) for x in tensors]
        first, second, *_ = (*given, None, None)
        term = _Term(first, second, *((numbers[0], numbers[-1]) if numbers else (0, 0)))
        rule = _Rule(kind, n > 0)
        launch(find_intervals, recorder, q.slots(rule.block), (rule,), table, term, q, kv)
    return table
