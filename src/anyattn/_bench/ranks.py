"""Times the ranks of a zigzag ring one by one on one device. Kernels and merges are real, transfers only counted."""

from __future__ import annotations

import statistics
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _api
from .._call import Band
from .._normalise import normalise
from ..parallel import _blockwise
from ..parallel._order import parted
from ..parallel._routes import Ring
from ..parallel._schedule import ring_steps
from ..parallel._tokens import Span, Tokens
from .timing import wall_time
from .workloads import Workload

_CAUSAL = Band(bottom_high=0)


class Pass(NamedTuple):
    forward: float
    backward: float

    @property
    def step(self) -> float:
        return self.forward + self.backward


class Measured(NamedTuple):
    single: Pass  # seconds for the whole sequence in one call
    ranks: list[Pass]
    sent: list[int]  # bytes, by each rank in a training step
    error: float  # the largest relative L2 distance from that call, of the output and the gradients


class _Replay:
    """Stands in for a `Link`. Keys arrive from the other ranks' shards. Sent gradients are kept; zeros come back."""

    def __init__(self, rank: int, tokens: Tokens, k: Tensor, v: Tensor) -> None:
        self.rank, self.sent, self._shards, self._zeros = rank, 0, (k, v), [torch.zeros_like(x[0]) for x in (k, v)]
        self.returned: dict[int, list[Tensor]] = {}
        self.theirs = {
            owner: step.sent
            for owner in range(tokens.ranks)
            for step in ring_steps(tokens, tokens, _CAUSAL, owner)[1:]
            if step.target == rank
        }

    def swap(self, sent: list[Tensor], target: int, count: int, source: int, tag: int) -> Any:
        self.sent += sum(tensor.numel() * tensor.element_size() for tensor in sent)
        if tag == 0:
            return lambda: [self.theirs[source].take(shards[source]) for shards in self._shards]
        self.returned[target] = sent
        return lambda: [zeros[:, :count] for zeros in self._zeros]


def measure(work: Workload, ranks: int, device: torch.device, backend: str | None, budget: float) -> Measured:
    """`work` is one causal sequence. Medians over as many rounds as fill `budget` seconds, at least three."""
    tokens, generator = _tokens(work.columns, ranks), torch.Generator(device).manual_seed(0)
    sizes = (work.heads, work.dim), (work.kv_heads, work.dim), (work.kv_heads, work.out_dim), (work.heads, work.out_dim)
    whole = [torch.randn(1, work.columns, *s, generator=generator, device=device).to(work.torch_dtype) for s in sizes]
    shards = [parted(tensor, tokens).contiguous() for tensor in whole]

    def alone(tensors: list[Tensor]) -> tuple[Pass, list[Tensor]]:
        return _timed(lambda *leaves: _api.attention(*leaves, causal=True, backend=backend), tensors)

    def in_ring(rank: int) -> tuple[Pass, list[Tensor], _Replay]:
        link: Any = _Replay(rank, tokens, shards[1], shards[2])

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            route = Ring(link, tokens, tokens, _CAUSAL)
            return _blockwise.attend(normalise(q, k, v, backend=backend), route, None)[0]

        return *_timed(attend, [tensor[rank] for tensor in shards]), link

    alone([tensor[0] for tensor in shards])  # these two compile, and fill the allocator's pool
    in_ring(0)
    rounds: list[list[Pass]] = []
    while len(rounds) < 3 or sum(seconds.step for row in rounds for seconds in row) < budget:
        single, right = alone(whole)
        times, parts, links = zip(*map(in_ring, range(ranks)))
        rounds.append([single, *times])
    single, *medians = (Pass(*map(statistics.median, zip(*column))) for column in zip(*rounds))
    found = [torch.stack(tensors).float() for tensors in zip(*parts)]
    for link in links:
        for owner, gradients in link.returned.items():
            for total, gradient in zip(found[2:], gradients):
                link.theirs[owner].add(total[owner], gradient)
    errors = [(ours - parted(x, tokens)).norm() / x.float().norm() for ours, x in zip(found, right)]
    return Measured(single, medians, [link.sent for link in links], float(torch.stack(errors).max()))


def model(work: Workload, measured: Measured, length: int, ranks: int, bytes_a_second: float) -> float:
    """Seconds for a training step on a real ring, if each rank keeps the rate of the slowest measured one.

    A turn of the ring lasts as long as its arithmetic or its largest transfer, whichever is longer. In each turn, the
    backward pass sends the next turn's keys and the previous turn's gradients. The final gradients overlap nothing.
    """
    slowest = max(measured.ranks, key=lambda seconds: seconds.step)
    share = (length / work.columns) ** 2 * len(measured.ranks) / ranks**2
    wire = [count * work.cache_bytes / work.columns / bytes_a_second for count in _largest_transfers(length, ranks)]
    keys, gradients = [*wire, 0.0], [0.0, 0.0, *wire]
    forward = sum(max(slowest.forward * share, sending) for sending in keys)
    return forward + sum(max(slowest.backward * share, a + b) for a, b in zip(keys, gradients)) + gradients[-1]


@cache
def _largest_transfers(length: int, ranks: int) -> list[int]:
    """In tokens, for each turn of the ring."""
    tokens = _tokens(length, ranks)
    by_rank = [ring_steps(tokens, tokens, _CAUSAL, rank)[1:] for rank in range(ranks)]
    return [max(step.sent.count for step in turn) for turn in zip(*by_rank)]


def _tokens(length: int, ranks: int) -> Tokens:
    return Tokens("zigzag", ranks, length // ranks, (Span(0, length),), None)


def _timed(attend: Any, tensors: list[Tensor]) -> tuple[Pass, list[Tensor]]:
    """The times, and the output and three gradients."""
    leaves, d_out = [tensor.detach().requires_grad_() for tensor in tensors[:3]], tensors[3]
    results: list[Tensor] = []
    forward = wall_time(lambda: results.append(attend(*leaves)), d_out.device)
    backward = wall_time(lambda: results.extend(torch.autograd.grad(results[0], leaves, d_out)), d_out.device)
    return Pass(forward, backward), [tensor.detach() for tensor in results]
