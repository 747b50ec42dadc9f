"""The constructors, with the checks of their arguments. `i`, `j` and `p` are as in the package's docstring."""

from __future__ import annotations

import torch
from torch import Tensor

from .._call import UNLIMITED, Band, Term
from .._features.arguments import integer, integer_tensor
from .._features.tracing import untraced_on_old_torch
from .._features.visibility import Mask
from .._score.functions import Predicate

_FARTHEST = 1 << 60  # of a chunk's offset: sums of such numbers fit int64


@untraced_on_old_torch
def band(left: int | None = None, right: int | None = None, *, align: str = "bottom_right") -> Mask:
    """Keep keys `p - left <= j <= p + right`; with `align="top_left"`, `i - left <= j <= i + right`.

    `None` is unlimited. An edge may be negative, which moves the band off the diagonal.
    """
    low = -UNLIMITED if left is None else -_extent("left", left)
    high = UNLIMITED if right is None else _extent("right", right)
    if align == "bottom_right":
        return Mask(Band(bottom_low=low, bottom_high=high))
    if align == "top_left":
        return Mask(Band(top_low=low, top_high=high))
    raise ValueError(f"align is {align!r}; it must be 'bottom_right' or 'top_left'")


@untraced_on_old_torch
def prefix(length: int | Tensor) -> Mask:
    """A prefix language model: keep `j <= p`, and also `j < length`, a number or one per sequence."""
    if isinstance(length, Tensor):
        return _of(Term("prefix", (integer_tensor("length", length, 1),), (0,)))
    return _of(Term("prefix", (), (_extent("length", length, 0),)))


@untraced_on_old_torch
def chunks(size: int, *, offset: int | Tensor = 0) -> Mask:
    """Keep the keys of the query's own chunk: `(j + offset) // size == (p + offset) // size`. It is not causal.

    `offset`, a number or one per sequence, counts the keys that a cache has dropped.
    """
    size = min(integer("size", size, 1), 2 * _FARTHEST)
    if isinstance(offset, Tensor):
        return _of(Term("chunks", (integer_tensor("offset", offset, 1),), (size, 0)))
    if not -_FARTHEST <= (offset := integer("offset", offset)) <= _FARTHEST:
        raise ValueError(f"offset is {offset}; it must be at most {_FARTHEST} in size")
    return _of(Term("chunks", (), (size, offset)))


@untraced_on_old_torch
def spans(ids: Tensor, *, left: int | None = None) -> Mask:
    """Causal, looking back `left` keys at most, except that the tokens of one span all see each other.

    `ids` labels the stored keys: `[batch or 1, kv_len]` or `[kv_len]`. A span is a run of one id that is not negative.
    """
    ids = integer_tensor("ids", ids, 1, 2)
    reach = UNLIMITED if left is None else _extent("left", left, 0)
    return _of(Term("spans", (ids,), (reach,)))


@untraced_on_old_torch
def intervals(start: Tensor, stop: Tensor) -> Mask:
    """Keep `start <= j < stop`, given for each stored query: `[batch or 1, q_len]` or `[q_len]`."""
    start, stop = integer_tensor("start", start, 1, 2), integer_tensor("stop", stop, 1, 2)
    return _of(Term("intervals", (start, stop)))


@untraced_on_old_torch
def blocks(layout: Tensor, size: int | tuple[int, int]) -> Mask:
    """Block-sparse: bool `layout` broadcasts to `[batch, heads, query blocks, key blocks]` over the stored tokens."""
    if not isinstance(layout, Tensor) or layout.dtype != torch.bool:
        raise TypeError(f"layout is {getattr(layout, 'dtype', type(layout).__name__)}; it must be a bool tensor")
    block_q, block_kv = size if isinstance(size, (tuple, list)) and len(size) == 2 else (size, size)
    return _of(Term("tensor", (layout,), (_extent("size", block_q, 1), _extent("size", block_kv, 1))))


@untraced_on_old_torch
def selected(indices: Tensor) -> Mask:
    """Keep the keys `j` that each stored query lists: integer `indices` is `[batch or 1, kv_heads or 1, q_len, k]`.

    A negative index hides, a repeat counts once, and an index past the sequence's keys raises. Work and memory grow
    with k, not with the number of keys. It combines with other masks by `&` only.
    """
    return _of(Term("selected", (integer_tensor("indices", indices, 4),)))


@untraced_on_old_torch
def predicate(function: Predicate) -> Mask:
    """Keep the scores where `function(batch, head, row, column)` is true.

    It gets int64 indices of stored tokens that broadcast against each other. Other variables that it reads are
    taken at each call of `attention`, and the backward pass uses those same values. To that end it is first called
    with symbolic arguments, so it must have no side effects.
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}; it must be callable")
    return _of(Term("predicate", (), (), function))


def _of(term: Term) -> Mask:
    return Mask(None, (term,))


def _extent(name: str, value: object, least: int | None = None) -> int:
    """Checks a number of tokens, and clamps it. Numbers beyond the longest possible sequence all mean the same."""
    return max(-UNLIMITED, min(integer(name, value, least), UNLIMITED))
