"""`anyattn doctor`: check this installation, and that attention runs on it.

Give it a shape or a model's config.json to try that case. The exit status is 0 unless attention would not work.
The report leaves out your user name and home folder, so that you can paste it into an issue.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import textwrap
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from .._bench.worker import Failure, Worker
from .._bench.workloads import Workload
from .._plan.select import BACKENDS
from . import model_config, privacy, probes, shape, tables, versions
from .probes import Finding, Probes

_MODULES = {"triton": "triton", "xformers": "xformers", "flash-attn": "flash_attn"}
_OTHER_LIBRARIES = ("xformers", "flash-attn")  # each gets a process, which it may ruin
_SUBJECTS = ("driver", "nvrtc", "triton", "compiler", "cache", "settings", *_OTHER_LIBRARIES)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", nargs="?", metavar="MODEL", help=model_config.HELP)
    add("--device", help="such as cpu or cuda:1 (the GPU if there is one)")
    add("--json", action="store_true", help="print the report as JSON")
    add("--timeout", type=shape.positive, default=120.0, metavar="S", help="for each check (120)")
    shape.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the driver's check reports what torch says here
        device = shape.present_device(arguments.device)
    base = shape.default(gpu=device.type == "cuda")
    small = base._replace(name="small case", lengths=(200, 57, 1), heads=4, kv_heads=2, dim=64)
    works = [small]
    if arguments.config or shape.given(arguments):
        layers = model_config.layers(arguments.config, base) if arguments.config else [base]
        works = [shape.apply(arguments, work) for work in layers]

    def say(text: str) -> None:
        if not arguments.json:
            print(privacy.scrubbed(text), flush=True)

    report: dict[str, Any] = {"versions": versions.versions(), "device": str(device), "checks": {}, "cases": []}
    say(f"{versions.line(report['versions'])}\n")
    slow_to_compile = ["triton backend"] if device.type == "cuda" else []
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as scope:
        workers = {
            name: scope.enter_context(contextlib.closing(Worker(partial(Probes.quiet, device), arguments.timeout)))
            for name in ("ours", *_OTHER_LIBRARIES, *slow_to_compile)
        }
        for subject, finding in _findings(workers, small, threads):
            report["checks"][subject] = finding._asdict()
            say(_finding_text(subject, finding))
        for work in works:
            report["cases"].append(_case(workers["ours"], work))
            say(_case_text(report["cases"][-1]))
        finding = _examine(workers["ours"], "self-test")  # last, so that it covers the cases
        report["checks"]["self-test"] = finding._asdict()
        say(f"\n{_finding_text('self-test', finding)}")
    report["works"] = all(case["status"] in ("ok", "inaccurate") for case in report["cases"])
    say(f"\nAttention {'works' if report['works'] else 'DOES NOT WORK'} on {device}.")
    if arguments.json:
        print(tables.as_json(privacy.scrubbed(report)))
    return int(not report["works"])


def _findings(
    workers: dict[str, Worker], small: Workload, threads: ThreadPoolExecutor
) -> Iterator[tuple[str, Finding]]:
    """A subject that has a worker of its own is examined meanwhile."""
    checks = {subject: partial(_examine, subject=subject) for subject in _SUBJECTS}
    checks.update({f"{name} backend": partial(_backend, name=name, work=small) for name in BACKENDS})
    apart = {subject: threads.submit(checks[subject], workers[subject]) for subject in checks if subject in workers}
    for subject, check in checks.items():
        yield subject, apart[subject].result() if subject in apart else check(workers["ours"])


def _backend(worker: Worker, name: str, work: Workload) -> Finding:
    try:
        return worker.ask("backend", name, work)
    except Failure as failure:
        return Finding("problem", str(failure), probes.REPORT_IT)


def _examine(worker: Worker, subject: str) -> Finding:
    if subject in _MODULES and not _present(subject):
        return Finding("unused", "not installed")
    try:
        finding = worker.ask("examine", subject)
    except Failure as failure:
        finding = Finding("problem", str(failure), probes.remedy(subject))
    if finding.state == "problem" and subject in _OTHER_LIBRARIES and (cause := probes.mismatch(subject)):
        return finding._replace(detail=f"{cause}; {finding.detail}")
    return finding


def _present(subject: str) -> bool:
    """A bare folder is no package: FlashAttention 4 makes one named flash_attn."""
    spec = importlib.util.find_spec(_MODULES[subject])
    return spec is not None and (spec.origin is not None or versions.installed(subject) is not None)


def _case(worker: Worker, work: Workload) -> dict[str, Any]:
    try:
        found = worker.ask("case", work)
    except Failure as failure:
        found = {"status": "failed", "reason": str(failure)}
    return {"name": work.name, "shape": str(work), **found}


def _finding_text(subject: str, finding: Finding) -> str:
    text = f"{subject:<17}{'PROBLEM' if finding.state == 'problem' else finding.state:<9}{finding.detail}"
    return f"{text}\n{'':<17}{'remedy':<9}{finding.remedy}" if finding.state == "problem" else text


def _case_text(case: dict[str, Any]) -> str:
    if case["status"] == "failed":
        lines = [f"FAILED: {case['reason']}"]
    else:
        errors = ", ".join(f"{name} {error['found']:.1e}" for name, error in case["errors"].items())
        verdict = "within rounding" if case["status"] == "ok" else case["status"].upper()
        lines = [case["plan"], f"error against float64: {errors} ({verdict})"]
    if "peak_mib" in case:
        peak, extra = (tables.number(case[key]) for key in ("peak_mib", "extra_mib"))
        lines.append(f"memory: {peak} MiB at the peak, {extra} MiB of it beyond inputs, output and gradients")
    return f"\n{case['name']}: {case['shape']}\n" + textwrap.indent("\n".join(lines), "  ")
