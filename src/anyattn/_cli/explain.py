"""`anyattn explain`: show which kernels a call would use and why no faster ones, here or on another card."""

from __future__ import annotations

import argparse
import textwrap
from argparse import ArgumentTypeError

import torch

from .._bench.operands import Pattern
from .._device import CARDS
from .._plan.select import BACKENDS
from . import model_config, shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", nargs="?", metavar="MODEL", help=model_config.HELP)
    add("--device", help=f"one that is present, such as cuda:1, or a card: {', '.join(CARDS)}")
    add("--backend", choices=list(BACKENDS), help="fail, with the reasons, unless this one can run the call")
    add("--dropout", type=_probability, default=0.0, metavar="P", help="of the attention weights (0)")
    shape.add_arguments(parser)


def _probability(text: str) -> float:
    if not 0 <= (number := float(text)) < 1:
        raise ArgumentTypeError(f"{text!r} is not a probability from 0 to below 1")
    return number


def main(arguments: argparse.Namespace) -> int:
    card = (arguments.device or "").lower()
    card = card if card in CARDS else None
    try:
        device = torch.device("cpu") if card else shape.present_device(arguments.device)
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"{error}. The cards that need not be present are {', '.join(CARDS)}") from None
    base = shape.default(gpu=(card or device.type) != "cpu")
    status = 0
    for work in model_config.layers(arguments.config, base) if arguments.config else [base]:
        work = shape.apply(arguments, work)
        try:
            plan = str(Pattern(work, device).plan(arguments.backend, card, arguments.dropout))
        except ValueError as refusal:
            plan, status = str(refusal), 1
        dropout = f", dropout {arguments.dropout}" if arguments.dropout else ""
        print(f"{work.name}: {work}{dropout}\n{textwrap.indent(plan, '  ')}")
    return status
