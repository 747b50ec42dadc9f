"""The lines that `anyattn run` prints at exit: what anyattn served, and what was left to others.

The outermost Python process prints them. Those below it add their counts to a file of its making.
"""

from __future__ import annotations

import atexit
import os
import sys

_FILE = "_ANYATTN_RUN_COUNTS"  # the outermost process's id, a colon, and the file's path
_COUNTERS = {"served": "anyattn._dispatch", "left": "anyattn.compat._tally"}


def start() -> None:
    if _FILE not in os.environ:
        # Importing tempfile would fix its folder before the program can choose one.
        folder = os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp"
        path = os.path.abspath(os.path.join(folder, f"anyattn-run-{os.urandom(12).hex()}"))
        try:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        except OSError:
            path = ""  # each process speaks for itself
        os.environ[_FILE] = f"{os.getpid()}:{path}"
    owner, _, path = os.environ[_FILE].partition(":")

    def finish() -> None:
        _finish(owner, path)

    def forked() -> None:
        _take()  # those are the parent's
        if util := sys.modules.get("multiprocessing.util"):  # its forked workers skip atexit
            util.register_after_fork(finish, lambda _: util.Finalize(None, finish, exitpriority=-100))

    atexit.register(finish)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=forked)


def _take() -> list[str]:
    """This process's counts as lines of the file. They start again from nothing."""
    lines = []
    for name, module in _COUNTERS.items():
        counter = getattr(sys.modules.get(module), name, {})
        lines += [f"{name}\t{count}\t{what}\n" for what, count in counter.items()]
        counter.clear()
    return lines


def _finish(owner: str, path: str) -> None:
    lines, outermost = _take(), owner == str(os.getpid())
    try:
        with open(os.open(path, os.O_RDWR | os.O_APPEND), "r+", encoding="utf-8") as file:
            if not outermost:
                file.write("".join(lines))
                return
            lines += file.readlines()
        os.remove(path)
    except OSError:  # the outermost process has ended, or is on another machine
        pass
    # A shell script may start many small Python programs that have nothing to do with attention.
    is_the_program = os.environ.get("_ANYATTN_RUN_PID") == owner or "torch" in sys.modules
    if (lines or (outermost and is_the_program)) and sys.stderr is not None and not sys.stderr.closed:
        sys.stderr.write(_summary(lines))


def _summary(lines: list[str]) -> str:
    totals: dict[str, dict[str, int]] = {name: {} for name in _COUNTERS}
    for line in lines:
        name, count, what = line.rstrip("\n").split("\t", 2)
        totals[name][what] = totals[name].get(what, 0) + int(count)
    served, left = (sorted(counts.items(), key=lambda item: -item[1]) for counts in totals.values())
    text = "anyattn run: served no attention call\n"
    if served:
        backends = ", ".join(f"{count} on {backend}" for backend, count in served)
        text = f"anyattn run: served attention passes (forward or backward): {backends}\n"
    if left:
        text += f"anyattn run: {'; '.join(f'{what}: {count}' for what, count in left)}\n"
    return text
