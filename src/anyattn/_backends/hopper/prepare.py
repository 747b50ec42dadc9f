"""Launches prepare.cu, which comes before either backward kernel."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._call import Call, Gradients, Result, Upstream
from ..._device import describe
from ..driver import Address, Field, Format
from ..tape import Recorder
from . import structs
from .compiler import loaded
from .config import Config

_SHARED, _FIELDS = Format("5Q"), Format("3Q3qQ3q4Qq")
_ROWS_A_BLOCK, _BLOCKS_A_PROCESSOR = 32, 8


class Prepared(NamedTuple):
    gradients: Gradients  # so far only delta is written, and the zeros of tokens that no tile covers
    layout: Field
    terms: Field  # `Statistics` and `Centres`
    scratch: Tensor


def run(
    call: Call, result: Result, upstream: Upstream, config: Config, recorder: Recorder, blank: int, zeros: int
) -> Prepared:
    """The scratch starts with the caller's `blank` unwritten bytes and `zeros` cleared ones, both multiples of 16."""
    (q, k, v), d_out, stats = call[:3], upstream.d_out, result.stats
    (batch, length, heads, dim), (_, columns, kv_heads, _), device = q.shape, k.shape, q.device
    rows = batch * heads * length
    centred = call.softcap is None and call.sinks is None and upstream.d_lse is None and not upstream.partial
    centre_bytes = 2 * call.sequences * kv_heads * (dim + -dim % 64) if centred else 0
    scratch = recorder.buffer((blank + zeros + centre_bytes + 4 * rows,), torch.uint8)
    dq, dk, dv = [recorder.buffer(tensor.shape, tensor.dtype) for tensor in (q, k, v)]
    delta = recorder.buffer((batch, heads, length))
    centres, offsets = Address(scratch, blank + zeros), Address(scratch, blank + zeros + centre_bytes)
    terms = _SHARED(stats, Address(stats, 4 * rows), offsets, delta, centres if centred else None)
    fields = _FIELDS(
        *(result.out, None if upstream.d_lse is None else upstream.d_lse.contiguous()),
        *(d_out, *d_out.stride()[:3], k, *k.stride()[:3]),
        *(dq, dk, dv, Address(scratch, blank), zeros // 16),
    )
    most = max(rows, batch * columns * kv_heads)
    blocks = min(-(-most // _ROWS_A_BLOCK), _BLOCKS_A_PROCESSOR * describe(device).processors)
    layout = structs.layout(call)
    recorder.launch(loaded(config.prepare, device.index, shared=0), blocks, layout, terms, fields)
    return Prepared(Gradients(dq, dk, dv, None, delta), layout, terms, scratch)
