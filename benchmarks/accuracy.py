"""anyattn's output and gradients against float64 at full length, on sampled rows and keys.

Each workload runs twice: on normal data, and as Gemma 4 calls it, with a scale of 1 on RMS-normalised q and k. A cell
is the relative L2 error and, after it, the most that the accuracy rule allows.
"""

from __future__ import annotations

import argparse
import sys

from anyattn._bench import peers, sampled, workloads
from anyattn._bench.trial import Trial
from anyattn._cli import shape, tables, versions
from anyattn._device import describe

USUAL = ["gemma-32k-512", "gemma-packed-512", "gemma-window-256", "mistral-packed"]
TENSORS = ("out", "dq", "dk", "dv")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=USUAL, help="as for anyattn bench")
    parser.add_argument("--backend")
    parser.add_argument("--device")
    shape.add_arguments(parser)
    arguments = parser.parse_args(argv)
    device = shape.present_device(arguments.device)
    print(f"{describe(device)}; {versions.line(versions.versions())}", flush=True)
    lines = [["workload", "data", "backends", *TENSORS, "verdict"]]
    for work in workloads.select(arguments.workloads):
        work = shape.apply(arguments, work)
        for data, variant in (("normal", work), ("Gemma's", work._replace(scale=1.0, normalised=True))):
            answer = Trial(peers.ours(arguments.backend), variant, device).answer()
            errors = sampled.Referee(variant, device).judge(answer["samples"])
            cells = ["{:.1e} / {:.1e}".format(*errors[name]) if name in errors else "-" for name in TENSORS]
            lines.append([work.name, data, "+".join(answer["backends"]), *cells, sampled.verdict(errors)])
            print(*lines[-1], sep="  ", file=sys.stderr)
    print(tables.aligned(lines))
    return int(any(line[-1] != "ok" for line in lines[1:]))


if __name__ == "__main__":
    raise SystemExit(main())
