"""Launches short_forward.cu and short_backward.cu."""

from __future__ import annotations

from ..._call import Call, Gradients, Result
from ..._score.lowering import Lowered, lower
from ..cuda import expression, prepare
from ..cuda.compiler import compile_together, loaded
from ..cuda.structs import Struct, layout, results, scores, strided
from ..driver import Address
from ..tape import Recorder
from . import builds, grid, structs
from .config import Config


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
    delta = recorder.buffer(stats.shape[1:])
    parameters = structs.ShortBackward(
        **_operands(call),
        d_out=strided(upstream.d_out),
        shift=stats,
        log_sum=Address(stats, 4 * delta.numel()),
        d_lse=None if upstream.d_lse is None else upstream.d_lse.contiguous(),
        out=out if upstream.partial else None,
        delta=delta,
        dq=dq,
        dk=dk,
        dv=dv,
        scores=scores(call, lowered, *learned),
    )
    _launch(call, config, lowered, parameters, recorder)
    return Gradients(dq, dk, dv, None, None, delta)


def _operands(call: Call) -> dict[str, Struct]:
    return {"q": strided(call.q), "k": strided(call.k), "v": strided(call.v), "layout": layout(call)}


def _launch(call: Call, config: Config, lowered: Lowered, parameters: Struct, recorder: Recorder) -> None:
    (batch, _, heads, _), device, (kernel,) = call.q.shape, recorder.device, config.kernels
    build = builds.main(builds.family(config, device), config, kernel, lowered.code)
    blocks = heads * min(batch, max(1, grid.workers(call, kernel) // heads))
    recorder.launch(
        loaded(build, device.index, kernel.shared), blocks, parameters.field(), expression.captured(lowered).field()
    )
