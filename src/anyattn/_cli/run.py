"""`anyattn run`: run a program, unedited, with its attention calls served by anyattn.

The Python processes that it starts are patched too. At exit it says on stderr what was served.
"""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import subprocess
import sys
from argparse import ArgumentTypeError
from pathlib import Path

from ..compat._importing import Finder
from ..compat._patching import NAMES, OPTIONAL, defaults, patch

_STARTUP = Path(__file__).with_name("startup")  # holds the sitecustomize that reads the variables below
_PATCHES, _PID = "_ANYATTN_RUN_PATCHES", "_ANYATTN_RUN_PID"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "anyattn run [--patch NAME,...] (script.py | -m module | command) [arguments]"
    names = f"any of {', '.join(NAMES + OPTIONAL)} (all; the last {len(OPTIONAL)} only if they are installed)"
    parser.add_argument("--patch", default=",".join(defaults()), metavar="NAME,...", help=names)


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Our own flags, and the program with its arguments, which argparse must not see."""
    end = 0
    while end < len(words) and words[end].startswith("-") and not words[end].startswith("-m"):
        if words[end] == "--":
            return words[:end], words[end + 1 :]
        end += 2 if words[end] == "--patch" else 1
    return words[:end], words[end:]


def main(arguments: argparse.Namespace) -> int:
    command = _command(arguments.program)
    request = f"{arguments.patch}:{','.join(_packages(arguments.patch.split(',')))}"
    search_path = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, "PYTHONPATH": search_path, _PATCHES: request, _PID: str(os.getpid())}
    if os.name == "nt":  # its exec returns to the shell at once
        return subprocess.call(command, env=environment)
    # Python ignores these two as it starts, and a signal that is ignored stays so across exec.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execve(command[0], command, environment)
    except OSError as error:
        raise ArgumentTypeError(f"{command[0]} cannot be run: {error.strerror}") from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _packages(names: list[str]) -> set[str]:
    """The top-level packages that these patches supply or edit."""
    try:
        with patch(*names, *OPTIONAL):
            finders = [finder for finder in sys.meta_path if isinstance(finder, Finder)]
            return {module.partition(".")[0] for finder in finders for module in (*finder.supplied, *finder.watched)}
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def _command(program: list[str]) -> list[str]:
    if program in ([], ["-m"]):
        raise ArgumentTypeError("name a script, -m and a module, or a command")
    target = program[0]
    executable = None if target.endswith(".py") else shutil.which(target)
    if executable is not None:
        return [executable, *program[1:]]
    if not target.startswith("-m") and not os.path.exists(target):
        raise ArgumentTypeError(f"{target} is neither a file nor a command")
    unbuffered = getattr(sys.stdout, "write_through", False)  # torchrun starts its workers with -u
    return [sys.executable, *["-u"] * unbuffered, *["-O"] * sys.flags.optimize, *program]
