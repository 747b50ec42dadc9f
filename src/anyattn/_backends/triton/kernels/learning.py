"""The gradients of what a score function reads, its bias included. `_backends/sums.py` has the form of the sums.

A program takes one query tile of one head, computes dS again for each of its key tiles, and adds atomically.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...._score.lowering import Gradient
from .. import descriptors
from ..arguments import Job
from ..launch import launch
from ..records import Inputs, Parameters, PerToken, Tiles
from ..tile.mask import place, variables, visible
from ..tile.memory import streamed_pair
from ..tile.ranges import key_walk
from ..tile.scores import read_bias, scores
from ..tile.sequence import query_program
from ..tile.softmax import gradient, rebuild, row_terms


class _Sums(NamedTuple):
    in_any_order: tuple[bool, ...]


@triton.jit
def _add(sums: tl.tensor, offset: tl.tensor, term: tl.tensor, in_any_order: tl.constexpr) -> None:
    if in_any_order:
        bits = term.to(tl.int32, bitcast=True)
        field = (bits >> 23) & 255
        exponent = tl.maximum(field, 1)
        mantissa = ((bits & 0x7FFFFF) | tl.where(field > 0, 0x800000, 0)).to(tl.int64) << (exponent % 8)
        signed = tl.where((bits < 0) & (field < 255), -mantissa, mantissa)  # infinities must not cancel
        tl.atomic_add(sums + offset.to(tl.int64) * 32 + exponent // 8, signed, mask=term != 0, sem="relaxed")
    else:
        tl.atomic_add(sums + offset, term, mask=term != 0, sem="relaxed")


@triton.jit
def learn(
    x: Inputs,
    q_tma: tl.tensor,
    k_tma: tl.tensor,
    v_tma: tl.tensor,
    d_out_tma: tl.tensor,
    terms: PerToken,
    sums: tl.tuple,
    params: Parameters,
    slots: tl.tensor,
    spec: tl.constexpr,
) -> None:
    seq, tile, head = query_program(params, slots, spec.block_q)
    if tile < 0:
        return
    top = tile * spec.block_q
    shift, log2_sum, delta = row_terms(terms, seq, head, top, spec)
    walk = key_walk(params, None, seq, head, tile, spec)
    for n in range(walk.first, walk.first + walk.tiles):
        at = place(head, top, n * spec.block_kv, n >= 0, spec)
        shown = visible(params, seq, at, spec)
        if tl.max(shown.to(tl.int32)) > 0:
            keys = (x.k, k_tma, seq.kv, head // params.group, at.left)
            values = (x.v, v_tma, seq.kv, head // params.group, at.left)
            queries, d_out = (x.q, q_tma, seq.q, head, top), (x.d_out, d_out_tma, seq.q, head, top)
            products, d_weights = streamed_pair(queries, keys, d_out, values, spec)
            weights = rebuild(scores(products, None, params, seq, at, spec)[0], shift, log2_sum, params, spec)
            d_scores = gradient(weights, d_weights, delta, params, seq, at)
            bias = read_bias(None, params, seq, at, spec)
            found = spec.functions.gradients(products, bias, variables(params, seq, at), params.captured, spec)
            for k in tl.static_range(len(sums)):
                offset = found[2 * k] + tl.zeros(shown.shape, tl.int32)
                term = tl.where(shown & (d_scores != 0), d_scores * found[2 * k + 1], 0.0)
                if tl.max(offset) == tl.min(offset):  # as in most tiles of a table of buckets
                    _add(sums[k], tl.max(offset), tl.sum(term), spec.in_any_order[k])
                else:
                    _add(sums[k], offset, term, spec.in_any_order[k])


def run(job: Job, tiles: Tiles, x: Inputs, terms: PerToken, gradients: Sequence[Gradient], sums: list[Tensor]) -> None:
    """`sums` has a tensor for each target."""
    slots = job.params.q.slots(tiles.block_q)
    fetchers = (
        descriptors.of_rows(x.q, tiles, tiles.block_q, tiles.k_dims),
        descriptors.of_rows(x.k, tiles, tiles.block_kv, tiles.k_dims),
        descriptors.of_rows(x.v, tiles, tiles.block_kv, tiles.v_dims),
        descriptors.of_rows(x.d_out, tiles, tiles.block_q, tiles.v_dims),
    )
    facts = (tiles, job.traits, _Sums(tuple(each.in_any_order for each in gradients)))
    arguments = (x, *fetchers, terms, tuple(sums[each.target] for each in gradients), job.params, slots)
    launch(learn, job.recorder, slots * job.params.heads, facts, *arguments)
