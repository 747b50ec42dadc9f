"""What a change must pass on a GPU: a small call within its budget of host time, and large ones as fast as before.

The baseline is the `src` folder of another checkout, such as `git worktree add ../before main` makes. Both run
`anyattn bench` in turn on this card. Without a baseline only the host time is checked.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

import anyattn
from anyattn._bench.timing import host_time
from anyattn._cli import shape

PLAIN_BUDGET, OPTIONS_BUDGET = 30.0, 45.0  # microseconds
MOST_SLOWDOWN = 1.03


def host_time_passes(device: torch.device) -> bool:
    q, k, v = torch.randn(3, 1, 128, 8, 64, device=device, dtype=torch.bfloat16)
    offsets = torch.tensor([0, 50, 128], dtype=torch.int32, device=device)
    call = partial(anyattn.attention, q, k, v)
    calls = {
        "plain": (partial(call, causal=True), PLAIN_BUDGET),
        "packed": (partial(anyattn.attention, q[0], k[0], v[0], seqs=anyattn.Sequences.from_offsets(offsets)), None),
        "mask": (partial(call, mask=torch.ones(1, 1, 128, 128, device=device).tril().bool()), OPTIONS_BUDGET),
        "bias": (partial(call, bias=q.new_zeros(1, 8, 128, 128)), OPTIONS_BUDGET),
        "sinks": (partial(call, sinks=torch.zeros(8, device=device)), OPTIONS_BUDGET),
        "torch's SDPA": (partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, is_causal=True), None),
    }
    passed = True
    for name, (each, budget) in calls.items():
        microseconds = host_time(each, device, 0.3).seconds * 1e6
        over = budget is not None and microseconds > budget
        print(f"{name:<20}{microseconds:8.1f} us of host time" + f", over its budget of {budget}" * over, flush=True)
        passed &= not over
    return passed


def milliseconds(source: Path, words: list[str]) -> dict[tuple[str, str], float]:
    command = [sys.executable, "-m", "anyattn", "bench", *words, "--peers", "none", "--json", "-"]
    report = json.loads(subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(source)}))
    rows = report["workloads"]
    return {(row["name"], part): row["results"][0][f"{part}_ms"] for row in rows for part in ("forward", "step")}


def speed_passes(baseline: Path, words: list[str]) -> bool:
    before, now = (milliseconds(source, words) for source in (baseline, Path(anyattn.__file__).parents[1]))
    print(f"{'milliseconds':<28}{'before':>9}{'now':>9}{'ratio':>7}")
    for key, time in now.items():
        ratio = time / before[key]
        print(f"{' '.join(key):<28}{before[key]:9.3f}{time:9.3f}{ratio:7.3f}" + "  slower" * (ratio > MOST_SLOWDOWN))
    return all(time <= MOST_SLOWDOWN * before[key] for key, time in now.items())


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", nargs="?", type=Path)
    parser.add_argument("--workloads", default="wide,narrow,float32", help="of training steps (default: %(default)s)")
    parser.add_argument("--device")
    arguments = parser.parse_args(argv)
    if arguments.baseline and not (arguments.baseline / "anyattn").is_dir():
        parser.error(f"{arguments.baseline} holds no folder anyattn")
    device = shape.present_device(arguments.device)
    passed = host_time_passes(device)
    if arguments.baseline:
        passed &= speed_passes(arguments.baseline, [arguments.workloads, "--device", str(device)])
    return int(not passed)


if __name__ == "__main__":
    raise SystemExit(main())
