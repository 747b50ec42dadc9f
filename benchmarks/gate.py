"""What a change must pass on a GPU: a small call within its budget of host time, and large ones as fast as before.

The baseline is the `src` folder of another checkout, such as `git worktree add ../before main` makes. Without one, only
the host time is checked. The speeds of a card and of its host drift by more than the margin, so everything that is
compared takes turns in one process.
"""

from __future__ import annotations

import argparse
import importlib
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Callable

import torch

import anyattn
from anyattn._bench import timing, workloads
from anyattn._bench.operands import Pattern, draw
from anyattn._cli import shape, versions
from anyattn._device import describe

PLAIN_BUDGET, OPTIONS_BUDGET = 30.0, 45.0  # microseconds
MOST_SLOWDOWN = 1.03
ROUNDS = 9

Call = Callable[[], object]


def host_time_passes(device: torch.device, seconds: float) -> bool:
    """Each figure is that of the best round: other programs only ever add to it."""
    q, k, v = torch.randn(3, 1, 128, 8, 64, device=device, dtype=torch.bfloat16)
    seqs = anyattn.Sequences.from_offsets(torch.tensor([0, 50, 128], dtype=torch.int32, device=device))
    call, sdpa = partial(anyattn.attention, q, k, v), torch.nn.functional.scaled_dot_product_attention
    calls = {
        "plain": (partial(call, causal=True), PLAIN_BUDGET),
        "mask": (partial(call, mask=torch.ones(1, 1, 128, 128, device=device).tril().bool()), OPTIONS_BUDGET),
        "bias": (partial(call, bias=q.new_zeros(1, 8, 128, 128)), OPTIONS_BUDGET),
        "sinks": (partial(call, sinks=torch.zeros(8, device=device)), OPTIONS_BUDGET),
        "packed": (partial(anyattn.attention, q[0], k[0], v[0], seqs=seqs), None),
        "recording gradients": (partial(anyattn.attention, q.clone().requires_grad_(), k, v, causal=True), None),
        "torch's SDPA": (partial(sdpa, *(x.transpose(1, 2) for x in (q, k, v)), is_causal=True), None),
    }
    rounds = [[timing.host_time(each, device, seconds).seconds for each, _ in calls.values()] for _ in range(ROUNDS)]
    passed = True
    for (name, (_, budget)), times in zip(calls.items(), zip(*rounds)):
        over = budget is not None and min(times) * 1e6 > budget
        print(
            f"{name:<20}{min(times) * 1e6:8.1f} us of host time" + f", over its budget of {budget}" * over, flush=True
        )
        passed &= not over
    return passed


def renamed(package: Path, folder: Path) -> ModuleType:
    """A copy under another name, whose modules and operators do not clash with ours."""
    for file in package.rglob("*"):
        if file.suffix in (".py", ".cu", ".cuh"):
            copy = folder / "anyattn_before" / file.relative_to(package)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(file.read_bytes().replace(b"anyattn", b"anyattn_before"))
    sys.path.append(str(folder))
    return importlib.import_module("anyattn_before")


def passes(library: ModuleType, work: workloads.Workload, operands: tuple) -> tuple[Call, Call]:
    """The forward pass, and the step."""
    inputs, d_out = operands
    pattern = Pattern(work, d_out.device)
    options = pattern.options()
    if work.packed:
        options["seqs"] = library.Sequences.from_offsets(pattern.offsets, max_q_len=max(work.lengths))
    forward = partial(library.attention, *inputs, **options)
    return forward, lambda: torch.autograd.grad(forward(), inputs, d_out)


def speed_passes(before: ModuleType, works: list[workloads.Workload], device: torch.device, seconds: float) -> bool:
    def compile_kernels(work: workloads.Workload, library: ModuleType) -> None:
        passes(library, work, draw(work, device))[1]()

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(compile_kernels, works * 2, [before] * len(works) + [anyattn] * len(works)))
    print(f"{'median milliseconds':<28}{'before':>9}{'now':>9}{'ratio':>7}")
    passed = True
    for work in works:
        operands = draw(work, device)
        for part, *pair in zip(("forward", "step"), *(passes(each, work, operands) for each in (before, anyattn))):
            times: tuple[list[float], list[float]] = [], []
            for turn in range(ROUNDS):
                for side in (turn % 2, 1 - turn % 2):
                    times[side].append(timing.device_time(pair[side], device, seconds).seconds * 1e3)
            ratio = statistics.median(new / old for old, new in zip(*times))
            medians = "".join(f"{statistics.median(each):9.3f}" for each in times)
            print(
                f"{f'{work.name} {part}':<28}{medians}{ratio:7.3f}" + "  slower" * (ratio > MOST_SLOWDOWN), flush=True
            )
            passed &= ratio <= MOST_SLOWDOWN
    return passed


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", nargs="?", type=Path)
    parser.add_argument("--workloads", default="wide,narrow,float32", help="of `anyattn bench` (default: %(default)s)")
    parser.add_argument("--seconds", type=shape.positive, default=0.02, help=f"of each of {ROUNDS} rounds")
    parser.add_argument("--device")
    arguments = parser.parse_args(argv)
    if arguments.baseline and not (arguments.baseline / "anyattn").is_dir():
        parser.error(f"{arguments.baseline} holds no folder anyattn")
    device, works = shape.present_device(arguments.device), workloads.select(arguments.workloads.split(","))
    if others := [x.name for x in works if x.learned or x.mask not in ("causal", "full") or not x.trains]:
        parser.error(f"--workloads takes training steps with no bias, sinks or mask object, not {', '.join(others)}")
    print(f"{describe(device)}; {versions.line(versions.versions())}")
    passed = host_time_passes(device, arguments.seconds)
    if arguments.baseline:
        with tempfile.TemporaryDirectory() as folder:
            before = renamed(arguments.baseline / "anyattn", Path(folder))
            passed &= speed_passes(before, works, device, arguments.seconds)
    return int(not passed)


if __name__ == "__main__":
    raise SystemExit(main())
