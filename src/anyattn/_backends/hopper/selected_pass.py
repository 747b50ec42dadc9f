"""Launches selected_forward.cu and selected_backward.cu."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._call import Call, Gradients, Result
from ..._device import describe
from ..._score.lowering import Lowered, lower
from ..cuda import expression, lists, prepare, shares
from ..cuda.compiler import loaded
from ..cuda.structs import Struct, divisor, layout, results, saved, scores, strided
from ..tape import Recorder
from . import builds, structs
from .config import Config

_LEAST_KEYS = 128  # in a share


def forward(call: Call, config: Config, recorder: Recorder) -> Result:
    selection, lowered = _selection(call, recorder), lower(call, ())
    result, described = results(call, recorder)
    wanted = min(describe(recorder.device).processors // _tasks(call, config), selection.width // _LEAST_KEYS)
    split = shares.evenly(call, 1 if call.deterministic else max(1, wanted), recorder)
    parameters = structs.SelectedForward(
        selection=selection, shares=split, results=described, scores=scores(call, lowered)
    )
    _launch(config, lowered, _tasks(call, config) * split.most, parameters, recorder)
    every_row = layout(Call(call.q, call.q, call.q))
    parts = shares.Merge(layout=every_row, shares=split, results=described)
    shares.merge(call, builds.FAMILY, config.operands, parts, recorder)
    return result


def backward(job: prepare.Job, config: Config) -> Gradients:
    call, (out, stats), upstream, lowered, _, recorder = job
    joined = ("JOINED", True) in config.macros
    d_sinks, described = saved(call, stats, upstream.d_lse, recorder)
    dq = recorder.buffer(call.q.shape, call.q.dtype)
    dk, dv = recorder.buffer(call.k.shape, call.k.dtype), recorder.buffer(call.v.shape, call.v.dtype, zeroed=joined)
    sums: Any = [recorder.buffer(x.shape, zeroed=True) for x in (dk, dv)[: 2 - joined]]
    parameters = structs.SelectedBackward(
        selection=_selection(call, recorder),
        d_out=strided(upstream.d_out),
        out=out,
        saved=described,
        dq=dq,
        dk=sums[0],
        dv=sums[-1],
        centred=prepare.is_centred(job),
        scores=scores(call, lowered),
    )
    _launch(config, lowered, _tasks(call, config), parameters, recorder)
    for gradient, own in zip((dk, dv), sums):
        recorder.afterwards(Tensor.copy_, gradient, own)
    return Gradients(dq, dk, dv, None, d_sinks)


def _selection(call: Call, recorder: Recorder) -> structs.Selection:
    (batch, rows, heads, _), (keys, counts) = call.q.shape, lists.run(call, recorder)
    group = heads // call.k.shape[2]
    return structs.Selection(
        q=strided(call.q),
        k=strided(call.k),
        v=strided(call.v),
        keys=keys,
        counts=counts,
        head_step=batch * rows * (len(keys) > 1),
        width=keys.shape[2],
        size=divisor(call.k.shape[1]),
        queries=batch * rows,
        rows=rows,
        heads=heads,
        group=group,
        tiles=-(-group // 64),
    )


def _tasks(call: Call, config: Config) -> int:
    (batch, rows, heads, _), kv_heads = call.q.shape, call.k.shape[2]
    return batch * rows * kv_heads * -(-heads // kv_heads // config.block_q)


def _launch(config: Config, lowered: Lowered, tasks: int, parameters: Struct, recorder: Recorder) -> None:
    kernel = loaded(builds.main(config, lowered.code), recorder.device.index)
    blocks = min(tasks, describe(recorder.device).processors)
    recorder.launch(kernel, blocks, parameters.field(), expression.captured(lowered).field())
