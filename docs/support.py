"""Writes support.md by asking each backend what it refuses. A test fails if that page is out of date."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from anyattn._backends.base import dtype_name
from anyattn._device import CARDS, Device
from anyattn._plan.select import BACKENDS
from anyattn._problem import Feature, Problem, Stage

PAGE = Path(__file__).with_suffix(".md")
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
WIDEST = 2048  # a backend that takes this head dim is taken to have no limit
USUAL = Problem(CARDS["h100"], torch.bfloat16, 128, 128)
DEVICES = (*CARDS.values(), Device("AMD (ROCm)", "rocm", (9, 4), 64 << 10, 304), Device("Apple GPU", "mps"))

INTRODUCTION = """\
# Support

<!-- Written by docs/support.py from what the backends declare. -->

anyattn has four backends: `hopper` ([CUDA kernels for the H100 and H200](kernels.md)), `mma` ([CUDA kernels for every
NVIDIA card](mma.md)), `triton` ([Triton kernels](triton.md)) and `blocked` ([PyTorch
operations](design.md#the-blocked-backend)). A call goes to [the fastest](api.md#explain) that takes its device, dtype,
head dim and all its options. The forward and the backward pass each make their own choice. `anyattn explain` shows the
choice for one call, with the reasons.

The tables assume that Triton and NVRTC are installed. `mma` needs NVRTC 11.7 or later, and on a V100 none later than
12. `hopper` needs 12.1 or later. The tables say what each backend accepts, which is more than [has been
run](#what-has-been-run).
"""

EVIDENCE = """\
## What has been run

| Card | Run on it | Run in its stead | Only compiled for it |
| --- | --- | --- | --- |
| H100, H200 | All four backends | | |
| A100 | Nothing | Its `mma` kernels on an H200: tested and timed | `mma` and `triton`, for sm80 |
| L4 | Nothing | Its `mma` kernels on an H200: tested and timed | `mma` and `triton`, for sm89 |
| T4 | Nothing | Its `mma` kernels on an H200: tested and timed | `mma`, for sm75 |
| V100 | Nothing | Its `mma` kernels on an H200: tested, not timed | `mma`, for sm70, with NVRTC 12 |
| A10, RTX 5090 | Nothing | The L4's `mma` kernels, which are theirs too | `mma` and `triton`, for sm86 and sm120 |
| B200 | Nothing | The H100's `mma` kernels, which are its own too | `mma` and `triton`, for sm100 |
| AMD (ROCm) | Nothing | Nothing | `triton` at head dim 512, for gfx942 |
| Apple GPU | Nothing | `blocked`, on a CPU and on a Hopper card | |

A card's `mma` kernels are those with its instructions, tiles and limit on shared memory. *Tested* means the accuracy
tests, repeated runs and, except with the L4's tiles, compute-sanitizer. They are compiled by NVRTC 13.0, and a sample
by 11.7 and 12.1. An H200 only emulates the V100's instruction, so neither its speed nor its rounding on a V100 is
known. On every card but an H100 or H200, `mma` must pass a
[self-test](troubleshooting.md#a-backend-fails-its-self-test) before it is used.
"""


def stages(name: str, problem: Problem) -> list[Stage]:
    """The passes that the backend takes. A refusal with a remedy is ignored, since it is about this installation."""
    return [stage for stage in Stage if all(refusal.remedy for refusal in BACKENDS[name].refusals(problem, stage))]


def row(label: str, problem: Problem) -> list[str]:
    found = (stages(name, problem) for name in BACKENDS)
    return [label, *("yes" if len(each) == len(Stage) else f"{each[0].value} only" if each else "" for each in found)]


def head_dims(name: str, dtype: torch.dtype) -> str:
    def taken(dim: int) -> bool:
        return len(stages(name, USUAL._replace(dtype=dtype, dim=dim, value_dim=dim))) == len(Stage)

    runs = [list(dims) for yes, dims in itertools.groupby(range(1, WIDEST + 1), taken) if yes]
    return ", ".join("any" if len(run) == WIDEST else f"{run[0]} to {run[-1]}" for run in runs)


def table(title: str, rows: Iterable[Sequence[str]]) -> str:
    lines = [["", *(f"`{name}`" for name in BACKENDS)], ["---"] * (1 + len(BACKENDS)), *rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def page() -> str:
    options = [
        row(feature.value.replace("|", r"\|"), USUAL._replace(features=frozenset({feature}))) for feature in Feature
    ]
    options += [
        row("v with another head dim than k", USUAL._replace(dim=192)),
        row("head dim 576 with value dim 512", USUAL._replace(dim=576, value_dim=512)),
        row("deterministic", USUAL._replace(deterministic=True)),
        row("decoding (at most 16 queries)", USUAL._replace(few_queries=True)),
    ]
    sections = (
        table("Devices", (row(str(device), USUAL._replace(device=device)) for device in DEVICES)),
        EVIDENCE,
        table("Head dims", ([dtype_name(dtype), *(head_dims(name, dtype) for name in BACKENDS)] for dtype in DTYPES)),
        table("Options", options),
    )
    return "\n".join((INTRODUCTION, *sections))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
