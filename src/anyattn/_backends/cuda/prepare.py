"""What comes before the backward kernels: prepare.cu, the survey of the mask, and room for the results."""

from __future__ import annotations

from ctypes import c_int64
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._call import Call, Gradients, Result, Upstream
from ..._device import describe
from ..._score.lowering import Lowered
from ..driver import Address
from ..tape import Recorder
from . import cells, structs
from .compiler import Build, Family, Macros, loaded
from .structs import Layout, Pointer, Saved, Statistics, Strided, Struct, fields

_ROWS_A_BLOCK = 128


class Prepare(Struct):
    _fields_ = (
        *fields(layout=Layout, statistics=Statistics, centres=Pointer, out=Pointer, saved=Saved),
        *fields(d_out=Strided, k=Strided, dq=Pointer, dk=Pointer, dv=Pointer, zeroed=Pointer, zeroed_size=c_int64),
    )


class Job(NamedTuple):
    call: Call
    result: Result
    upstream: Upstream
    lowered: Lowered
    sums: list[Tensor | None]  # see `_backends/sums.py`
    recorder: Recorder


class Prepared(NamedTuple):
    gradients: Gradients  # so far only those of the sinks are written, and the zeros of tokens that no tile covers
    shared: dict[str, Any]  # the parameters that the backward kernels have in common with prepare.cu
    mask: cells.Cells
    scratch: Tensor


def build(family: Family, operands: Macros) -> Build:
    return Build(family, "prepare", operands, Prepare)


def is_centred(job: Job) -> bool:
    """Whether each row of dS sums to zero: see centres.cuh."""
    call, _, upstream, lowered, _, _ = job
    return lowered.code.slope is None and call.sinks is None and upstream.d_lse is None and not upstream.partial


def run(job: Job, family: Family, operands: Macros, blank: int, zeros: int, clears_dq: bool = False) -> Prepared:
    """The scratch starts with the caller's `blank` unwritten bytes and `zeros` cleared ones, both multiples of 16."""
    call, (out, stats), upstream, lowered, _, recorder = job
    q, k, v = call[:3]
    (batch, length, heads, dim), (_, columns, kv_heads, _), device = q.shape, k.shape, q.device
    rows = batch * heads * length
    centred = is_centred(job)
    centre_bytes = 2 * call.sequences * kv_heads * (dim + -dim % 64) if centred else 0
    scratch = recorder.buffer((blank + zeros + centre_bytes + 12 * rows,), torch.uint8)
    dq = recorder.buffer(q.shape, q.dtype, zeroed=clears_dq)
    dk, dv = [recorder.buffer(tensor.shape, tensor.dtype) for tensor in (k, v)]
    d_sinks, saved = structs.saved(call, stats, upstream.d_lse, recorder)
    log_sum, offset, delta = (Address(scratch, blank + zeros + centre_bytes + 4 * rows * n) for n in range(3))
    shared = {
        "layout": structs.layout(call),
        "statistics": Statistics(shift=stats, log_sum=log_sum, offset=offset, delta=delta),
        "centres": Address(scratch, blank + zeros) if centred else None,
    }
    parameters = Prepare(
        **shared,
        out=out,
        saved=saved,
        d_out=structs.strided(upstream.d_out),
        k=structs.strided(k),
        dq=dq,
        dk=dk,
        dv=dv,
        zeroed=Address(scratch, blank),
        zeroed_size=zeros // 16,
    )
    most = max(rows, batch * columns * kv_heads)
    blocks = max(-(-most // _ROWS_A_BLOCK), describe(device).processors)
    recorder.launch(loaded(build(family, operands), device.index, shared=0), blocks, parameters.field())
    mask = cells.survey(call, lowered, family, recorder)
    return Prepared(Gradients(dq, dk, dv, None, d_sinks), shared, mask, scratch)
