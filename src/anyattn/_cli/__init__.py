"""The command line. Each command is a module with `add_arguments(parser)` and `main(arguments) -> exit status`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from . import bench, demo, doctor, explain, run

_COMMANDS = {"demo": demo, "doctor": doctor, "explain": explain, "bench": bench, "run": run}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="anyattn", description="Fused attention for PyTorch that always runs.")
    parser.add_argument("--version", action="version", version=f"anyattn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition(": ")[2]
        command = commands.add_parser(name, help=summary.partition("\n")[0], description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(parser=command)
    words, program = list(argv), list[str]()
    if words[:1] == ["run"]:
        words[1:], program = run.split(words[1:])
    return parser.parse_args(words, argparse.Namespace(program=program))


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        return _COMMANDS[arguments.command].main(arguments)
    except argparse.ArgumentTypeError as error:
        arguments.parser.exit(2, f"anyattn {arguments.command}: error: {error}\n")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
    return 130
