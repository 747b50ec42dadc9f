"""What is compiled for a call: a `Config`'s kernels, each with the call's expressions."""

from __future__ import annotations

from pathlib import Path

from ..._call import Call
from ..._score.lowering import Code, Lowered, lower
from ..cuda import cells, expression
from ..cuda.compiler import Build, Family
from . import structs
from .config import Config

FAMILY = Family(Path(__file__).with_name("kernels"), "sm_90a")
_PARAMETERS = {
    **dict.fromkeys(("forward", "forward_wide"), structs.Forward),
    **{"backward": structs.Backward, "backward_slab": structs.SlabBackward},
    **{"prepare": structs.Prepare, "finish": structs.Finish},
}


def main(config: Config, code: Code) -> Build:
    macros = config.operands + config.macros
    return Build(FAMILY, config.name, macros, _PARAMETERS[config.name], expression.header(code), "scores.given")


def small(config: Config, name: str) -> Build:
    """prepare.cu, or finish.cu."""
    return Build(FAMILY, name, config.operands, _PARAMETERS[name])


def learned(call: Call, bias_needs_grad: bool) -> list[str]:
    return ["bias"] * bias_needs_grad + ["captured"] * (call.captured is not None)


def of_step(call: Call, config: Config, lowered: Lowered) -> tuple[Build, ...]:
    """From a forward pass, all the kernels that a training step is likely to need, the slowest to compile first."""
    later = config.backward
    assert later is not None
    code = lower(call, call.terms, True, learned(call, call.bias is not None and call.bias.requires_grad)).code
    found = [main(later, code), main(config, lowered.code), small(later, "prepare")]
    found += [small(later, "finish")] * (later.name == "backward")
    return (*found, cells.build(FAMILY, lowered)) if call.terms else tuple(found)
