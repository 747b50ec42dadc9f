"""Launches forward.cu or forward_wide.cu."""

from __future__ import annotations

from struct import Struct

import torch

from ..._device import describe
from ..._problem import Call, Result
from . import driver, structs
from .compiler import compile_together
from .config import Config

_OUTPUTS = Struct("4Q")


def run(call: Call, config: Config) -> Result:
    q, k, v = call[:3]
    (batch, rows, heads, dim), (_, _, kv_heads, value_dim), device = q.shape, v.shape, q.device
    stream = driver.current_stream(device.index)
    if q.requires_grad:
        compile_together(config.step)
    kernel = driver.kernel(config.kernel, device.index)
    out = q.new_empty((batch, rows, heads, value_dim))
    stats = q.new_empty((2, batch, heads, rows), dtype=torch.float32)
    counter, blocks = structs.ticket_counter(device.index, stream), describe(device).processors
    if config.kernel.name == "forward_wide":
        blocks, q_box, k_box, v_box = blocks - blocks % 2, 64, config.block_kv // 2, 32
    else:
        q_box, k_box, v_box = config.block_q, config.block_kv, config.block_kv
    shift = stats.data_ptr()
    kernel.launch(
        blocks,
        stream,
        structs.source(q, q_box),
        structs.source(k, k_box),
        structs.source(v, v_box),
        structs.layout(call),
        structs.scores(call.scale, call.softcap),
        structs.schedule(counter, heads, heads // kv_heads, 2 * (dim + value_dim)),
        _OUTPUTS.pack(out.data_ptr(), shift, shift + 4 * batch * heads * rows, structs.address(call.sinks)),
    )
    return Result(out, stats)
