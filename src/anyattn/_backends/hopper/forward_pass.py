"""Launches forward.cu or forward_wide.cu."""

from __future__ import annotations

from ..._call import Call, Result
from ..._device import describe
from ..._score.lowering import lower
from ..cuda import cells, expression
from ..cuda.compiler import compile_together, loaded
from ..cuda.structs import layout, results, scores
from ..tape import Recorder
from . import builds, structs
from .config import Config


def run(call: Call, config: Config, recorder: Recorder) -> Result:
    q, k, v = call[:3]
    (_, _, heads, dim), (_, columns, kv_heads, value_dim), device = q.shape, v.shape, q.device
    lowered = lower(call, call.terms)
    if q.requires_grad:
        compile_together(builds.of_step(call, config, lowered))
    kernel = loaded(builds.main(config, lowered.code), device.index)
    result, described = results(call, recorder)
    blocks = describe(device).processors
    if config.name == "forward_wide":
        blocks, q_box, k_box, v_box = blocks - blocks % 2, 64, config.block_kv // 2, 32
    else:
        q_box, k_box, v_box = config.block_q, config.block_kv, config.block_kv
    mask = cells.survey(call, lowered, builds.FAMILY, recorder)
    lists = structs.lists(recorder, mask, blocks, -(-columns // config.block_kv))
    parameters = structs.Forward(
        q=structs.source(q, q_box),
        k=structs.source(k, k_box),
        v=structs.source(v, v_box),
        layout=layout(call),
        schedule=structs.schedule(
            recorder, 2 * (dim + value_dim), heads=heads, sharers=heads // kv_heads, query_heads=1, lists=lists
        ),
        results=described,
        scores=scores(call, lowered),
    )
    recorder.launch(kernel, blocks, parameters.field(), expression.captured(lowered).field())
    return result
