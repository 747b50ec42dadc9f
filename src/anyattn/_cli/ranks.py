"""`anyattn bench --ranks N`: the ranks of a ring on one device, and a model of a real ring from their times."""

from __future__ import annotations

import argparse
import statistics
import sys
from argparse import ArgumentTypeError
from typing import Any

import torch

from .._bench import ranks
from .._bench.operands import forward_flop
from .._bench.workloads import Workload
from . import report, shape, tables, versions

_LONG = (Workload("ring-128", (262144,), 8, 2, 128), Workload("ring-512", (262144,), 4, 1, 512))
_MODELLED_LENGTH, _MODELLED_RANKS = 1 << 20, (8, 16, 32, 64)
_LINKS = {"NVLink": 450e9, "400 Gb/s": 50e9}  # nominal bytes a second, out of each GPU


def main(arguments: argparse.Namespace, device: torch.device, backend: str | None) -> int:
    """The exit status is 0 if the ranks together gave the result of one call."""
    usual = _LONG[: 1 if shape.given(arguments) else 2] if device.type == "cuda" else [shape.default(False)]
    chosen, count = [shape.apply(arguments, work) for work in usual], arguments.ranks
    for work in chosen:
        plain = Workload(work.name, work.lengths[:1], *work[2:6], value_dim=work.value_dim)
        if work != plain or work.columns % (2 * count):
            raise ArgumentTypeError(
                f"--ranks {count} takes one causal sequence with no options and a multiple of {2 * count} tokens, "
                f"not {work}"
            )
    text, rows = sys.stderr if arguments.json == "-" else sys.stdout, list[tables.Row]()
    found: dict[str, Any] = {**report.machine(device), "workloads": rows}
    report.save(found, arguments.json)
    print(f"{found['device']}\n{versions.line(found['versions'])}", file=text, flush=True)
    for work in chosen:
        rows.append(_row(work, ranks.measure(work, count, device, backend, arguments.seconds or 5)))
        print(f"\n{_table(rows[-1])}", file=text, flush=True)
        report.save(found, arguments.json)
    if arguments.json == "-":
        print(tables.as_json(found))
    return int(not all(row["accurate"] for row in rows))


def _row(work: Workload, measured: ranks.Measured) -> tables.Row:
    steps, sent = [seconds.step for seconds in measured.ranks], [0, *measured.sent]
    parts = [(measured.single, 1), *((seconds, len(steps)) for seconds in measured.ranks)]
    times = [
        {
            "forward_ms": seconds.forward * 1e3,
            "step_ms": seconds.step * 1e3,
            "step_tflops": 3.5e-12 * forward_flop(work) / among / seconds.step,
            "sent_mib": size / 2**20,
        }
        for (seconds, among), size in zip(parts, sent)
    ]
    alone = measured.single.step * (_MODELLED_LENGTH / work.columns) ** 2
    modelled = [
        {"gpus": count, "link": link, "step_s": step, "of_linear": alone / count / step}
        for count in _MODELLED_RANKS
        for link, rate in _LINKS.items()
        for step in [ranks.model(work, measured, _MODELLED_LENGTH, count, rate)]
    ]
    return {
        "shape": str(work),
        "single": times[0],
        "ranks": times[1:],
        "slowest_over_mean": max(steps) / statistics.mean(steps),
        "slowest_over_single_rate": measured.single.step / len(steps) / max(steps),
        "error": measured.error,
        "accurate": measured.error <= max(1e-5, 2 * torch.finfo(work.torch_dtype).eps),
        "model": modelled,
    }


def _table(row: tables.Row) -> str:
    named = [("one call", row["single"]), *((f"rank {n}", times) for n, times in enumerate(row["ranks"]))]
    timed = [[name, *map(tables.number, times.values())] for name, times in named]
    modelled = [[m["link"], str(m["gpus"]), tables.number(m["step_s"]), f"{m['of_linear']:.2f}"] for m in row["model"]]
    lines = (
        f"{row['shape']}; zigzag ring of {len(row['ranks'])}",
        tables.aligned([["", "forward ms", "step ms", "TFLOP/s", "sent MiB"], *timed], "  "),
        f"  The slowest rank takes {row['slowest_over_mean']:.3f} of the mean time, "
        f"at {row['slowest_over_single_rate']:.3f} of one call's rate.",
        f"  The ranks' results are {row['error']:.1e} from that call's{'' if row['accurate'] else ': WRONG'}.",
        f"  A model, not a measurement, of {_MODELLED_LENGTH} tokens:",
        tables.aligned([["link", "GPUs", "step s", "of linear"], *modelled], "  "),
    )
    return "\n".join(lines)
