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

_STATISTICS, _FIELDS = Struct("4Q"), Struct("3Q3q4Qq")
_ROWS_A_BLOCK, _BLOCKS_A_PROCESSOR = 32, 8


def run(
    call: Call, result: Result, upstream: Upstream, config: Config, stream: int, zeroed: Tensor
) -> tuple[Gradients, bytes]:
    """Clears `zeroed`. Returns the gradients, with only their idle rows and delta written, and `Statistics`."""
    q, k, v = call[:3]
    terms = torch.empty_like(result.stats)
    gradients = Gradients(q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), None, terms[1])
    rows, shift, lse_log2 = terms.numel() // 2, result.stats.data_ptr(), terms.data_ptr()
    statistics = _STATISTICS.pack(shift, shift + 4 * rows, lse_log2, lse_log2 + 4 * rows)
    d_lse = None if upstream.d_lse is None else upstream.d_lse.contiguous()
    fields = _FIELDS.pack(
        *(result.out.data_ptr(), structs.address(d_lse), upstream.d_out.data_ptr(), *upstream.d_out.stride()[:3]),
        *(gradients.dq.data_ptr(), gradients.dk.data_ptr(), gradients.dv.data_ptr()),
        *(zeroed.data_ptr(), zeroed.numel() * zeroed.element_size() // 16),
    )
    most = max(rows, k.numel() // k.shape[3])
    blocks = min(-(-most // _ROWS_A_BLOCK), _BLOCKS_A_PROCESSOR * describe(q.device).processors)
    kernel = driver.kernel(Build("prepare", config.common), q.device.index)
    kernel.launch(blocks, stream, structs.layout(call), statistics, fields, shared=0)
    return gradients, statistics
