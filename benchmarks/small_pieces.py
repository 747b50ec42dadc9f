"""What short documents and narrow windows cost on `blocked`, beside as many visible scores in one long sequence.

The exit status says whether the first four ratios are at most 4. The tiny documents after them have 50 times the
tokens of their long sequence, so moving their operands costs more than their scores do.
"""

from __future__ import annotations

import argparse
import math
from functools import partial
from typing import Any, NamedTuple

import torch

import anyattn
from anyattn._bench.timing import device_time
from anyattn._cli import shape, versions
from anyattn._device import describe

MOST = 4.0


class Work(NamedTuple):
    """Causal attention."""

    name: str
    lengths: list[int]
    window: int | None = None  # keys that a query sees, its own included
    key_mask: bool = False
    held: bool = True  # to `MOST`

    @property
    def scores(self) -> int:
        reach = [(length, min(length, self.window or length)) for length in self.lengths]
        return sum(seen * (seen + 1) // 2 + (length - seen) * seen for length, seen in reach)


def workloads(scale: float) -> list[Work]:
    short, tokens = [40 + 37 * n % 300 for n in range(max(2, int(128 * scale)))], int(32768 * scale)
    tiny = [20 + 37 * n % 61 for n in range(max(2, int(3000 * scale)))]
    return [
        Work(f"{len(short)} documents of 40 to 340", short),
        Work("the same, with a key mask", short, key_mask=True),
        Work(f"a window of 1024 in {tokens}", [tokens], 1024),
        Work(f"a window of 128 in {tokens}", [tokens], 128),
        Work(f"{len(tiny)} documents of 20 to 80", tiny, held=False),
        Work("the same, with a key mask", tiny, key_mask=True, held=False),
    ]


def milliseconds(work: Work, device: torch.device, seconds: float) -> tuple[float, float]:
    """Of the forward pass, and of forward plus backward."""
    heads, dtype = (16, torch.float16) if device.type == "cuda" else (4, torch.float32)
    *inputs, d_out = torch.randn(4, sum(work.lengths), heads, 64, device=device, dtype=dtype)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    options: dict[str, Any] = {"seqs": anyattn.Sequences.from_lengths(work.lengths), "causal": True}
    if work.window:
        options["window"] = work.window - 1, 0
    if work.key_mask:
        options["mask"] = torch.arange(len(d_out), device=device) % 16 != 15
    forward = partial(anyattn.attention, *inputs, backend="blocked", **options)

    def step() -> None:
        torch.autograd.grad(forward(), inputs, d_out)

    step()
    return device_time(forward, device, seconds).seconds * 1e3, device_time(step, device, seconds).seconds * 1e3


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=shape.positive, default=1.0, help="of the number of tokens")
    parser.add_argument("--seconds", type=shape.positive, default=0.1, help="of each measurement")
    parser.add_argument("--device")
    arguments = parser.parse_args(argv)
    device, worst = shape.present_device(arguments.device), 0.0
    print(f"{describe(device)}; {versions.line(versions.versions())}")
    print(f"{'milliseconds':<32}" + "".join(f"{word:>9}" for word in "forward long ratio step long ratio".split()))
    for work in workloads(arguments.scale):
        long = Work("", [math.isqrt(2 * work.scores)], key_mask=work.key_mask)
        pairs = list(zip(*(milliseconds(each, device, arguments.seconds) for each in (work, long))))
        worst = max(worst, *(own / base for own, base in pairs)) if work.held else worst
        print(
            f"{work.name:<32}" + "".join(f"{own:9.2f}{base:9.2f}{own / base:9.2f}" for own, base in pairs), flush=True
        )
    return int(worst > MOST)


if __name__ == "__main__":
    raise SystemExit(main())
