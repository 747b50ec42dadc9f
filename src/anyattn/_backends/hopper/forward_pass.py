"""Launches forward.cu or forward_wide.cu."""

from __future__ import annotations

from ..._call import Call, Result
from ..._device import describe
from .. import faults
from ..driver import Address, Format
from ..tape import Recorder
from . import structs
from .compiler import compile_together, loaded
from .config import Config

_OUTPUTS = Format("5Q")


def run(call: Call, config: Config, recorder: Recorder) -> Result:
    q, k, v = call[:3]
    (batch, rows, heads, dim), (_, _, kv_heads, value_dim), device = q.shape, v.shape, q.device
    if q.requires_grad:
        compile_together(config.step)
    kernel = loaded(config.kernel, device.index)
    out = recorder.buffer((batch, rows, heads, value_dim), q.dtype)
    stats = recorder.buffer((2, batch, heads, rows))
    blocks = describe(device).processors
    if config.kernel.name == "forward_wide":
        blocks, q_box, k_box, v_box = blocks - blocks % 2, 64, config.block_kv // 2, 32
    else:
        q_box, k_box, v_box = config.block_q, config.block_kv, config.block_kv
    report = None if call.checked else Address(None, faults.memory().data_ptr())
    recorder.launch(
        kernel,
        blocks,
        structs.source(q, q_box),
        structs.source(k, k_box),
        structs.source(v, v_box),
        structs.layout(call),
        structs.scores(call.scale, call.softcap),
        structs.schedule(recorder, heads, heads // kv_heads, 2 * (dim + value_dim)),
        _OUTPUTS(out, stats, Address(stats, 4 * batch * heads * rows), call.sinks, report),
    )
    return Result(out, stats)
