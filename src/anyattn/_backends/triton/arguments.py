"""Turns a `Call` into the records that the kernels take as arguments."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from ..._call import Call, Side
from ..._features import dropout
from ..._score.lowering import Lowered
from ..base import dtype_name
from ..tape import Recorder
from .expression import functions
from .records import (
    LARGEST_TILE,
    QUAD,
    Captured,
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
    """A call, or a range of its query rows (see `stripes.py`), ready to launch."""

    call: Call
    params: Parameters
    traits: Traits
    recorder: Recorder

    @property
    def is_masked(self) -> bool:
        """By more than a band and intervals, so that only lists can say which tiles are visible."""
        return self.params.masks is not None or self.traits.has_predicate


class Whole(NamedTuple):
    """What the stripes of a call share."""

    rows: int
    lowered: Lowered
    intervals: Tensor | None
    parts: int


def prepare(call: Call, origin: int, whole: Whole, recorder: Recorder) -> Job:
    """`call`'s q, bias and mask tensors may hold only some of the rows, from `origin` on."""
    q, bias, heads, terms, (rows, lowered, intervals, parts) = call.q, call.bias, call.q.shape[2], call.masks, whole
    code, given = lowered.code, [tuple(each) or None for each in (lowered.tensors, *lowered.numbers.values())]
    drop = None
    if call.dropout > 0:
        drop = Dropout(call.seed, dropout.threshold(call.dropout), dropout.keep_scale(call.dropout))
    from_zero = call.kv_starts is None
    biases = None if bias is None else grid(bias, from_zero)
    masks = tuple(grid(term.tensors[0], from_zero and term.numbers[1] == 1) for term in terms)
    page_size = 0 if call.pages is None else call.k.shape[1]
    params = Parameters(
        *sides(call, origin, rows),
        heads,
        heads // call.k.shape[2],
        *call.band,
        lowered.slope_factor,
        lowered.unit,
        Captured._make(given) if any(given) else None,
        biases,
        call.sinks,
        intervals,
        masks or None,
        drop,
    )
    traits = Traits(
        q.dtype,
        parts,
        functions(code),
        "" if call.k.dtype == q.dtype else dtype_name(call.k.dtype),
        page_size,
        math.gcd(page_size, LARGEST_TILE) if from_zero else 1,
        code.slope is not None,
        bool(code.dtypes),
        code.visible is not None,
        code.gain is not None,
        "" if biases is None else biases.layout,
        tuple(mask.layout for mask in masks),
        tuple(term.numbers for term in terms),
        bool(masks) and from_zero and call.q_starts is None and origin % LARGEST_TILE == 0,
        any(mask.head for mask in masks) or "head" in lowered.mask_variables,
    )
    return Job(call, params, traits, recorder)


def operand(x: Tensor, pages: Tensor | None = None) -> Operand:
    """A tensor whose rows cannot be read in vectors of 8 elements is copied."""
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


def sides(call: Call, origin: int, whole: int) -> tuple[SideLayout, SideLayout]:
    count, rows, columns = call.sequences, call.q.shape[1], call.columns
    return _side(call.q_side, count, rows, origin, whole), _side(call.kv_side, count, columns, 0, columns)


def _side(side: Side, count: int, size: int, origin: int, whole: int) -> SideLayout:
    if side.packed:
        return SideLayout(side.starts, None, side.used, count, size, origin, whole)
    return SideLayout(None, side.starts, side.used, count, size, origin, whole)


def grid(x: Tensor, from_zero: bool) -> Grid | VectorGrid:
    batch, head, row, column = (0 if size == 1 else stride for size, stride in zip(x.shape, x.stride()))
    if from_zero and column == 1 and row and not (batch | head | row) & 7 and not x.data_ptr() & 15:
        # A row's last vector may reach past its end, but must not leave the storage.
        end = x.storage_offset() + sum((size - 1) * stride for size, stride in zip(x.shape, (batch, head, row)))
        if (end + -(-x.shape[3] // 8) * 8) * x.element_size() <= x.untyped_storage().nbytes():
            return VectorGrid(x, batch, head, row)
    return Grid(x, batch, head, row, column)
