"""How keys and values reach the queries that stay on this rank, and how their gradients return to their owner."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Callable, Protocol

from torch import Tensor

from .._call import Band, stats_dtype
from ._link import Arrival, Link
from ._order import joined, parted
from ._schedule import Block, Step, gathered_blocks, ring_steps
from ._tokens import Tokens

# (blocks, k, v, dk, dv): runs the blocks' backward passes on k and v, and adds to dk and dv.
Differentiate = Callable[["list[Block]", Tensor, Tensor, Tensor, Tensor], None]


class Route(Protocol):
    def visit(self, k: Tensor, v: Tensor) -> Iterator[tuple[list[Block], Tensor, Tensor]]:
        """Yields blocks with the k and v that they index, until this rank's queries have met every key they see."""

    def gradients(self, k: Tensor, v: Tensor, differentiate: Differentiate) -> tuple[Tensor, Tensor]:
        """Visits the same blocks. Returns dk and dv of this rank's keys, summed over all ranks' queries."""


class Ring:
    """At each step, every rank sends its keys the same distance round the ring while it computes the previous step.

    Keys go straight from their owner, so a rank that does not need them never sees them. Their gradients return the
    same way and are summed once, in float32. All ranks post their transfers in one order, as NCCL needs.
    """

    def __init__(self, link: Link, q: Tokens, kv: Tokens, band: Band) -> None:
        self._link, self.steps = link, ring_steps(q, kv, band, link.rank)

    def visit(self, k: Tensor, v: Tensor) -> Iterator[tuple[list[Block], Tensor, Tensor]]:
        at_hand = [k, v]
        for step, coming in zip(self.steps, self.steps[1:]):
            sent = [coming.sent.take(k), coming.sent.take(v)]
            arrival = self._link.swap(sent, coming.target, coming.received, coming.source, tag=0)
            yield step.blocks, at_hand[0], at_hand[1]
            at_hand = arrival()
        yield self.steps[-1].blocks, at_hand[0], at_hand[1]

    def gradients(self, k: Tensor, v: Tensor, differentiate: Differentiate) -> tuple[Tensor, Tensor]:
        dk, dv = _zeros(k), _zeros(v)
        returning: list[tuple[Step, Arrival]] = []

        def collect() -> None:
            while returning:
                step, arrival = returning.pop()
                for total, part in zip((dk, dv), arrival()):
                    step.sent.add(total, part)

        for step, (blocks, their_k, their_v) in zip(self.steps, self.visit(k, v)):
            if step is self.steps[0]:
                differentiate(blocks, k, v, dk, dv)
                continue
            theirs = _zeros(their_k), _zeros(their_v)
            differentiate(blocks, their_k, their_v, *theirs)
            collect()
            sent = [gradient.to(k.dtype) for gradient in theirs]
            returning.append((step, self._link.swap(sent, step.source, step.sent.count, step.target, tag=1)))
        collect()
        return dk.to(k.dtype), dv.to(k.dtype)


class AllGather:
    """Every rank holds all keys during a pass. The backward gathers them again, so no layer keeps them."""

    def __init__(self, link: Link, q: Tokens, kv: Tokens, band: Band) -> None:
        self._link, self._tokens, self._blocks = link, kv, gathered_blocks(q, kv, band, link.rank)
        self._rows = len(kv.sequences) if kv.offsets is None else 1  # batch rows that were joined into one

    def visit(self, k: Tensor, v: Tensor) -> Iterator[tuple[list[Block], Tensor, Tensor]]:
        yield self._blocks, self._gathered(k), self._gathered(v)

    def gradients(self, k: Tensor, v: Tensor, differentiate: Differentiate) -> tuple[Tensor, Tensor]:
        all_k, all_v = self._gathered(k), self._gathered(v)
        dk, dv = _zeros(all_k), _zeros(all_v)
        differentiate(self._blocks, all_k, all_v, dk, dv)
        return self._summed(dk, k), self._summed(dv, v)

    def _gathered(self, local: Tensor) -> Tensor:
        whole = joined(self._link.gather(self._by_row(local)), self._tokens)
        return whole.reshape(len(local), local.shape[1] * self._link.ranks, *local.shape[2:])

    def _summed(self, gradient: Tensor, like: Tensor) -> Tensor:
        parts = self._link.transpose(parted(self._by_row(gradient.to(like.dtype)), self._tokens))
        return parts.sum(0).view(like.shape)

    def _by_row(self, tensor: Tensor) -> Tensor:
        return tensor if self._rows <= 1 else tensor[0].unflatten(0, (self._rows, tensor.shape[1] // self._rows))


def _zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=stats_dtype(like.dtype))
