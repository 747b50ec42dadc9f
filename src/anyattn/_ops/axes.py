"""Along which axes each tensor of a pass follows the batch and the heads, for splitting or joining calls."""

from __future__ import annotations

from typing import NamedTuple

from .._call import NAMED, Call


class Axes(NamedTuple):
    """A tensor that has size 1 on such an axis broadcasts."""

    batch: int | None = None
    heads: int | None = None


_FIELDS = list(Call._fields[:NAMED])

BY_ROLE = {
    **dict.fromkeys(("q", "k", "v", "out"), Axes(0, 2)),
    **dict.fromkeys(("bias", "alibi", "k_scale", "v_scale", "tensor", "selected"), Axes(0, 1)),
    **dict.fromkeys(("pages", "q_starts", "q_used", "kv_starts", "kv_used"), Axes(0)),
    **dict.fromkeys(("prefix", "chunks", "spans", "intervals"), Axes(0)),
    **dict.fromkeys(("seed", "predicate", "score", "captured"), Axes()),
    "stats": Axes(1, 2),
    "sinks": Axes(None, 0),
}


def roles(call: Call) -> list[str]:
    """Of the tensors that `split` gives: a field's name, or a term's kind."""
    return _FIELDS + [term.kind for term in (*call.terms, call.score) if term for _ in term.tensors]
