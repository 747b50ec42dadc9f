"""One contender on one workload: its answer, time and memory."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import peers, sampled, timing
from .operands import Pattern, draw, leaves
from .workloads import Kind, Workload


class Trial:
    """It keeps no operands between calls of its methods, so many trials fit on one GPU."""

    def __init__(self, contender: str, work: Workload, device: torch.device) -> None:
        peer = None if peers.is_ours(contender) else peers.PEERS[contender]
        if peer and peer.forward_only and work.trains:
            work = work._replace(kind=Kind.FORWARD)
        self._contender, self._work, self._device = contender, work, device
        self._rounded = bool(peer and peer.float8)
        self._pattern = Pattern(work, device)
        self._attend = peers.build(contender, self._pattern)

    def answer(self) -> dict[str, Any]:
        """Runs once, which compiles. Gives the time that took, the samples to judge and, for anyattn, the plan."""
        inputs, d_out = self._draw()
        timing.start_autograd(self._device)
        timing.synchronize(self._device)
        start = time.perf_counter()
        results = self._step(inputs, d_out)
        timing.synchronize(self._device)
        found: dict[str, Any] = {"first_s": time.perf_counter() - start}
        if self._work.dropout:
            results = self._without_dropout(inputs, d_out, results)
        if self._contender != "copy":
            found["samples"] = sampled.take(self._work, results)
        if peers.is_ours(self._contender):
            plan = self._pattern.plan(self._contender.partition(":")[2] or None, self._work.card)
            found.update(plan=str(plan), backends=[plan.forward, plan.backward][: 1 + self._work.trains])
        return found

    def timings(self, budget: float) -> dict[str, Any]:
        """Medians over about `budget` seconds for the forward, and twice that for the step."""
        inputs, d_out = self._draw()
        d_out = torch.empty_like(self._attend(*inputs)).copy_(d_out) if self._work.trains else d_out  # out's strides
        memory = self._memory(inputs, d_out)  # which also warms the allocator
        measure = timing.host_time if self._work.kind is Kind.HOST else timing.device_time
        forward = measure(lambda: self._attend(*inputs), self._device, budget)
        found = {"forward_ms": forward.seconds * 1e3, "forward_spread": forward.spread}
        if self._work.trains:
            step = measure(lambda: self._step(inputs, d_out), self._device, 2 * budget)
            found.update(step_ms=step.seconds * 1e3, step_spread=step.spread)
        return {**found, **memory}

    def memory(self) -> dict[str, float]:
        """The peak of a step in MiB, in all and beyond the inputs, the output and their gradients."""
        return self._memory(*self._draw())

    def _draw(self) -> tuple[list[Tensor], Tensor]:
        inputs, d_out = draw(self._work, self._device)
        return [tensor.to(torch.float8_e4m3fn) for tensor in inputs] if self._rounded else inputs, d_out

    def _without_dropout(self, inputs: Sequence[Tensor], d_out: Tensor, found: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Each library drops other weights, so the same call without dropout is the one that can be judged."""
        results = Trial(self._contender, self._work._replace(dropout=0.0), self._device)._step(inputs, d_out)
        if not all(tensor.isfinite().all() for tensor in found):
            raise ValueError("a result with dropout is not finite")
        if torch.equal(found[0], results[0]):
            raise ValueError("dropout did not change the output")
        return results

    def _memory(self, inputs: Sequence[Tensor], d_out: Tensor) -> dict[str, float]:
        peak = timing.peak_memory(lambda: self._step(inputs, d_out), self._device)
        if peak is None:
            return {}
        given, output = _bytes(*inputs), _bytes(d_out)
        held, made = (given + output, given + output) if self._work.trains else (given, output)
        return {"peak_mib": (held + peak) / 2**20, "extra_mib": (peak - made) / 2**20}

    def _step(self, inputs: Sequence[Tensor], d_out: Tensor) -> tuple[Tensor, ...]:
        out = self._attend(*inputs)
        return (out, *torch.autograd.grad(out, leaves(self._work, inputs), d_out)) if self._work.trains else (out,)


def _bytes(*tensors: Tensor) -> int:
    """A view has none of its own."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor._base is None)
