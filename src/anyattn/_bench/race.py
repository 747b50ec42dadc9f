"""Benchmarks several libraries. All compile at once, each in its own processes, and then are timed one at a time."""

from __future__ import annotations

import contextlib
import os
import statistics
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Callable, NamedTuple, Optional

import torch

from .._device import describe
from . import peers, sampled, stand_in, timing
from .operands import forward_flop
from .trial import Trial
from .worker import Failure, Fatal, Worker, describe_error
from .workloads import Kind, Workload

Cell = dict[str, Any]  # what is known of one contender on one workload, as JSON
Team = tuple[str, Optional[str]]  # a contender and the card that it plans for. No process serves two teams

_MEMORY_A_JOB = 4 << 30  # of the card, while all compile at once
_NOT_TIMED = ("skipped", "failed", "wrong")


class Rules(NamedTuple):
    device: torch.device
    budget: float  # seconds for one measurement
    timeout: float  # seconds for one contender on one workload
    jobs: int  # processes that compile at once
    rounds: int  # how often to repeat each measurement, since the speeds of a GPU and its host keep changing

    @classmethod
    def usual(cls, device: torch.device) -> Rules:
        if device.type != "cuda":
            return cls(device, 1.0, 300.0, 1, 1)
        return cls(device, 0.1, 300.0, max(1, min(os.cpu_count() or 1, describe(device).memory // _MEMORY_A_JOB)), 3)


class Lane:
    """The object in a worker process. It runs one contender on its workloads."""

    def __init__(self, contender: str, card: str | None, device: torch.device) -> None:
        if card is not None:
            stand_in.begin(card)
        self._contender, self._device = contender, device
        self._trials: dict[Workload, Trial] = {}
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)

    def start(self) -> None:
        torch.zeros(1, device=self._device)

    def answer(self, work: Workload) -> Cell:
        return self._guarded(work, Trial.answer)

    def timings(self, work: Workload, budget: float) -> Cell:
        return self._guarded(work, lambda trial: trial.timings(budget))

    def _guarded(self, work: Workload, action: Callable[[Trial], Cell]) -> Cell:
        with warnings.catch_warnings(record=True) as caught:
            try:
                if work not in self._trials:
                    self._trials[work] = Trial(self._contender, work, self._device)
                return action(self._trials[work])
            except Exception as error:
                reason = describe_error(error)
            finally:
                self._release()
        if "No available kernel" in reason:  # torch gives its reasons as warnings, among others about disabled kernels
            hints = [str(warning.message).partition(" (Triggered")[0] for warning in caught]
            reason = " ".join(hint for hint in hints if "because" not in hint and "disabled" not in hint) or reason
        raise Failure(reason)

    def _release(self) -> None:
        try:
            timing.synchronize(self._device)
        except RuntimeError as error:  # a fault in a kernel ruins the process's context
            raise Fatal(describe_error(error)) from None
        torch.cuda.empty_cache()


def race(
    entries: dict[Workload, list[str]], rules: Rules, progress: Callable[[str], None]
) -> Iterator[tuple[Workload, list[Cell]]]:
    """Gives each workload's cells as soon as they are measured."""
    with contextlib.ExitStack() as scope:
        # Leaving the scope ends the workers first, which frees any thread that waits for one.
        threads = scope.enter_context(ThreadPoolExecutor(rules.jobs))
        heats = _Heats(rules, scope, progress)
        heats.prepare(entries, threads)
        for work, contenders in entries.items():
            yield work, heats.measure(work, contenders)


class _Heats:
    """The parent's side of a race. It starts the workers, checks their answers and collects their timings."""

    def __init__(self, rules: Rules, scope: contextlib.ExitStack, progress: Callable[[str], None]) -> None:
        self._rules, self._scope, self._progress = rules, scope, progress
        self._workers: dict[tuple[Workload, str], list[Worker]] = {}
        self._answers: dict[tuple[Workload, str], Cell] = {}
        self._referees: dict[Workload, sampled.Referee] = {}
        self._stopped = False

    def prepare(self, entries: dict[Workload, list[str]], threads: ThreadPoolExecutor) -> None:
        queues: dict[Team, list[Workload]] = {}
        tasks: list[Callable[[], None]] = []
        for work, contenders in entries.items():
            for contender in contenders:
                team = contender, work.card if peers.is_ours(contender) else None
                if work.kind is Kind.FIRST:
                    self._workers[work, contender] = workers = self._sharing_an_empty_cache(team)
                    tasks += [partial(self._start, worker) for worker in workers]
                elif peers.refusal(contender, work) is None:
                    queues.setdefault(team, []).append(work)
        self._total = sum(map(len, queues.values()))
        for team, count in _shares(queues, self._rules.jobs).items():
            for lane in range(count):
                contender, worker, works = team[0], self._worker(team), queues[team][lane::count]
                self._workers.update({(work, contender): [worker] for work in works})
                tasks.insert(0, partial(self._answer_all, worker, contender, works))
        self._scope.callback(setattr, self, "_stopped", True)
        futures = [threads.submit(task) for task in tasks]
        for work in entries:
            with contextlib.suppress(torch.cuda.OutOfMemoryError):  # there is room once the others have finished
                self._referee(work)
        for future in futures:
            future.result()

    def measure(self, work: Workload, contenders: list[str]) -> list[Cell]:
        """Contenders take turns, and each figure is the median of its rounds."""
        cells = [self._judged(work, contender) for contender in contenders]
        if work.kind is Kind.FIRST:
            return cells
        rounds: list[list[Cell]] = [[] for _ in cells]
        for _ in range(self._rules.rounds):
            for cell, found in zip(cells, rounds):
                if cell["status"] not in _NOT_TIMED:
                    try:
                        found.append(self._workers[work, cell["contender"]][0].ask("timings", work, self._rules.budget))
                    except Failure as failure:
                        cell.update(status="failed", reason=str(failure))
        for cell, found in zip(cells, rounds):
            if cell["status"] not in _NOT_TIMED:
                cell.update({name: statistics.median(each[name] for each in found) for name in found[0]})
                cell.update(_rates(work, cell))
        return cells

    def _judged(self, work: Workload, contender: str) -> Cell:
        """The contender's cell, with its answer checked. A workload of `Kind.FIRST` gets its times here too."""
        cell: Cell = {"contender": contender}
        if (reason := peers.refusal(contender, work)) is not None:
            return {**cell, "status": "skipped", "reason": reason}
        worker, *others = self._workers[work, contender]
        answer = self._answers.get((work, contender))
        if answer is None or "out of memory" in answer.get("reason", ""):  # it had to share the card
            answer = self._answer(worker, work)
        cell.update({"status": "ok", **answer})
        if (samples := cell.pop("samples", None)) is not None:
            cell.update(sampled.report(self._referee(work).judge(samples)))
        if cell["status"] in _NOT_TIMED or work.kind is not Kind.FIRST:
            return cell
        try:
            return {**cell, "cold_s": cell["first_s"], "warm_s": others[0].ask("answer", work)["first_s"]}
        except Failure as failure:
            return {**cell, "status": "failed", "reason": str(failure)}

    def _worker(self, team: Team, environment: dict[str, str] | None = None) -> Worker:
        # Inductor's pool of compilers in each of many processes would only slow their start.
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1", **(environment or {})}
        worker = Worker(partial(Lane, *team, self._rules.device), self._rules.timeout, environment)
        self._scope.callback(worker.close)
        return worker

    def _sharing_an_empty_cache(self, team: Team) -> list[Worker]:
        folder = self._scope.enter_context(tempfile.TemporaryDirectory(prefix="anyattn-bench-"))
        return [self._worker(team, cache_variables(folder)) for _ in range(2)]

    def _start(self, worker: Worker) -> None:
        with contextlib.suppress(Failure):  # it fails again at its turn, and is reported then
            if not self._stopped:
                worker.ask("start")

    def _answer_all(self, worker: Worker, contender: str, works: Sequence[Workload]) -> None:
        for work in works:
            if self._stopped:
                return
            self._answers[work, contender] = answer = self._answer(worker, work)
            state = answer.get("reason") or f"ran in {answer['first_s']:.1f} s"
            self._progress(f"[{len(self._answers)}/{self._total}] {work.name}, {contender}: {state[:200]}")

    def _answer(self, worker: Worker, work: Workload) -> Cell:
        try:
            return worker.ask("answer", work)
        except Failure as failure:
            return {"status": "failed", "reason": str(failure)}

    def _referee(self, work: Workload) -> sampled.Referee:
        if work not in self._referees:
            try:
                self._referees[work] = sampled.Referee(work, self._rules.device)
            finally:
                torch.cuda.empty_cache()
        return self._referees[work]


def cache_variables(folder: str | os.PathLike[str]) -> dict[str, str]:
    """The environment that puts every compile cache in a folder."""
    return {name: os.path.join(folder, name) for name in ("ANYATTN_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")}


def _shares(queues: dict[Team, list[Workload]], jobs: int) -> dict[Team, int]:
    """Processes for each team: one, and the spare ones to those with the most to compile."""
    shares = dict.fromkeys(queues, 1)
    seconds = {team: peers.compile_seconds(team[0]) * len(queues[team]) for team in queues}
    slow = [team for team in queues if seconds[team]]
    while sum(shares.values()) < jobs and (slow := [team for team in slow if shares[team] < len(queues[team])]):
        shares[max(slow, key=lambda team: seconds[team] / shares[team])] += 1
    return shares


def _rates(work: Workload, cell: Cell) -> Cell:
    if work.kind is Kind.DECODE:
        moved = 2 * work.cache_bytes if cell["contender"] == "copy" else work.read_bytes
        return {"gb_per_s": moved / cell["forward_ms"] / 1e6}
    if work.kind is Kind.HOST:
        return {}
    flop = forward_flop(work)
    rates = {"forward_tflops": flop / cell["forward_ms"] / 1e9}
    return {**rates, "step_tflops": 3.5 * flop / cell["step_ms"] / 1e9} if "step_ms" in cell else rates
