"""Launches short_forward.cu and short_backward.cu."""

from __future__ import annotations

from ..._call import Call, Gradients, Result
from ..._score.lowering import Lowered, lower
from ..cuda import expression, key_gradients, prepare
from ..cuda.compiler import compile_together, loaded
from ..cuda.structs import Struct, layout, results, saved, scores, strided
from ..tape import Recorder
from . import builds, grid, structs
from .config import Config

_START_AND_END = 2  # what they cost a block that streams, in tiles


def forward(call: Call, config: Config, recorder: Recorder) -> Result:
    lowered = lower(call, call.terms)
    if call.q.requires_grad:
        compile_together(builds.of_step(builds.family(config, recorder.device), call, config, lowered))
    result, described = results(call, recorder)
    parameters = structs.ShortForward(**_operands(call), results=described, scores=scores(call, lowered))
    _launch(call, config, lowered, parameters, recorder)
    return result


def backward(job: prepare.Job, config: Config) -> Gradients:
    call, (out, stats), upstream, lowered, learned, recorder = job
    dq, dk, dv = [recorder.buffer(tensor.shape, tensor.dtype) for tensor in call[:3]]
    d_sinks, described = saved(call, stats, upstream.d_lse, recorder)
    gradients = Gradients(dq, dk, dv, None, d_sinks)
    parts = key_gradients.Parts(gradients, _parts(call, config) * dq.shape[2] // dk.shape[2], recorder, True)
    parameters = structs.ShortBackward(
        **_operands(call),
        d_out=strided(upstream.d_out),
        saved=described,
        out=out if upstream.partial else None,
        dq=dq,
        to=parts.struct(),
        scores=scores(call, lowered, *learned),
    )
    _launch(call, config, lowered, parameters, recorder)
    parts.finish(builds.family(config, recorder.device), config.operands)
    return gradients


def _operands(call: Call) -> dict[str, Struct]:
    return {"q": strided(call.q), "k": strided(call.k), "v": strided(call.v), "layout": layout(call)}


def _parts(call: Call, config: Config) -> int:
    """How many blocks share the queries of a head: the number with which the last wave of blocks ends soonest."""
    (batch, rows, heads, _), (kernel,) = call.q.shape, config.kernels
    tiles, workers = -(-rows // kernel.tiling.rows), grid.workers(call, kernel)

    def time(parts: int) -> int:
        return -(-batch * heads * parts // workers) * (-(-tiles // parts) + _START_AND_END)

    return min(range(1, min(tiles, workers) + 1), key=time)


def _launch(call: Call, config: Config, lowered: Lowered, parameters: Struct, recorder: Recorder) -> None:
    (batch, _, heads, _), device, (kernel,) = call.q.shape, recorder.device, config.kernels
    build = builds.main(builds.family(config, device), config, kernel, lowered.code)
    at_once = min(batch, max(1, grid.workers(call, kernel) // heads))
    blocks = heads * (batch * _parts(call, config) if kernel.tiling.streams else at_once)
    recorder.launch(
        loaded(build, device.index, kernel.shared), blocks, parameters.field(), expression.captured(lowered).field()
    )
