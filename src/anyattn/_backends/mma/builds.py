"""What is compiled for a call: a `Config`'s kernels, each with the call's expressions."""

from __future__ import annotations

from pathlib import Path

import torch

from ..._call import Call
from ..._device import describe
from ..._score.lowering import Code, Lowered
from ..cuda import cells, expression, nvrtc, passes, prepare
from ..cuda.compiler import Build, Family
from . import structs, tiling
from .config import Config, Kernel

_PARAMETERS = {"forward": structs.Forward, "backward": structs.Backward}
_PARAMETERS.update(slab_scores=structs.SlabBackward, slab_products=structs.SlabBackward)
_PARAMETERS.update(short_forward=structs.ShortForward, short_backward=structs.ShortBackward)


def family(config: Config, device: torch.device) -> Family:
    """They compile for the card at hand, whichever card they were planned for."""
    return Family(Path(__file__).with_name("kernels"), nvrtc.target(describe(device).capability), config.generation)


def main(family: Family, config: Config, kernel: Kernel, code: Code) -> Build:
    """Only the first kernel of a backward pass adds to the gradients of other tensors."""
    name = kernel.tiling.name
    limits = ("SHARED_ROOM", kernel.shared), ("OCCUPANCY", kernel.occupancy)
    macros = (*config.operands, *config.options, *tiling.macros(kernel.tiling), *limits)
    code = code if kernel is config.kernels[0] else code._replace(gradients=())
    return Build(family, name, macros, _PARAMETERS[name], expression.header(code), "scores.given")


def finish(family: Family, config: Config) -> Build:
    return Build(family, "finish", config.operands, structs.Finish)


def of_step(family: Family, call: Call, config: Config, lowered: Lowered) -> tuple[Build, ...]:
    """From a forward pass, all the kernels that a training step is likely to need, the slowest to compile first."""
    later, code = config.backward, passes.likely_backward(call)
    assert later is not None
    found = [main(family, later, kernel, code) for kernel in later.kernels]
    found += [main(family, config, config.kernels[0], lowered.code)]
    if later.is_short:
        return tuple(found)
    found += [prepare.build(family, later.operands)] + [finish(family, later)] * (len(later.kernels) == 1)
    return (*found, cells.build(family, lowered)) if call.terms else tuple(found)
