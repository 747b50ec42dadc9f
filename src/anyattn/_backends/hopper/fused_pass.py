"""Launches backward.cu and finish.cu."""

from __future__ import annotations

from torch import Tensor

from ..._call import Gradients
from ..._device import describe
from ..cuda import expression
from ..cuda.compiler import loaded
from ..cuda.structs import scores
from ..driver import Address
from . import builds, prepare, structs

_SLOT, _SLOTS_A_BLOCK = 8, 8
_TILES_A_PROCESSOR = 4  # with fewer tiles per multiprocessor, the last ones leave much of the GPU idle


def run(job: prepare.Job) -> Gradients:
    call, _, upstream, config, lowered, learned, recorder = job
    q, k, v = call[:3]
    (batch, rows, heads, dim), (_, columns, kv_heads, value_dim), device = q.shape, v.shape, q.device
    processors = describe(device).processors
    kernel = loaded(builds.main(config, lowered.code), device.index)
    finish = loaded(builds.small(config, "finish"), device.index, shared=0)

    slots = rows // _SLOT + call.sequences if call.q_side.packed else batch * -(-rows // _SLOT)
    sum_bytes = 4 * heads * slots * _SLOT * (dim + -dim % 64)
    blank = 0 if call.terms else sum_bytes
    gradients, shared, mask, sums = prepare.run(job, blank, sum_bytes - blank + 16 * heads * slots)
    query_sums = structs.QuerySums(sums=sums, turns=Address(sums, sum_bytes), in_order=call.deterministic)

    group = heads // kv_heads
    parts = _parts(group, batch * kv_heads * -(-columns // config.block_kv), processors)
    dk_parts = dv_parts = None
    if parts > 1:
        dk_parts = recorder.buffer((batch, columns, kv_heads, parts, dim), zeroed=True)
        dv_parts = recorder.buffer((batch, columns, kv_heads, parts, value_dim), zeroed=True)
    lists = structs.lists(recorder, mask, processors, -(-rows // config.block_q), call.deterministic)
    streamed_bytes = group // parts * (6 * dim + 2 * value_dim)
    parameters = structs.Backward(
        q=structs.source(q, config.block_q),
        k=structs.source(k, config.block_kv),
        v=structs.source(v, config.block_kv),
        d_out=structs.source(upstream.d_out, config.block_q),
        **shared,
        schedule=structs.schedule(
            recorder, streamed_bytes, heads=kv_heads * parts, sharers=1, query_heads=group // parts, lists=lists
        ),
        sums=query_sums,
        dk=gradients.dk,
        dv=gradients.dv,
        dk_parts=dk_parts,
        dv_parts=dv_parts,
        parts=parts,
        heads=group // parts,
        scores=scores(call, lowered, *learned),
    )
    recorder.launch(kernel, processors, parameters.field(), expression.captured(lowered).field())
    last = structs.Finish(layout=shared["layout"], sums=query_sums, dq=gradients.dq, scale=lowered.slope_factor)
    recorder.launch(finish, -(-heads * slots // _SLOTS_A_BLOCK), last.field())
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
