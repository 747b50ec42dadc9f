"""Launches backward_slab.cu."""

from __future__ import annotations

import torch

from ..._call import Call, Gradients, Result, Upstream
from ..._device import describe
from .. import scratch
from ..driver import Address, Format
from ..tape import Recorder
from . import prepare, structs
from .compiler import loaded
from .config import Config
from .slabs import CELL_BYTES, Extent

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
    # The float32 partial sums of dK and dV for a slab's heads. They grow with the length, and may exceed the cap.
    ring, banks = extent.carried_blocks(slab.tiles)
    key_carry = recorder.buffer((banks * slab.kv_heads * ring * extent.block_bytes,), torch.uint8)
    recorder.launch(
        kernel,
        describe(device).processors,
        *(structs.source(tensor, 64) for tensor in (q, k, v, upstream.d_out)),
        layout,
        structs.scores(call.scale, call.softcap),
        terms,
        _SLABS(
            *(memory, Address(memory, slab.cells * CELL_BYTES), key_carry, counters),
            *(slab.kv_heads, slab.tiles, slab.width, ring, banks, 0),
        ),
        _OUTPUTS(gradients.dq, gradients.dk, gradients.dv),
    )
    return gradients
