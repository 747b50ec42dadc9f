"""The built-in score steps and masks, as expressions. No kernel knows any of them by name."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Callable

from .._call import UNLIMITED, Band, Call, Term
from .programs import expression, variable
from .values import VARIABLES, Value, number, read


class Place:
    """Where a score lies. The first eight attributes are the `VARIABLES`."""

    def __init__(self, q: Any = None) -> None:
        self.variables: dict[str, Any] = {name: variable(name, q) for name in VARIABLES}
        self.batch, self.head, self.row, self.column = [self.variables[name] for name in VARIABLES[:4]]
        self.sequence, self.q_start, self.kv_start, self.diagonal = [self.variables[name] for name in VARIABLES[4:]]
        self.index = self.row - self.q_start  # of the query in its sequence
        self.position = self.index + self.diagonal  # of the key on the query's diagonal
        self.key = self.column - self.kv_start


def score(call: Call, scaled: Any, at: Place) -> Value:
    """The final score, from `scale * q.k`."""
    x = scaled if call.k_scale is None else scaled * _by_kv_head(call, call.k_scale, at)
    if call.softcap is not None:
        x = call.softcap * (x / call.softcap).tanh()
    if call.bias is not None:
        x = x + variable("bias")
    if call.alibi is not None:
        # Converting once a row and once a column is cheaper than once a score, and exact up to 2^24 tokens.
        x = x - read(call.alibi, at.sequence, at.head) * abs(at.position.float() - at.key.float())
    return x if call.score is None else expression(call.score, {**at.variables, "score": x})


def gain(call: Call, at: Place) -> Value | None:
    """What a row of the output is multiplied by, if anything. It depends on no key."""
    if call.v_scale is not None:
        return _by_kv_head(call, call.v_scale, at)
    return None if call.v_factor == 1 else number(call.v_factor)


def _by_kv_head(call: Call, scale: Any, at: Place) -> Value:
    return read(scale, at.sequence, 0 if scale.shape[1] == 1 else at.head // (call.q.shape[2] // scale.shape[1]))


def visible(terms: Iterable[Term], at: Place) -> Value | None:
    """Whether all the terms keep a score. None if there are none."""
    return all_of([MASKS[term.kind](term, at) for term in terms])


def in_band(band: Band, at: Place) -> Value | None:
    parts = []
    for low, high, own in ((band.top_low, band.top_high, at.index), (band.bottom_low, band.bottom_high, at.position)):
        if low > -UNLIMITED:
            parts.append(at.key >= own + low)
        if high < UNLIMITED:
            parts.append(at.key <= own + high)
    return all_of(parts)


def all_of(parts: list[Any]) -> Value | None:
    found = None
    for part in parts:
        found = part if found is None else found if part is None else found & part
    return found


def by_score(tensor: Any, at: Place, block_q: int = 1, block_kv: int = 1) -> Value:
    """A tensor of rank 4 with an element for each block of scores. Reading past a size of 1 broadcasts it."""
    row = 0 if tensor.shape[2] == 1 else at.row if block_q == 1 else at.row // block_q
    column = 0 if tensor.shape[3] == 1 else at.column if block_kv == 1 else at.column // block_kv
    return read(tensor, at.batch, at.head, row, column)


def _by_sequence(term: Term, at: Place) -> Any:
    """The term's last number, unless it has a tensor of them."""
    return read(term.tensors[0], at.sequence) if len(term.tensors) > 0 else term.numbers[-1]


def _prefix(term: Term, at: Place) -> Value:
    return (at.key <= at.position) | (at.key < _by_sequence(term, at))


def _chunks(term: Term, at: Place) -> Value:
    size = term.numbers[0]
    start = at.position - (at.position + _by_sequence(term, at)) % size
    return (start <= at.key) & (at.key < start + size)


def _spans(term: Term, at: Place) -> Value:
    own, other = [
        read(term.tensors[0], at.sequence, x, op="read_sorted") for x in (at.kv_start + at.position, at.column)
    ]
    behind = (at.key <= at.position) & (at.key >= at.position - term.numbers[0])
    return behind | ((own == other) & (at.position >= 0))


def _intervals(term: Term, at: Place) -> Value:
    start, stop = [read(tensor, at.batch, at.row) for tensor in term.tensors]
    return (start <= at.key) & (at.key < stop)


MASKS: dict[str, Callable[[Term, Place], Value]] = {
    "tensor": lambda term, at: by_score(term.tensors[0], at, *term.numbers),
    "prefix": _prefix,
    "chunks": _chunks,
    "spans": _spans,
    "intervals": _intervals,
    "predicate": lambda term, at: expression(term, at.variables),
}
