"""Measurements as text."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Sequence
from typing import Any

from .._bench.peers import is_ours
from .._bench.race import Cell

Row = dict[str, Any]  # a workload and its cells, as JSON

# heading, key, factor
_COLUMNS = {
    "step": (
        ("forward ms", "forward_ms", 1),
        ("TFLOP/s", "forward_tflops", 1),
        ("step ms", "step_ms", 1),
        ("TFLOP/s", "step_tflops", 1),
        ("peak MiB", "peak_mib", 1),
        ("extra MiB", "extra_mib", 1),
    ),
    "forward": (("forward ms", "forward_ms", 1), ("TFLOP/s", "forward_tflops", 1), ("extra MiB", "extra_mib", 1)),
    "decode": (("forward ms", "forward_ms", 1), ("GB/s", "gb_per_s", 1), ("extra MiB", "extra_mib", 1)),
    "host": (("host us", "forward_ms", 1e3),),
    "first": (("empty cache s", "cold_s", 1), ("full cache s", "warm_s", 1)),
}


def as_json(report: object) -> str:
    """An infinite error becomes null, since JSON has no infinity."""
    return json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None), indent=1)


def number(value: float | None) -> str:
    """Three significant digits, or more for a large number."""
    return "-" if value is None else f"{value:.0f}" if abs(value) >= 99.95 else f"{value:#.3g}" if value else "0"


def aligned(lines: Sequence[Sequence[str]], indent: str = "") -> str:
    """Columns, the first flush left. A line of two entries is a name and a remark of any length."""
    full = [line for line in lines if len(line) > 2]
    widths = [max(len(line[0]) for line in lines), *(max(map(len, column)) for column in list(zip(*full))[1:])]
    padded = (
        [line[0].ljust(widths[0]), *(map(str.rjust, line[1:], widths[1:]) if len(line) > 2 else line[1:])]
        for line in lines
    )
    return "\n".join((indent + "  ".join(line)).rstrip() for line in padded)


def speeds(cell: Cell) -> list[float]:
    """Of the forward and, where it was timed, the step, in a unit that holds within one workload."""
    if "gb_per_s" in cell:
        return [cell["gb_per_s"]]
    return [1 / cell[key] for key in ("forward_ms", "step_ms") if key in cell]


def _ratios(ours: Cell, theirs: Sequence[float]) -> str:
    return ", ".join(f"{mine / other:.2f}x" for mine, other in zip(speeds(ours), theirs))


def _label(cell: Cell) -> str:
    backends = "+".join(dict.fromkeys(cell.get("backends", ())))
    return f"{cell['contender']} ({backends})" if backends and ":" not in cell["contender"] else cell["contender"]


def _error(cell: Cell) -> str:
    if "errors" not in cell:
        return "-"
    name, worst = max(cell["errors"].items(), key=lambda item: item[1]["found"] / item[1]["allowed"])
    sign = "<" if cell["status"] == "ok" else "ABOVE"
    return f"{name} {worst['found']:.1e} {sign} {worst['allowed']:.1e}"


def workload(row: Row, plans: bool) -> str:
    """Every contender on one workload."""
    columns, cells = _COLUMNS[row["kind"]], row["results"]
    ours: Cell = next((cell for cell in cells if is_ours(cell["contender"])), {})
    rivals = len(cells) > 1 and bool(speeds(ours))
    lines = [["", *(column[0] for column in columns), "worst error", "anyattn's speed" if rivals else ""]]
    for cell in cells:
        if cell["status"] in ("failed", "wrong"):
            lines.append([_label(cell), f"{cell['status']}: {cell.get('reason') or _error(cell)}"])
        elif cell["status"] != "skipped":
            figures = [number(cell[key] * factor if key in cell else None) for _, key, factor in columns]
            lines.append([_label(cell), *figures, _error(cell), "" if cell is ours else _ratios(ours, speeds(cell))])
    skipped = [f"{c['contender']} {c['reason'].replace(':', '')}" for c in cells if c["status"] == "skipped"]
    parts = [cell["plan"] for cell in cells if plans and "plan" in cell]
    parts += [aligned(lines), *([f"({'; '.join(skipped)})"] if skipped else [])]
    return f"{row['name']}: {row['shape']}\n" + textwrap.indent("\n".join(parts), "  ")


def fastest_peers(row: Row) -> list[Cell]:
    """For the forward and for the step. Decoding is held to the copy."""
    timed = [cell for cell in row["results"] if not is_ours(cell["contender"]) and speeds(cell)]
    timed = [cell for cell in timed if cell["contender"] == "copy"] or timed
    passes = [[cell for cell in timed if len(speeds(cell)) > n] for n in range(2)]  # a peer may have no backward
    return [max(cells, key=lambda cell: speeds(cell)[n]) for n, cells in enumerate(passes) if cells]


def summary(rows: Sequence[Row]) -> str:
    """anyattn's speed over the fastest peer's."""
    lines = [["anyattn over the fastest peer", "forward", "peer", "step", "peer"]]
    for row in rows:
        best = fastest_peers(row)
        for cell in row["results"]:
            if is_ours(cell["contender"]) and speeds(cell) and best:
                line = [row["name"] + cell["contender"].removeprefix("anyattn")]
                for n, peer in enumerate(best):
                    line += [f"{speeds(cell)[n] / speeds(peer)[n]:.2f}x", peer["contender"]]
                lines.append([*line, "", ""][:5])
    return aligned(lines) if len(lines) > 1 else ""
