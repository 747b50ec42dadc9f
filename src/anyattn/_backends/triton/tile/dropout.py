"""Dropout in Triton. It must match `_features/dropout.py`: both hash the seed with a score's position."""

from __future__ import annotations

import triton
import triton.language as tl

from ...._features.dropout import MULTIPLIERS
from ..records import Dropout, Parameters
from .mask import Place
from .sequence import Sequence

_FIRST = tl.constexpr(MULTIPLIERS[0])
_SECOND = tl.constexpr(MULTIPLIERS[1])


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * _FIRST
    word = (word ^ (word >> 15)) * _SECOND
    return word ^ (word >> 16)


@triton.jit
def kept(dropout: Dropout, params: Parameters, seq: Sequence, at: Place) -> tl.tensor:
    batch = seq.q.batch.to(tl.uint32)
    head = at.head.to(tl.uint32)
    row = (params.q.origin + seq.q.start + at.i).to(tl.uint32)
    column = (seq.kv.start + at.j).to(tl.uint32)
    row_word = _mix(_mix(_mix(tl.load(dropout.seed).to(tl.uint32) + batch) + head) + row)
    column_word = _mix(_mix(_mix(tl.load(dropout.seed + 1).to(tl.uint32) + head) + batch) + column)
    # This is _mix(row_word ^ column_word), with its first step taken a row and a column at a time.
    word = ((row_word ^ (row_word >> 16)) ^ (column_word ^ (column_word >> 16))) * _FIRST
    word = (word ^ (word >> 15)) * _SECOND
    return ((word ^ (word >> 16)) >> 8).to(tl.int32) >= dropout.threshold
