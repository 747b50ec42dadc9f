"""`masks.selected` on a backend's ordinary kernels. Each query becomes a sequence of its own.

In the forward pass its list of keys is a page table, for pages of one key. In the backward pass the keys of a few
queries at a time are gathered, and their gradients summed back.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from .._call import INVARIANT_SHARES, Call, Gradients, Result, Upstream
from .._features import intervals
from .._features.statistics import deltas, sink_gradients
from .._problem import Feature, Problem, Stage
from . import scratch
from .sums import accumulate
from .tape import Recorder

_KEPT = {Feature.SOFTCAP, Feature.SINKS, Feature.KV_SCALE}


class Lists(NamedTuple):
    """The keys that each query sees, as rows of k and v with their first two dims as one."""

    keys: Tensor  # int32 [kv_heads or 1, batch * rows, width]. Entries past the count also name rows that exist
    counts: Tensor  # int32 [kv_heads or 1, batch * rows], and -1 for padding


def problem(given: Problem, stage: Stage) -> Problem:
    """What the backend's kernels get, if that is not the problem itself."""
    if Feature.SELECTED not in given.features:
        return given
    forward = stage is Stage.FORWARD
    features = given.features & _KEPT | {Feature.PADDED, *[Feature.PAGED] * forward}
    return Problem(*given[:4], features, given.kv_dtype, forward, given.deterministic, given.tf32, page_alignment=1)


def forward(run: Callable[..., Result], call: Call, lists: Lists, config: Any) -> Result:
    (batch, rows, heads, _), value_dim = call.q.shape, call.v.shape[3]
    size = heads * 4 * value_dim * (INVARIANT_SHARES if call.deterministic else 1)
    out = call.q.new_empty((batch * rows, 1, heads, value_dim))
    stats = out.new_empty((2, batch * rows, heads, 1), dtype=torch.float32)
    for queries, own, _, part in _parts(call, lists, size):
        out[queries, :, own], stats[:, queries, own] = run(part, config, Recorder(out.device))
    return Result(out.view(batch, rows, heads, value_dim), stats.view(2, batch, rows, heads).mT.contiguous())


def backward(
    run: Callable[..., Gradients], call: Call, lists: Lists, result: Result, upstream: Upstream, config: Any
) -> Gradients:
    """The heads that share a KV head become the rows of the query's sequence, which fills the tiles better."""
    q, k, v = call[:3]
    batch, rows, heads, _ = q.shape
    group, elements = (
        heads // k.shape[2],
        lists.keys.shape[2] * k.shape[2] // len(lists.keys) * (k.shape[3] + v.shape[3]),
    )
    dq, delta = q.new_empty((batch * rows, *q.shape[2:])), result.stats.new_empty((batch * rows, heads))
    dk, dv = (x.new_zeros((x.shape[0] * x.shape[1], *x.shape[2:]), dtype=torch.float32) for x in (k, v))
    out, d_out, stats = result.out.flatten(0, 1), upstream.d_out.flatten(0, 1), result.stats.mT.flatten(1, 2)
    d_lse = None if upstream.d_lse is None else upstream.d_lse.mT.flatten(0, 1)
    partial = upstream.partial or call.sinks is not None  # the statistics hold the sinks

    def as_rows(x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, group)).transpose(1, 2)

    for queries, own, kv_heads, part in _parts(call, lists, elements * (2 * k.element_size() + 4)):
        index, shape = part.pages.flatten().long(), (len(part.q), -1, group)
        keys, values = (x[:, 0].index_select(0, index).unflatten(0, part.pages.shape) for x in part[1:3])
        own_d_lse = None if d_lse is None else d_lse[queries, own]
        changes = {"pages": None, "sinks": None, "q_used": part.q_used * group, "max_q_len": group}
        found = run(
            part._replace(q=as_rows(part.q[:, 0]), k=keys, v=values, **changes),
            Result(as_rows(out[queries, own]).contiguous(), stats[:, queries, own].reshape(2, *shape).contiguous()),
            Upstream(
                as_rows(d_out[queries, own]), None if own_d_lse is None else own_d_lse.reshape(shape), False, partial
            ),
            config,
            Recorder(q.device),
        )
        as_rows(dq[queries, own]).copy_(found.dq)
        if call.sinks is not None:
            delta[queries, own] = deltas(out[queries, own], d_out[queries, own], own_d_lse, delta.dtype)
        for total, share in ((dk, found.dk), (dv, found.dv)):
            accumulate(total[:, kv_heads], index, share.flatten(0, 1), call.deterministic)
    dk, dv = (total.to(x.dtype).view(x.shape) for total, x in ((dk, k), (dv, v)))
    delta = delta.view(batch, rows, heads).mT
    d_sinks = None if call.sinks is None else sink_gradients(call.sinks, result.stats, delta)
    return Gradients(dq.view(q.shape), dk, dv, None, d_sinks)


def _parts(call: Call, lists: Lists, bytes_a_query: int) -> Iterator[tuple[slice, slice, slice, Any]]:
    """Some queries, their heads and KV heads that share a list, and the call over pages of one key for those."""
    q, k, v = (x.flatten(0, 1)[:, None] for x in call[:3])
    step = max(1, scratch.cap(q.device) // 2 // bytes_a_query)
    heads, kv_heads = q.shape[2] // len(lists.keys), k.shape[2] // len(lists.keys)
    k_scale, v_scale = _by_query(call, call.k_scale), _by_query(call, call.v_scale)
    kept = {name: getattr(call, name) for name in ("scale", "v_factor", "softcap", "deterministic")}
    for n, (keys, counts) in enumerate(zip(*lists)):
        own, own_kv = slice(n * heads, (n + 1) * heads), slice(n * kv_heads, (n + 1) * kv_heads)
        is_real, used = (counts >= 0).int(), counts.clamp(min=0)
        for first in range(0, len(q), step):
            queries = slice(first, first + step)
            part = Call(q[queries, :, own], k[:, :, own_kv], v[:, :, own_kv], **kept)._replace(
                sinks=None if call.sinks is None else call.sinks[own].clone(),
                pages=keys[queries],
                q_used=is_real[queries],
                kv_used=used[queries],
                k_scale=None if k_scale is None else k_scale[queries, own_kv],
                v_scale=None if v_scale is None else v_scale[queries, own_kv],
            )
            yield queries, own, own_kv, part


def _by_query(call: Call, scale: Tensor | None) -> Tensor | None:
    if scale is None:
        return None
    return scale.expand(call.sequences, call.k.shape[2])[intervals.places(call).sequence.flatten()]
