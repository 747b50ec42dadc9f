"""`Call` -> the records that kernels take."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _problem
from ..._features import dropout
from ..._problem import Call
from ..tape import Recorder
from .records import (
    LARGEST_TILE,
    QUAD,
    Alibi,
    Dropout,
    Grid,
    Operand,
    Output,
    Pages,
    Parameters,
    PerToken,
    Planes,
    SideLayout,
    Traits,
    VectorGrid,
)


class Job(NamedTuple):
    """A call, or a stripe of its rows, ready to launch."""

    call: Call
    params: Parameters
    traits: Traits
    recorder: Recorder


def prepare(call: Call, parts: int, origin: int, whole: int, recorder: Recorder) -> Job:
    """`call.q` holds the rows from `origin` of `whole`, and so do its bias and masks."""
    q, bias, alibi, scale = call.q, call.bias, call.alibi, call.scale
    _, rows, heads, _ = q.shape
    count, columns = call.sequences, call.columns
    unit = scale if call.softcap is None else call.softcap
    raw = parts == 0 and bias is None and 1e-10 < unit < 1e10
    drop = None
    if call.dropout > 0:
        drop = Dropout(call.seed, dropout.threshold(call.dropout), dropout.keep_scale(call.dropout))
    from_zero = call.kv_side.starts is None
    biases = None if bias is None else grid(bias, from_zero)
    keeps = tuple(grid(keep.tensor.view(torch.uint8), from_zero and keep.block_kv == 1) for keep in call.keeps)
    page_size = 0 if call.pages is None else call.k.shape[1]
    params = Parameters(
        _side(call.q_side, count, rows, origin, whole),
        _side(call.kv_side, count, columns, 0, columns),
        heads,
        heads // call.k.shape[2],
        *call.band,
        scale,
        unit if raw else 1.0,
        call.softcap,
        biases,
        None if alibi is None else Alibi(alibi, 0 if alibi.shape[0] == 1 else heads),
        call.sinks,
        call.intervals,
        keeps or None,
        drop,
    )
    traits = Traits(
        q.dtype,
        parts,
        (_side_kind(call.q_side), _side_kind(call.kv_side)),
        page_size,
        math.gcd(page_size, LARGEST_TILE) if from_zero else 1,
        raw,
        "" if biases is None else biases.layout,
        tuple(keep.layout for keep in keeps),
        tuple(keep[1:] for keep in call.keeps) if call.keeps else (),
        bool(keeps) and from_zero and call.q_side.starts is None and origin % LARGEST_TILE == 0,
        any(keep.head for keep in keeps),
        (
            None if bias is None else bias.dtype,
            call.softcap is None,
            alibi is None,
            call.sinks is None,
            call.intervals is None,
            drop is None,
        ),
    )
    return Job(call, params, traits, recorder)


def operand(x: Tensor, pages: Tensor | None = None) -> Operand:
    """A tensor whose rows cannot be read in 16-byte vectors is copied."""
    batch, row, head, feature = x.stride()
    count, size, heads, dim = x.shape
    if feature != 1 or not row or (batch | row | head | dim) & 7 or x.data_ptr() & 15:
        padded = x.new_zeros((count, size, heads, -(-dim // 8) * 8))
        padded[..., :dim] = x
        x, (batch, row, head, _) = padded, padded.stride()
    return Operand(
        x, batch, row, head, size, heads, None, None if pages is None else Pages(pages, pages.shape[1], count)
    )


def output(x: Tensor) -> Output:
    return Output(x, x.shape[1], x.shape[2])


def per_token(side: SideLayout, planes: int, heads: int, recorder: Recorder) -> PerToken:
    size = -(-side.slots(QUAD) // 2) * 2 * QUAD
    return PerToken(recorder.buffer((1 + planes * heads, size)), heads, size)


def planes(x: Tensor) -> Planes:
    return Planes(x, x.stride(0))


def _side(side: _problem.Side, count: int, size: int, origin: int, whole: int) -> SideLayout:
    if side.packed:
        return SideLayout(side.starts, None, side.used, count, size, origin, whole)
    return SideLayout(None, side.starts, side.used, count, size, origin, whole)


def _side_kind(side: _problem.Side) -> int:
    return side.packed + 2 * (side.starts is None) + 4 * (side.used is None)


def grid(x: Tensor, from_zero: bool) -> Grid | VectorGrid:
    batch, head, row, column = (0 if size == 1 else stride for size, stride in zip(x.shape, x.stride()))
    if from_zero and column == 1 and row and not (batch | head | row) & 7 and not x.data_ptr() & 15:
        # A row's last vector may reach past its end, but must not leave the storage.
        end = x.storage_offset() + sum((size - 1) * stride for size, stride in zip(x.shape, (batch, head, row)))
        if (end + -(-x.shape[3] // 8) * 8) * x.element_size() <= x.untyped_storage().nbytes():
            return VectorGrid(x, batch, head, row)
    return Grid(x, batch, head, row, column)
