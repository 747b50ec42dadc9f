"""`anyattn bench`: check and time attention beside every installed peer.

A step is forward plus backward. TFLOP/s counts visible scores only. Extra memory is the peak beyond inputs, output
and gradients. Errors are relative L2 against float64, on sampled rows and keys.
"""

from __future__ import annotations

import argparse
import sys
from argparse import ArgumentTypeError
from collections.abc import Sequence

from .._bench import peers, stand_in, workloads
from .._bench.race import Rules
from .._bench.workloads import GROUPS, Kind, Workload
from .._device import Device, describe
from .._features.scales import FLOAT8
from .._plan.select import BACKENDS
from . import ranks, report, shape, tables

_YARDSTICKS = {Kind.DECODE: "copy", Kind.HOST: "sdpa"}
_STAND_IN = "Stand-in: {} ran the kernels that anyattn plans for {}. Times and ratios on those cards will differ."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        help="names, groups or patterns (all that suit the device, but cards); shape flags alter them",
    )
    add("--list", action="store_true", help="show the workloads and stop")
    add(
        "--peers",
        action="append",
        metavar="PEER,...[=WORKLOAD,...]",
        help=f"of {', '.join(peers.PEERS)}, or none (all installed); repeat it to give each its own workloads",
    )
    add("--backend", default="auto", metavar="NAME,...", help=f"of auto, {', '.join(BACKENDS)} (auto)")
    add("--device", help="such as cpu or cuda:1 (the GPU if there is one)")
    add("--json", metavar="FILE", help="also write JSON, after each workload; - prints it in place of the tables")
    add("--plans", action="store_true", help="print anyattn's plan under each table")
    add("--seconds", type=shape.positive, metavar="S", help="of each measurement (0.1 on a GPU, otherwise 1)")
    add("--rounds", type=shape.count, metavar="N", help="of measurements, for a median (3 on a GPU, otherwise 1)")
    add("--timeout", type=shape.positive, metavar="S", help="for one library on one workload (300)")
    add("--jobs", type=shape.count, metavar="N", help="processes that compile at once (one a core)")
    add("--ranks", type=shape.count, metavar="N", help="time each rank of a ring of N, in place of the workloads")
    shape.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    if arguments.list:
        for group, members in GROUPS.items():
            print(f"{group}\n{tables.aligned([(work.name, str(work)) for work in members], '  ')}")
        return 0
    device = shape.present_device(arguments.device)
    if arguments.ranks:
        if arguments.workloads or arguments.peers or arguments.plans or arguments.rounds or "," in arguments.backend:
            raise ArgumentTypeError(
                "--ranks takes shape flags and one backend; no workloads, --peers, --plans or --rounds"
            )
        return ranks.main(arguments, device, _ours(arguments.backend).partition(":")[2] or None)
    entries = _entries(arguments, device.type == "cuda")
    for work in entries:
        _check(work, describe(device))
    given = device, arguments.seconds, arguments.timeout, arguments.jobs, arguments.rounds
    rules = Rules._make(value or usual for value, usual in zip(given, Rules.usual(device)))
    status = report.run(entries, rules, arguments.json, arguments.plans)
    if cards := dict.fromkeys(work.card.upper() for work in entries if work.card):
        note = _STAND_IN.format(describe(device), ", ".join(cards))
        print(f"\n{note}", file=sys.stderr if arguments.json == "-" else sys.stdout)
    return status


def _check(work: Workload, present: Device) -> None:
    if work.padded and (work.packed or work.mask != "full" or work.window is not None or not work.trains):
        raise ArgumentTypeError(f"{work.name} takes one length, and no --mask, --window, --queries or --page-size")
    if work.chosen and (work.packed or work.mask != "full" or work.window is not None):
        raise ArgumentTypeError(f"{work.name} takes one length, and no --mask or --window")
    if work.float8 and not FLOAT8:
        raise ArgumentTypeError(f"{work.name} needs float8, which this version of torch lacks")
    if work.latent and work.out_dim > work.dim:
        raise ArgumentTypeError(f"{work.name} reads v from k, so --dim cannot give v more columns than k")
    if work.card and (reason := stand_in.refusal(work.card, present)):
        raise ArgumentTypeError(f"{work.name}: {reason}")


def _select(patterns: Sequence[str]) -> list[Workload]:
    try:
        return workloads.select(part for pattern in patterns for part in pattern.split(","))
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def _entries(arguments: argparse.Namespace, gpu: bool) -> dict[Workload, list[str]]:
    if arguments.workloads:
        chosen = _select(arguments.workloads)
    elif shape.given(arguments):
        chosen = [shape.default(gpu)]
    else:
        chosen = _select([group for group in GROUPS if group not in ("cards", "cpu")] if gpu else ["cpu"])
        chosen = [work for work in chosen if FLOAT8 or not work.float8]
    ours = [_ours(name) for name in arguments.backend.split(",")]
    rivals = _rivals(arguments.peers, gpu)
    entries = {}
    for work in (shape.apply(arguments, work) for work in chosen):
        names = [name for name, where in rivals if where is None or work.name in where]
        if work.card and arguments.peers is None:
            names = peers.of_generation(work)
        if work.kind in _YARDSTICKS:
            names.append(_YARDSTICKS[work.kind])
        if not work.packed and work.window is None and arguments.peers is None and work.mask in ("causal", "full"):
            names = [name for name in names if name != "sdpa-mask"]  # nobody would build a mask for this
        entries[work] = list(dict.fromkeys(ours if work.kind is Kind.FIRST else ours + names))
    return entries


def _ours(backend: str) -> str:
    if backend not in ("auto", *BACKENDS):
        raise ArgumentTypeError(f"--backend is {backend!r}; it must be auto or one of {', '.join(BACKENDS)}")
    return peers.ours(None if backend == "auto" else backend)


def _rivals(flags: Sequence[str] | None, gpu: bool) -> list[tuple[str, set[str] | None]]:
    """Each peer, and the names of the workloads that it is held to, if any."""
    if flags is None:
        return [(name, None) for name in (peers.GPU_PEERS if gpu else peers.CPU_PEERS) if peers.PEERS[name].installed]
    found = []
    for flag in flags:
        names, _, patterns = flag.partition("=")
        for name in names.split(",") if names != "none" else ():
            if name not in peers.PEERS:
                raise ArgumentTypeError(f"--peers names {name!r}; the peers are {', '.join(peers.PEERS)}")
            if not peers.PEERS[name].installed:
                raise ArgumentTypeError(f"--peers names {name}, but {peers.PEERS[name].module} is not installed")
            found.append((name, {work.name for work in _select([patterns])} if patterns else None))
    return found
