"""Launches backward_slab.cu."""

from __future__ import annotations

import torch

from ..._call import Gradients
from ..._device import describe
from .. import scratch
from ..cuda import expression, prepare
from ..cuda.compiler import loaded
from ..cuda.structs import scores
from ..driver import Address
from . import builds, structs
from .config import Config
from .slabs import CELL_BYTES, Extent


def run(job: prepare.Job, config: Config) -> Gradients:
    call, _, upstream, lowered, learned, recorder = job
    device = call.q.device
    kernel = loaded(builds.main(config, lowered.code), device.index)
    gradients, shared, mask, counters = prepare.run(job, builds.FAMILY, config.operands, 0, 16)

    extent = Extent.of(call)
    slab = extent.slab(scratch.cap(device))
    memory = recorder.scratch(slab.size, extent.slab(0).size)
    if memory.numel() < slab.size:
        slab = extent.slab(memory.numel())
    # The float32 partial sums of dK and dV for a slab's heads. They grow with the length, and may exceed the cap.
    ring, banks = extent.carried_blocks(slab.tiles)
    key_carry = recorder.buffer((banks * slab.kv_heads * ring * extent.block_bytes,), torch.uint8)
    slabs = structs.Slabs(
        cells=memory,
        query_carry=Address(memory, slab.cells * CELL_BYTES),
        key_carry=key_carry,
        counters=counters,
        kv_heads=slab.kv_heads,
        tiles=slab.tiles,
        width=slab.width,
        ring=ring,
        banks=banks,
        mask=mask,
    )
    operands = {"q": call.q, "k": call.k, "v": call.v, "d_out": upstream.d_out}
    parameters = structs.SlabBackward(
        **{name: structs.source(tensor, 64) for name, tensor in operands.items()},
        **shared,
        slabs=slabs,
        dq=gradients.dq,
        dk=gradients.dk,
        dv=gradients.dv,
        scores=scores(call, lowered, *learned),
    )
    recorder.launch(kernel, describe(device).processors, parameters.field(), expression.captured(lowered).field())
    return gradients
