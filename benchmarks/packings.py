"""Shows that new packings, lengths and head counts compile nothing.

After one warm-up step a layer, the compile caches are moved to an empty folder, where any further kernel would have to
land. A last call at a new head dim shows that one does.
"""

from __future__ import annotations

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

import torch

import anyattn
from anyattn._bench import timing
from anyattn._bench.race import cache_variables
from anyattn._cli import shape, versions
from anyattn._device import describe

LAYERS = ((512, None), (256, (1023, 0)), (128, None))  # head dim, window
HEADS = ((16, 2), (16, 8), (2, 1), (7, 7), (1, 1))


def packing(draws: random.Random, most: int) -> list[int]:
    """Up to 64 documents, of which any may be empty."""
    tokens = draws.randint(most // 2, most)
    ends = sorted(draws.randint(0, tokens) for _ in range(draws.choice((0, 1, 3, 15, 16, 63))))
    return [stop - start for start, stop in zip([0, *ends], [*ends, tokens])]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packings", type=shape.count, default=200, metavar="N")
    parser.add_argument("--tokens", type=shape.count, default=8192, metavar="N", help="the most in a packing")
    parser.add_argument("--backend")
    parser.add_argument("--device")
    arguments = parser.parse_args(argv)
    device, draws = shape.present_device(arguments.device), random.Random(0)
    print(f"{describe(device)}; {versions.line(versions.versions())}", flush=True)

    def step(lengths: list[int], heads: tuple[int, int], layers: tuple[tuple[int, object], ...] = LAYERS) -> None:
        seqs = anyattn.Sequences.from_lengths(lengths)
        for dim, window in layers:
            q, k, v = (
                torch.randn(sum(lengths), count, dim, device=device, dtype=torch.bfloat16, requires_grad=True)
                for count in (*heads, heads[1])
            )
            out = anyattn.attention(q, k, v, causal=True, window=window, seqs=seqs, backend=arguments.backend)
            torch.autograd.grad(out, (q, k, v), torch.randn_like(out))
        timing.synchronize(device)

    step([arguments.tokens - arguments.tokens // 3, arguments.tokens // 3], HEADS[0])
    with tempfile.TemporaryDirectory() as folder:

        def compiled() -> list[str]:
            return [file.name for file in Path(folder).rglob("*") if file.is_file()]

        os.environ.update(cache_variables(folder))
        slowest = 0.0
        for _ in range(arguments.packings):
            start = time.perf_counter()
            step(packing(draws, arguments.tokens), draws.choice(HEADS))
            slowest = max(slowest, time.perf_counter() - start)
        found = compiled()
        print(f"{arguments.packings} packings through {len(LAYERS)} layers added {len(found)} files to the caches.")
        print(f"The slowest took {slowest * 1e3:.0f} ms.", *sorted(set(found)), sep="\n", flush=True)
        step([100, 28], HEADS[0], ((32, None),))
        control = len(compiled()) - len(found)
        print(f"A new head dim added {control} files.")
    return int(bool(found) or (device.type == "cuda" and not control))


if __name__ == "__main__":
    raise SystemExit(main())
