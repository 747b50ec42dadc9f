"""Time and memory of a training step at ten times the tokens, sequences or heads.

Time should grow as the arithmetic does, which leaves TFLOP/s level. Extra memory, the peak beyond inputs, output and
gradients, should stay under the scratch cap plus a few bytes for each token of each head.
"""

from __future__ import annotations

import argparse
import sys

from anyattn._backends import scratch
from anyattn._bench import peers
from anyattn._bench.operands import forward_flop
from anyattn._bench.trial import Trial
from anyattn._bench.workloads import WORKLOADS, Workload
from anyattn._cli import shape, tables, versions
from anyattn._device import describe

SHORT = tuple(1 + n * 37 % 64 for n in range(1024))


def pairs(shrink: int) -> list[tuple[Workload, Workload]]:
    """A workload, and the same at ten times one of its sizes."""

    def sized(name: str, source: str, **changes: object) -> Workload:
        work = WORKLOADS[source]._replace(name=name, **changes)
        return work._replace(lengths=tuple(-(-length // shrink) for length in work.lengths))

    packed = [
        sized("documents, 16/2 x 512", "gemma-packed-512"),
        sized("documents, 16/8 x 256, window", "gemma-window-256"),
        sized("short documents, 8/2 x 128", "causal-128", lengths=SHORT[: len(SHORT) // shrink], heads=8, kv_heads=2),
    ]
    single = [sized(f"one sequence, 2/1 x {dim}", "gemma-32k-512", heads=2, kv_heads=1, dim=dim) for dim in (512, 128)]
    heads = sized("heads, 128", "causal-128", heads=8, kv_heads=2)
    return [
        *((work, work._replace(lengths=work.lengths * 10)) for work in packed),
        *((work, work._replace(lengths=(work.columns * 10,))) for work in single),
        (heads, heads._replace(heads=80, kv_heads=20)),
    ]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=shape.count, default=1, metavar="N", help="divide the lengths by N")
    parser.add_argument("--backend")
    parser.add_argument("--device")
    arguments = parser.parse_args(argv)
    device = shape.present_device(arguments.device)
    print(f"{describe(device)}; {versions.line(versions.versions())}")
    print(f"The scratch cap is {scratch.cap(device) >> 20} MiB.", flush=True)
    lines = [["", "sequences", "tokens", "heads", "backends", "step ms", "TFLOP/s", "peak MiB", "extra MiB"]]
    for pair in pairs(arguments.shrink):
        for work in pair:
            trial = Trial(peers.ours(arguments.backend), work, device)
            memory = trial.memory()  # which also warms up
            answer = trial.answer()
            seconds = answer["first_s"]
            sizes = map(str, (len(work.lengths), sum(work.lengths), work.heads))
            figures = (seconds * 1e3, 3.5e-12 * forward_flop(work) / seconds, memory["peak_mib"], memory["extra_mib"])
            lines.append([work.name, *sizes, "+".join(answer["backends"]), *map(tables.number, figures)])
            print(*lines[-1], sep="  ", file=sys.stderr)
    print(tables.aligned(lines))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
