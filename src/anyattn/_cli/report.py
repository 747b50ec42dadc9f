"""A race, printed and saved as it goes, for `bench` and `demo`."""

from __future__ import annotations

import sys
import time
from argparse import ArgumentTypeError
from pathlib import Path
from typing import Any

import torch

from .._bench import peers, timing
from .._bench.race import Rules, race
from .._bench.workloads import Workload
from .._device import describe
from . import tables, versions


def run(entries: dict[Workload, list[str]], rules: Rules, json_path: str | None, plans: bool) -> int:
    """The exit status is 0 if every answer of anyattn's was accurate."""
    text, start = sys.stderr if json_path == "-" else sys.stdout, time.monotonic()
    rows: list[tables.Row] = []
    report: dict[str, Any] = {**machine(rules.device), "workloads": rows}
    save(report, json_path)
    print(f"{report['device']}\n{versions.line(report['versions'])}", file=text, flush=True)

    def progress(message: str) -> None:
        sys.stderr.write(f"{time.monotonic() - start:4.0f} s  {message}\n")

    with torch.cuda.device(rules.device if rules.device.type == "cuda" else -1):
        for work, cells in race(entries, rules, progress):
            if not rows:  # only now is the device quiet
                report["product_tflops"] = timing.product_rate(rules.device, rules.budget / 4)
                print(f"A large matrix product runs at {tables.number(report['product_tflops'])} TFLOP/s.", file=text)
            rows.append({**work._asdict(), "kind": work.kind.value, "shape": str(work), "results": cells})
            print(f"\n{tables.workload(rows[-1], plans)}", file=text, flush=True)
            save(report, json_path)
    if len(rows) > 1 and (summary := tables.summary(rows)):
        print(f"\n{summary}", file=text)
    if json_path == "-":
        print(tables.as_json(report))
    ours = (cell for row in rows for cell in row["results"] if peers.is_ours(cell["contender"]))
    return int(any(cell["status"] != "ok" for cell in ours))


def machine(device: torch.device) -> dict[str, Any]:
    found = versions.versions()
    if device.type != "cuda":
        return {"device": f"{device.type}, {torch.get_num_threads()} threads", "versions": found}
    if cudnn := torch.backends.cudnn.version():
        found["cudnn"] = str(cudnn)
    return {"device": str(describe(device)), "versions": found}


def save(report: dict[str, Any], path: str | None) -> None:
    if path not in (None, "-"):
        try:
            Path(str(path)).write_text(tables.as_json(report) + "\n", encoding="utf-8")
        except OSError as error:
            raise ArgumentTypeError(f"--json {path} cannot be written: {error.strerror}") from None
