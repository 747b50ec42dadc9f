"""The expressions of a call, which are worked out once and then evaluated for each strip."""

from __future__ import annotations

from functools import cached_property

from ..._call import Call
from ..._features import intervals
from ..._score import builtins
from ..._score.algebra import derivative, only_adds
from ..._score.programs import in_order, variable
from ..._score.values import Value


class Rules:
    def __init__(self, call: Call) -> None:
        self._call = call
        self.changes_scores = not (call.softcap is call.bias is call.alibi is call.score is call.k_scale is None)
        # For a function's intermediate results, which may be int64.
        self.bytes_a_score = 0 if call.score is None and not call.predicates else 32

    @cached_property
    def places(self) -> intervals.QueryPlaces:
        return intervals.places(self._call)

    @cached_property
    def visible(self) -> Value | None:
        """Of the predicates. Strips know the other masks, and skip what those hide."""
        return builtins.visible(self._call.predicates, builtins.Place()) if self._call.predicates else None

    @cached_property
    def score(self) -> Value:
        return builtins.score(self._call, variable("score"), builtins.Place())

    @cached_property
    def is_traced(self) -> bool:
        return self._call.score is None or isinstance(self._call.score.function, str)

    @cached_property
    def only_adds(self) -> bool:
        """The final score is `scale * q.k` plus a term that does not depend on that."""
        return not self.changes_scores or (self.is_traced and only_adds(self.score))

    @cached_property
    def slopes(self) -> list[tuple[Value, Value]]:
        """Each real input that the final score depends on, with the derivative by it."""
        inputs = [x for x in in_order([self.score]) if x.op in ("score", "bias", "learned")]
        return [(x, slope) for x in inputs if (slope := derivative(self.score, x)) is not None]
