"""dQ of the fused backward: a program keeps one query tile of one head, and sums `dS @ K` over its key tiles."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .. import descriptors
from ..arguments import Job, grid
from ..launch import launch
from ..records import Grid, Inputs, Lists, Output, Parameters, PerToken, RowFacts, Tiles
from ..tile.mask import place, write_grid
from ..tile.memory import load, store
from ..tile.products import Sum, add_weighted, inner, scaled, zeros
from ..tile.ranges import Walk, key_walk, tile_at
from ..tile.scores import scores
from ..tile.sequence import Sequence, query_program
from ..tile.softmax import gradient, rebuild, recentred, row_term, row_terms
from .tile_lists import key_lists


class _Extras(NamedTuple):
    has_centres: bool
    own_centres: bool  # each row's mean key under its weights, in place of a sequence's centre
    d_bias_layout: str


@triton.jit
def _clear_hidden(
    d_bias: Grid, walk: Walk, lists: Lists, seq: Sequence, head: tl.tensor, top: tl.tensor, spec: tl.constexpr
) -> None:
    """Writes zeros to the tiles before, between and after those of the walk."""
    nothing = tl.zeros((spec.block_q, spec.block_kv), d_bias.data.dtype.element_ty)
    for n in range(walk.tiles + 1):
        # `start` is not carried over from the last turn: Triton 3.6 drops a carried value that only bounds a loop.
        start, stop = n * 0, tl.cdiv(seq.kv.length, spec.block_kv)
        if n > 0:
            start = tile_at(walk, lists, n - 1)[0] + 1
        if n < walk.tiles:
            stop = tile_at(walk, lists, n)[0]
        for hidden in range(start, stop):
            write_grid(d_bias, spec.d_bias_layout, seq, place(head, top, hidden * spec.block_kv, n < 0, spec), nothing)


@triton.jit
def attention_backward_q(
    x: Inputs,
    k_tma: tl.tensor,
    v_tma: tl.tensor,
    bias_tma: tl.tensor,
    terms: PerToken,
    centres: tl.tensor,
    dq: Output,
    d_bias: Grid,
    params: Parameters,
    lists: Lists,
    slots: tl.tensor,
    spec: tl.constexpr,
) -> None:
    seq, tile, head = query_program(params, slots, spec.block_q)
    if tile < 0:
        return
    kv_head = head // params.group
    i = tile * spec.block_q + tl.arange(0, spec.block_q)
    queries = load(x.q, None, seq.q, head, tile * spec.block_q, spec.block_q, 0, spec.k_dims, spec)
    d_out = load(x.d_out, None, seq.q, head, tile * spec.block_q, spec.block_q, 0, spec.v_dims, spec)
    shift, log2_sum, delta = row_terms(terms, seq, head, tile * spec.block_q, spec)
    walk = key_walk(params, lists, seq, head, tile, spec)
    total = zeros(spec.block_q, spec.k_dims)
    means = zeros(spec.block_q, spec.k_dims)
    sums = tl.zeros((spec.block_q,), tl.float32)
    # Without this test, a loop of no iterations can reach the wait for the last product, and ptxas may serialise all.
    if walk.tiles > 0:
        for n in range(walk.tiles):
            kv_tile, edge = tile_at(walk, lists, n)
            at = place(head, tile * spec.block_q, kv_tile * spec.block_kv, edge, spec)
            keys = load(x.k, k_tma, seq.kv, kv_head, at.left, spec.block_kv, 0, spec.k_dims, spec)
            masked, derivative = scores(inner(queries, keys, spec.k_dims, spec), bias_tma, params, seq, at, spec)
            weights = rebuild(masked, shift, log2_sum, params, spec)
            values = load(x.v, v_tma, seq.kv, kv_head, at.left, spec.block_kv, 0, spec.v_dims, spec)
            d_scores = gradient(weights, inner(d_out, values, spec.v_dims, spec), delta, params, seq, at)
            total = add_weighted(total, d_scores * derivative, keys, spec.k_dims, spec)
            if d_bias is not None:
                write_grid(d_bias, spec.d_bias_layout, seq, at, d_scores.to(d_bias.data.dtype.element_ty))
            if spec.own_centres:
                means = add_weighted(means, weights * derivative, keys, spec.k_dims, spec)
            if spec.own_centres or spec.has_centres:
                sums += tl.sum(d_scores, 1)
    if spec.own_centres or spec.has_centres:
        excess = sums - row_term(terms, None, 3, seq, head, tile * spec.block_q, spec)
        if spec.own_centres:
            total = Sum(total.main - excess[:, None] * means.main, total.tail)
        else:
            total = recentred(total, excess, centres, params, seq, head, 0, spec.k_dims)
    store(dq, seq.q, head, i, 0, scaled(total, params.slope_factor), spec.k_dims)
    if d_bias is not None:
        _clear_hidden(d_bias, walk, lists, seq, head, tile * spec.block_q, spec)


def finds_own_centres(tiles: Tiles) -> bool:
    """Whether each row uses its own mean key as the centre.

    At small head dims, rounding errors do not average out, and the extra matrix product that this takes is cheap.
    """
    return tiles.k_dims.dim <= 16


def run(job: Job, tiles: Tiles, x: Inputs, rows: RowFacts, dq: Output, d_scores: Tensor | None) -> None:
    """`d_scores`, in the bias's dtype, receives dS within each sequence."""
    params = job.params
    slots = params.q.slots(tiles.block_q)
    lists = key_lists(job, tiles) if job.is_masked else None
    k_tma = descriptors.of_rows(x.k, tiles, tiles.block_kv, tiles.k_dims)
    v_tma = descriptors.of_rows(x.v, tiles, tiles.block_kv, tiles.v_dims)
    d_bias = None if d_scores is None else grid(d_scores, job.call.kv_side.starts is None)
    arguments = (x, k_tma, v_tma, descriptors.of_bias(job, tiles), *rows[:2], dq, d_bias, params, lists, slots)
    own_centres = rows.whole and finds_own_centres(tiles)
    extras = _Extras(rows.centres is not None, own_centres, "" if d_bias is None else d_bias.layout)
    facts = (tiles.visiting(lists), job.traits, extras)
    launch(attention_backward_q, job.recorder, slots * params.heads, facts, *arguments)
