"""Which tokens each rank holds. Everything here is integers on the host, and the same on every rank."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, Callable, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from .._features.sequences import Listed
from .._features.tracing import is_plainly_eager

LAYOUTS = ("contiguous", "zigzag")

_Function = TypeVar("_Function", bound=Callable[..., Any])


def remembered(function: _Function) -> _Function:
    """Caches a function of `Tokens` and numbers, which every layer calls alike.

    The cache is skipped under a tracer, where the result could hold fake tensors.
    """
    cached = functools.lru_cache(maxsize=16)(function)
    return cast(
        _Function, functools.wraps(function)(lambda *given: (cached if is_plainly_eager() else function)(*given))
    )


class Span(NamedTuple):
    start: int
    stop: int


class Run(NamedTuple):
    """Consecutive tokens of one sequence on one rank."""

    position: int  # of the first, inside its sequence
    stored: Span


class Tokens(NamedTuple):
    """The queries, or the keys, of all ranks."""

    layout: str
    ranks: int
    local: int  # tokens in a row of each rank
    sequences: tuple[Span, ...]  # in the whole row. Unpacked: one for each row of the batch, or one for all rows.
    offsets: tuple[int, ...] | None  # of the slots of packed sequences

    def whole(self) -> Tokens:
        """The same sequences, all on one rank."""
        return self._replace(layout="contiguous", ranks=1, local=self.local * self.ranks)

    def runs(self, rank: int) -> list[list[Run]]:
        """For each part of a rank (two with zigzag, else one), its run of each sequence.

        Batch rows with different padding are numbered as one long row.
        """
        parts: list[list[Run]] = [[] for _ in range(2 if self.layout == "zigzag" else 1)]
        slots = self._slots()
        for n, (start, stop) in enumerate(self.sequences):
            slot = slots[n + 1] if len(slots) > 1 else slots[0]
            stored = slot.start // self.ranks + (n * self.local if self.offsets is None else 0)
            for part, piece in zip(parts, self._pieces(slot, rank)):
                first = max(start, piece.start)
                at = stored + first - piece.start
                part.append(Run(first - start, Span(at, at + max(0, min(stop, piece.stop) - first))))
                stored += piece.stop - piece.start
        return parts

    def held(self, rank: int) -> list[Span]:
        """A rank's tokens in the whole row, in the order in which it stores them."""
        return [piece for slot in self._slots() for piece in self._pieces(slot, rank)]

    def _slots(self) -> list[Span]:
        """The spans that are each divided among the ranks.

        That is the whole row, or with packed zigzag each sequence and the unused tokens before and after them all.
        """
        inner = self.offsets if self.layout == "zigzag" and self.offsets is not None else ()
        edges = (0, *inner, self.local * self.ranks)
        return list(map(Span, edges, edges[1:]))

    def _pieces(self, slot: Span, rank: int) -> list[Span]:
        size = (slot.stop - slot.start) // self.ranks
        if self.layout == "contiguous":
            return [Span(slot.start + rank * size, slot.start + (rank + 1) * size)]
        # Only the tokens after the last packed sequence may have halves that differ.
        front, back = size // 2, size - size // 2
        return [
            Span(slot.start + rank * front, slot.start + (rank + 1) * front),
            Span(slot.stop - (rank + 1) * back, slot.stop - rank * back),
        ]


def united(spans: Iterable[Span]) -> list[Span]:
    """The same tokens as the fewest spans, in order."""
    found: list[Span] = []
    for span in sorted(span for span in spans if span.start < span.stop):
        if found and span.start <= found[-1].stop:
            found[-1] = Span(found[-1].start, max(found[-1].stop, span.stop))
        else:
            found.append(span)
    return found


def indices(spans: list[Span]) -> Tensor:
    """The tokens of the spans, one after another, on the CPU."""
    starts, stops = torch.tensor(spans, dtype=torch.int64, device="cpu").view(-1, 2).T
    lengths = stops - starts
    return torch.arange(int(lengths.sum()), device="cpu") + (stops - lengths.cumsum(0)).repeat_interleave(lengths)


class Pick:
    """A selection of tokens, in rising order, to read or write along a tensor's `dim`. A single range is a view."""

    def __init__(self, spans: Iterable[Span]) -> None:
        spans = united(spans)
        self.count = sum(span.stop - span.start for span in spans)
        self._start = spans[0].start if spans else 0
        self._index = Listed(indices(spans)) if len(spans) > 1 else None

    def take(self, tensor: Tensor, dim: int = 1) -> Tensor:
        if self._index is None:
            return tensor.narrow(dim, self._start, self.count)
        return tensor.index_select(dim, self._index.on(tensor.device))

    def put(self, tensor: Tensor, part: Tensor, dim: int = 1) -> None:
        if self._index is None:
            self.take(tensor, dim).copy_(part)  # free if `part` is that view
        else:
            tensor.index_copy_(dim, self._index.on(tensor.device), part)

    def add(self, tensor: Tensor, part: Tensor) -> None:
        self.put(tensor, self.take(tensor).add_(part))
