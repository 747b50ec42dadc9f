"""Launches backward.cu and finish.cu."""

from __future__ import annotations

from torch import Tensor

from ..._call import Call, Gradients, Result, Upstream
from ..._device import describe
from ..driver import Address, Format
from ..tape import Recorder
from . import prepare, structs
from .compiler import loaded
from .config import Config

_SUMS, _OUTPUTS, _FINISH = Format("2Q2i"), Format("4Q2i"), Format("Qf")
_SLOT, _SLOTS_A_BLOCK = 8, 8
_TILES_A_PROCESSOR = 4  # with fewer tiles per multiprocessor, the last ones leave much of the GPU idle


def run(call: Call, result: Result, upstream: Upstream, config: Config, recorder: Recorder) -> Gradients:
    q, k, v = call[:3]
    (batch, rows, heads, dim), (_, columns, kv_heads, value_dim), device = q.shape, v.shape, q.device
    processors = describe(device).processors
    kernel, finish = loaded(config.kernel, device.index), loaded(config.finish, device.index, shared=0)

    slots = rows // _SLOT + call.sequences if call.q_side.packed else batch * -(-rows // _SLOT)
    sum_bytes = 4 * heads * slots * _SLOT * (dim + -dim % 64)
    gradients, layout, terms, sums = prepare.run(
        call, result, upstream, config, recorder, sum_bytes, 16 * heads * slots
    )
    query_sums = _SUMS(sums, Address(sums, sum_bytes), call.deterministic, 0)

    group = heads // kv_heads
    parts = _parts(group, batch * kv_heads * -(-columns // config.block_kv), processors)
    dk_parts = dv_parts = None
    if parts > 1:
        dk_parts = recorder.buffer((batch, columns, kv_heads, parts, dim), zeroed=True)
        dv_parts = recorder.buffer((batch, columns, kv_heads, parts, value_dim), zeroed=True)
    recorder.launch(
        kernel,
        processors,
        structs.source(q, config.block_q),
        structs.source(k, config.block_kv),
        structs.source(v, config.block_kv),
        structs.source(upstream.d_out, config.block_q),
        layout,
        structs.scores(call.scale, call.softcap),
        structs.schedule(recorder, kv_heads * parts, 1, group // parts * (6 * dim + 2 * value_dim)),
        terms,
        query_sums,
        _OUTPUTS(gradients.dk, gradients.dv, dk_parts, dv_parts, parts, group // parts),
    )
    fields = _FINISH(gradients.dq, call.scale)
    recorder.launch(finish, -(-heads * slots // _SLOTS_A_BLOCK), layout, query_sums, fields)
    if dk_parts is not None and dv_parts is not None:
        recorder.afterwards(_sum_parts, dk_parts, gradients.dk)
        recorder.afterwards(_sum_parts, dv_parts, gradients.dv)
    return gradients


def _sum_parts(parts: Tensor, total: Tensor) -> None:
    total.copy_(parts.sum(3))


def _parts(group: int, tiles: int, processors: int) -> int:
    """Into how many parts to split the `group` query heads of a KV head, so that there are enough tiles."""
    enough = (parts for parts in range(1, group) if tiles * parts >= _TILES_A_PROCESSOR * processors)
    return next((parts for parts in enough if group % parts == 0), group)
