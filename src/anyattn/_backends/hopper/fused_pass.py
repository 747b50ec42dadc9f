"""Launches backward.cu or backward_wide.cu, and finish.cu if several tiles add to dQ."""

from __future__ import annotations

from ..._call import Gradients
from ..._device import describe
from ..cuda import expression, key_gradients, prepare
from ..cuda.compiler import loaded
from ..cuda.structs import scores, slots
from ..driver import Address
from . import builds, structs
from .config import Config

_SLOT, _SLOTS_A_BLOCK = 8, 8


def run(job: prepare.Job, config: Config) -> Gradients:
    call, _, upstream, lowered, learned, recorder = job
    q, k, v = call[:3]
    (_, rows, heads, dim), (_, _, kv_heads, value_dim), device = q.shape, v.shape, q.device
    processors = describe(device).processors
    kernel = loaded(builds.main(config, lowered.code), device.index)

    count = heads * slots(call, _SLOT) if config.finishes else 0
    sum_bytes = 4 * count * _SLOT * (dim + -dim % 16 + 2 * (dim > 128))  # with the remainders
    blank = 0 if call.terms else sum_bytes
    zeros, clears_dq = sum_bytes - blank + 16 * count, bool(call.terms) and not config.finishes
    gradients, shared, mask, sums = prepare.run(job, builds.FAMILY, config.operands, blank, zeros, clears_dq)
    query_sums = structs.QuerySums(sums=sums, turns=Address(sums, sum_bytes), in_order=call.deterministic)

    parts = key_gradients.Parts(
        gradients, key_gradients.parts_of_heads(gradients, config.block_kv, processors), recorder
    )
    lists = structs.lists(recorder, mask, processors, -(-rows // config.block_q), call.deterministic)
    streamed_bytes = parts.heads * (6 * dim + 2 * value_dim)
    parameters = structs.Backward(
        q=structs.source(q, config.block_q),
        k=structs.source(k, config.block_kv),
        v=structs.source(v, config.block_kv),
        d_out=structs.source(upstream.d_out, config.block_q),
        **shared,
        schedule=structs.schedule(
            recorder, streamed_bytes, heads=kv_heads * parts.count, sharers=1, query_heads=parts.heads, lists=lists
        ),
        sums=query_sums,
        dq=gradients.dq,
        to=parts.struct(),
        scores=scores(call, lowered, *learned),
    )
    recorder.launch(kernel, processors, parameters.field(), expression.captured(lowered).field())
    if config.finishes:
        own = {"sums": query_sums, "dq": gradients.dq, "scale": lowered.slope_factor}
        last = structs.Finish(layout=shared["layout"], centres=shared["centres"], **own)
        recorder.launch(loaded(builds.finish(config), device.index, 0), -(-count // _SLOTS_A_BLOCK), last.field())
    parts.finish(builds.FAMILY, config.operands)
    return gradients
