"""What is compiled for a call: a `Config`'s kernels, each with the call's expressions."""

from __future__ import annotations

from pathlib import Path

from ..._call import Call
from ..._score.lowering import Code, Lowered
from ..cuda import cells, expression, passes, prepare
from ..cuda.compiler import Build, Family
from . import structs
from .config import Config

FAMILY = Family(Path(__file__).with_name("kernels"), "sm_90a", 90, wgmma=True)
_PARAMETERS = {
    **dict.fromkeys(("forward", "forward_wide"), structs.Forward),
    **dict.fromkeys(("backward", "backward_wide"), structs.Backward),
    "backward_slab": structs.SlabBackward,
    **{"selected_forward": structs.SelectedForward, "selected_backward": structs.SelectedBackward},
    "forward_eight": structs.ForwardEight,
}


def main(config: Config, code: Code) -> Build:
    macros = config.operands + config.macros
    parameters = structs.Serving if config.serves else _PARAMETERS[config.name]
    captured = "plain.scores.given" if parameters is structs.ForwardEight else "scores.given"
    return Build(FAMILY, config.name, macros, parameters, expression.header(code), captured)


def rounding(config: Config) -> Build:
    return Build(FAMILY, "round_blocks", (*config.operands, ("BLOCK_KV", config.block_kv)), structs.Round)


def finish(config: Config) -> Build:
    return Build(FAMILY, "finish", config.operands, structs.Finish)


def of_step(call: Call, config: Config, lowered: Lowered) -> tuple[Build, ...]:
    """From a forward pass, all the kernels that a training step is likely to need, the slowest to compile first."""
    later = config.backward
    assert later is not None
    found = [
        main(later, passes.likely_backward(call)),
        main(config, lowered.code),
        prepare.build(FAMILY, later.operands),
    ]
    found += [finish(later)] * later.finishes
    return (*found, cells.build(FAMILY, lowered)) if call.terms else tuple(found)
