"""Launches backward_slab.cu."""

from __future__ import annotations

import torch

from ..._device import describe
from ..._problem import Call, Gradients, Result, Upstream
from .. import scratch
from ..driver import Format
from ..tape import Recorder
from . import prepare, structs
from .compiler import loaded
from .config import Config
from .slabs import CELL_BYTES, Extent, carried_bytes

_SLABS, _OUTPUTS = Format("4Q6i"), Format("3Q")


def run(call: Call, result: Result, upstream: Upstream, config: Config, recorder: Recorder) -> Gradients:
    q, k, v = call[:3]
    device = q.device
    kernel = loaded(config.kernel, device.index)
    gradients, layout, terms, counters = prepare.run(call, result, upstream, config, recorder, 0, 16)

    extent = Extent.of(call)
    slab = extent.slab(scratch.cap(device))
    memory = recorder.scratch(slab.size, extent.slab(0).size)
    if memory.numel() < slab.size:
        slab = extent.slab(memory.numel())
    # In float32, for the keys of one slab's heads: linear in the length, and not under the cap.
    ring, banks = extent.carried_blocks(slab)
    block_bytes = carried_bytes(k.shape[3]) + carried_bytes(v.shape[3])
    key_carry = recorder.buffer((banks * slab.kv_heads * ring * block_bytes,), torch.uint8)
    cells = memory.data_ptr()
    recorder.launch(
        kernel,
        describe(device).processors,
        *(structs.source(tensor, 64) for tensor in (q, k, v, upstream.d_out)),
        layout,
        structs.scores(call.scale, call.softcap),
        terms,
        _SLABS(
            *(cells, cells + slab.cells * CELL_BYTES, key_carry.data_ptr(), counters.data_ptr()),
            *(slab.kv_heads, slab.tiles, slab.width, ring, banks, 0),
        ),
        _OUTPUTS(gradients.dq.data_ptr(), gradients.dk.data_ptr(), gradients.dv.data_ptr()),
    )
    return gradients
