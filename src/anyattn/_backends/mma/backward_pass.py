"""Launches backward.cu for each kernel of a `Config`, and finish.cu if tiles of keys have summed dQ."""

from __future__ import annotations

from ..._call import Gradients
from ..cuda import expression, key_gradients, prepare
from ..cuda.compiler import loaded
from ..cuda.structs import scores, slots, strided
from . import builds, grid, structs
from .config import Config

_SLOT, _SLOTS_A_BLOCK = 16, 4


def run(job: prepare.Job, config: Config) -> Gradients:
    call, _, upstream, lowered, learned, recorder = job
    (_, _, heads, dim), device, last = call.q.shape, call.q.device, config.kernels[-1]
    family = builds.family(config, device)
    programs = [loaded(builds.main(family, config, x, lowered.code), device.index, x.shared) for x in config.kernels]
    summed = heads * slots(call, _SLOT) * (len(programs) == 1)
    gradients, shared, mask, sums = prepare.run(job, family, config.operands, 0, 4 * summed * _SLOT * (dim + -dim % 16))
    split = key_gradients.parts_of_heads(gradients, last.tiling.rows, grid.workers(call, last))
    parts = key_gradients.Parts(gradients, split, recorder)
    operands = {"q": call.q, "k": call.k, "v": call.v, "d_out": upstream.d_out}
    for kernel, program in zip(config.kernels, programs):
        tiles, count = grid.of(call, kernel, mask, parts.heads if kernel.tiling.by_keys else 1)
        parameters = structs.Backward(
            **{name: strided(tensor) for name, tensor in operands.items()},
            **shared,
            grid=tiles,
            sums=sums,
            dq=gradients.dq,
            to=parts.struct(),
            scores=scores(call, lowered, *learned),
        )
        recorder.launch(program, count, parameters.field(), expression.captured(lowered).field())
    if summed:
        finish = structs.Finish(layout=shared["layout"], sums=sums, dq=gradients.dq, scale=lowered.slope_factor)
        recorder.launch(
            loaded(builds.finish(family, config), device.index, 0), -(-summed // _SLOTS_A_BLOCK), finish.field()
        )
    parts.finish(family, config.operands)
    return gradients
