"""The plan, time and memory of each program in examples/reports, at its reported size.

python benchmarks/reports.py [name ...] [--plan-for v100]
"""

from __future__ import annotations

import argparse
import contextlib
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch

import anyattn
from anyattn import _dispatch
from anyattn._bench.timing import device_time, peak_memory, wall_time
from anyattn._device import CARDS, describe
from anyattn._plan import select

PROGRAMS = {path.stem: path for path in sorted((Path(__file__).parents[1] / "examples/reports").glob("*.py"))}


def measure(path: Path, device: torch.device, seconds: float) -> str:
    with mock.patch.object(sys, "argv", [str(path)]):
        step = runpy.run_path(str(path))["step"]
    with mock.patch.object(select, "choose", wraps=select.choose) as planner:
        first = wall_time(step, device)
    plans = dict.fromkeys(
        f"  head dim {problem.dim} {stage.value}: {select.choose(problem, stage, forced).backend}"
        for problem, stage, forced in (call.args for call in planner.call_args_list)
    )
    timing, peak = device_time(step, device, seconds), (peak_memory(step, device) or 0) / 2**20
    results = sum(tensor.numel() * tensor.element_size() for tensor in step()) / 2**20
    return (
        f"{path.stem}: {timing.seconds * 1e3:.3g} ms (spread {timing.spread:.0%}), first call {first:.2g} s; allocates"
        f" {peak:.4g} MiB at the peak, {results:.4g} MiB of it results\n" + ("\n".join(plans) or "  torch's own kernel")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"of {', '.join(PROGRAMS)} (all)")
    parser.add_argument("--plan-for", choices=CARDS, help="run what that card would run, on this one")
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing for each program (0.5)")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(PROGRAMS):
        parser.error(f"no program is named {', '.join(unknown)}; there are {', '.join(PROGRAMS)}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{describe(device)}, torch {torch.__version__}")
    warnings.filterwarnings("ignore", ".*sdp_kernel")
    facts = mock.patch.object(_dispatch, "describe", lambda _: CARDS[arguments.plan_for])
    with anyattn.patch(), facts if arguments.plan_for else contextlib.nullcontext():
        for name in arguments.names or PROGRAMS:
            print(measure(PROGRAMS[name], device, arguments.seconds), flush=True)


if __name__ == "__main__":
    main()
