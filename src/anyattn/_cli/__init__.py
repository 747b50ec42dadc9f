"""The command line. Each command is a module with `add_arguments(parser)` and `main(arguments) -> exit status`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from . import bench

_COMMANDS = {"bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="anyattn", description="Fused attention for PyTorch that always runs.")
    parser.add_argument("--version", action="version", version=f"anyattn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition(": ")[2]
        command = commands.add_parser(name, help=summary.partition("\n")[0], description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(parser=command)
    arguments = parser.parse_args(argv)
    try:
        return _COMMANDS[arguments.command].main(arguments)
    except argparse.ArgumentTypeError as error:
        arguments.parser.exit(2, f"anyattn {arguments.command}: error: {error}\n")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
    return 130
