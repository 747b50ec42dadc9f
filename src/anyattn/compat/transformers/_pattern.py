"""Reads a transformers `mask_function` as structure, so that no score is ever tested against a mask we understand.

transformers builds each mask from a few closures, which are recognised here by name. Any other function is kept whole,
as a predicate, which is slower and still right.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class Pattern(NamedTuple):
    """Query p sees key j when every part allows it. Both are positions in the whole text, cached or not."""

    left: int | None = None  # p - left <= j
    right: int | None = None  # j <= p + right
    intervals: tuple[tuple[Tensor, Tensor], ...] = ()  # start <= j < stop, each [batch or 1, q_len]
    chunks: tuple[tuple[int, Tensor], ...] = ()  # a size, and where each row starts counting: [batch, 1]
    documents: Tensor | None = None  # bool [batch, len]: the tokens that start one
    predicates: tuple[MaskFunction, ...] = ()

    def __and__(self, other: Pattern) -> Pattern:
        documents = self.documents if other.documents is None else other.documents
        if self.documents is not None and other.documents is not None:
            documents = self.documents | other.documents
        return Pattern(
            _tighter(self.left, other.left),
            _tighter(self.right, other.right),
            self.intervals + other.intervals,
            self.chunks + other.chunks,
            documents,
            self.predicates + other.predicates,
        )


class Queries(NamedTuple):
    first: int  # the position of the first one
    length: int
    device: torch.device
    position_ids: Tensor | None = None  # what a predicate sees as positions, when these restart in each document

    def positions(self) -> Tensor:
        return torch.arange(self.first, self.first + self.length, device=self.device)[None]


def read(function: Any, queries: Queries) -> Pattern:
    name, held = _closure(function)
    if name == "causal_mask_function":
        return Pattern(right=0)
    if name == "bidirectional_mask_function":
        return Pattern()
    if name == "sliding_window_overlay":
        return Pattern(left=held["sliding_window"] - 1)
    if name == "sliding_window_bidirectional_overlay":
        return Pattern(held["sliding_window"], held["sliding_window"])
    if name == "chunked_overlay":
        return Pattern(chunks=((held["chunk_size"], held["left_padding"][:, None]),))
    if name == "remap_positions_for_packed_sequence":
        return read(held["mask_function"], queries._replace(position_ids=held["position_ids"]))
    if name == "packed_sequence_mask_function":
        ids = held["packed_sequence_mask"]
        if (
            queries.first == 0
            and ids.shape[1] == queries.length
            and _in_runs(ids, torch.ones_like(ids, dtype=torch.bool))
        ):
            return Pattern(documents=_run_starts(ids))
    if name == "and_masks":
        pattern = Pattern()
        for part in held["mask_functions"]:
            pattern &= read(part, queries)
        return pattern
    if name == "or_masks" and len(held["mask_functions"]) == 2:
        base, overlay = held["mask_functions"]
        kind, spans = _closure(overlay)
        if kind == "blockwise_overlay":
            ids, pattern = spans["block_sequence_ids"], read(base, queries)
            if not (pattern.predicates or pattern.chunks) and _in_runs(ids, ids >= 0):
                return _with_spans(pattern, ids, queries)
    return Pattern(predicates=(_remapped(function, queries.position_ids),))


def runs(starts: Tensor) -> tuple[Tensor, Tensor]:
    """For each token, the first token of its run and the one after its last, from where the runs start."""
    number = starts.cumsum(-1)
    return torch.searchsorted(number, number), torch.searchsorted(number, number, right=True)


def _closure(function: Any) -> tuple[str, dict[str, Any]]:
    """The name of the transformers function that this is or that made it, and the variables it holds."""
    if getattr(function, "__module__", None) != "transformers.masking_utils" or not hasattr(function, "__code__"):
        return "", {}
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return function.__qualname__.partition(".")[0], dict(zip(function.__code__.co_freevars, cells))


def _with_spans(base: Pattern, ids: Tensor, queries: Queries) -> Pattern:
    """`base`, or else the same span. Both hold the query's own position, so their union is one interval."""
    own = slice(queries.first, queries.first + queries.length)
    if not (ids[:, own] >= 0).any():
        return base
    positions = queries.positions()
    start = torch.zeros_like(positions) if base.left is None else positions - base.left
    stop = (
        torch.full_like(positions, torch.iinfo(torch.int32).max) if base.right is None else positions + base.right + 1
    )
    for first, end in base.intervals + (() if base.documents is None else (runs(base.documents),)):
        start, stop = torch.maximum(start, first), torch.minimum(stop, end)
    first, end = runs(_run_starts(ids) | (ids < 0))
    return Pattern(intervals=((torch.minimum(start, first[:, own]), torch.maximum(stop, end[:, own])),))


def _run_starts(ids: Tensor) -> Tensor:
    return torch.nn.functional.pad(ids[:, 1:] != ids[:, :-1], (1, 0), value=True)


def _in_runs(ids: Tensor, counted: Tensor) -> bool:
    """Whether the counted tokens that share an id lie side by side."""
    ordered, order = ids.long().sort(-1)
    return bool((_run_starts(ids) & counted).sum() == (_run_starts(ordered) & counted.gather(1, order)).sum())


def _remapped(function: MaskFunction, position_ids: Tensor | None) -> MaskFunction:
    if position_ids is None:
        return function
    return lambda batch, head, query, key: function(batch, head, position_ids[batch, query], position_ids[batch, key])


def _tighter(one: int | None, other: int | None) -> int | None:
    return other if one is None else one if other is None else min(one, other)
