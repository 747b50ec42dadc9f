"""Launches prepare.cu, which comes before either backward kernel."""

from __future__ import annotations

from struct import Struct

import torch
from torch import Tensor

from ..._device import describe
from ..._problem import Call, Gradients, Result, Upstream
from . import driver, structs
from .compiler import Build
from .config import Config

_SHARED, _FIELDS = Struct("5Q"), Struct("3Q3qQ3q4Qq")
_ROWS_A_BLOCK, _BLOCKS_A_PROCESSOR = 32, 8


def run(
    call: Call, result: Result, upstream: Upstream, config: Config, stream: int, zeroed: Tensor
) -> tuple[Gradients, bytes]:
    """Clears `zeroed`. Returns the gradients with their idle rows and delta written, and `Statistics` and `Centres`."""
    (q, k, v), d_out = call[:3], upstream.d_out
    rows = result.stats.numel() // 2
    centred = call.softcap is None and call.sinks is None and upstream.d_lse is None and not upstream.partial
    pairs = call.sequences * k.shape[2] * -(-k.shape[3] // 64) * 32 if centred else 0
    memory = result.stats.new_empty(pairs + 2 * rows)  # the view of delta keeps all of it alive
    delta = memory[pairs + rows :].view(result.stats.shape[1:])
    gradients = Gradients(q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), None, delta)
    shift, centres = result.stats.data_ptr(), memory.data_ptr()
    offset = centres + 4 * pairs
    shared = _SHARED.pack(shift, shift + 4 * rows, offset, offset + 4 * rows, centres if centred else 0)
    d_lse = None if upstream.d_lse is None else upstream.d_lse.contiguous()
    fields = _FIELDS.pack(
        *(result.out.data_ptr(), structs.address(d_lse)),
        *(d_out.data_ptr(), *d_out.stride()[:3], k.data_ptr(), *k.stride()[:3]),
        *(gradients.dq.data_ptr(), gradients.dk.data_ptr(), gradients.dv.data_ptr()),
        *(zeroed.data_ptr(), zeroed.numel() * zeroed.element_size() // 16),
    )
    most = max(rows, k.numel() // k.shape[3])
    blocks = min(-(-most // _ROWS_A_BLOCK), _BLOCKS_A_PROCESSOR * describe(q.device).processors)
    kernel = driver.kernel(Build("prepare", config.common), q.device.index)
    kernel.launch(blocks, stream, structs.layout(call), shared, fields, shared=0)
    return gradients, shared
