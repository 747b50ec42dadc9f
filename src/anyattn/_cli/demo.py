"""`anyattn demo`: a packed training step through Gemma 4's two kinds of attention layer, beside torch.

It prints the plan, the error against float64, the time and the memory: of 32K tokens on a GPU, and fewer elsewhere.
"""

from __future__ import annotations

import argparse

from .._bench import peers
from .._bench.race import Rules
from .._bench.workloads import WORKLOADS
from . import report, shape

_LAYERS = {"sliding layer": "gemma-window-256", "full layer": "gemma-packed-512"}
_SMALL = (1100, 300, 100, 35, 1)  # the first is longer than the window


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (the GPU if there is one)")


def main(arguments: argparse.Namespace) -> int:
    device = shape.present_device(arguments.device)
    entries = {}
    for name, source in _LAYERS.items():
        work = WORKLOADS[source]._replace(name=name)
        if device.type != "cuda":
            entries[work._replace(lengths=_SMALL, dtype="float32")] = [peers.OURS, "sdpa"]
        else:  # where it can, torch does better with its packed kernel than with one call a document
            entries[work] = [peers.OURS, "sdpa", *(["flash"] if peers.refusal("flash", work) is None else [])]
    return report.run(entries, Rules.usual(device), json_path=None, plans=True)
