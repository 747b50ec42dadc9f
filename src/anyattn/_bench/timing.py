"""Time and memory of a call."""

from __future__ import annotations

import gc
import itertools
import os
import statistics
import time
from typing import Callable, NamedTuple

import torch

_L2_FLUSH_BYTES = 256 << 20
_LEAST_RUNS, _MOST_RUNS = 3, 1000


class Timing(NamedTuple):
    seconds: float  # the median
    spread: float  # the distance between the quartiles, over the median


def _summary(times: list[float]) -> Timing:
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return Timing(median, (high - low) / median)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()


def start_autograd(device: torch.device) -> None:
    """Runs a tiny backward pass, so that torch's imports and its thread's CUDA context are not timed later."""
    leaf = torch.ones(1, device=device, requires_grad=True)
    with torch.enable_grad():
        torch.autograd.grad(2 * leaf, leaf, torch.ones_like(leaf))


def wall_time(call: Callable[[], object], device: torch.device) -> float:
    """Seconds for one call, until the device has finished."""
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start


def device_time(call: Callable[[], object], device: torch.device, budget: float) -> Timing:
    """Repeats a warm call for about `budget` seconds. On a GPU each run starts with a cold L2 cache."""
    if device.type != "cuda":
        first = wall_time(call, device)
        return _summary([first, *(wall_time(call, device) for _ in range(_runs(budget, first) - 1))])
    # A busy GPU slows to its power limit within about 50 ms. So every contender starts on an idle GPU and keeps it busy
    # equally long. The number of runs comes from queued calls, because the time of a lone call includes host time.
    runs = _runs(budget, min(_queued_times(call, device, _LEAST_RUNS)))
    time.sleep(budget)
    return _summary(_queued_times(call, device, runs // 5 + runs)[-runs:])


def _runs(budget: float, seconds: float) -> int:
    return min(max(int(budget / seconds), _LEAST_RUNS), _MOST_RUNS)


def _queued_times(call: Callable[[], object], device: torch.device, runs: int) -> list[float]:
    flush = torch.empty(_L2_FLUSH_BYTES, dtype=torch.uint8, device=device)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    for start, stop in events:
        flush.zero_()
        start.record()
        call()
        stop.record()
    synchronize(device)
    return [start.elapsed_time(stop) / 1e3 for start, stop in events]


def host_time(call: Callable[[], object], device: torch.device, budget: float) -> Timing:
    """The time until a warm call returns, in bursts too short to fill the launch queue."""
    burst, times = 50, list[float]()
    call()
    while len(times) < _LEAST_RUNS or sum(times) * burst < budget:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(burst):
            call()
        times.append((time.perf_counter() - start) / burst)
    return _summary(times)


def peak_memory(call: Callable[[], object], device: torch.device) -> int | None:
    """The most bytes that torch's allocator held during a call beyond those before it, where torch can tell."""
    gc.collect()  # or what it frees during the call would count against the peak
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu":
        return None
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns() if hasattr(event, "start_ns") else event.start_us())
    return max(itertools.accumulate(event.nbytes() for event in events), default=0)


def product_rate(device: torch.device, budget: float) -> float:
    """TFLOP/s of a large matrix product, bfloat16 on a card that has it: the ceiling for attention."""
    size, dtype = 2048, torch.float32
    if device.type == "cuda":
        size, dtype = 8192, torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)
    a @ b.T
    return 2 * size**3 / device_time(lambda: a @ b.T, device, budget).seconds / 1e12
