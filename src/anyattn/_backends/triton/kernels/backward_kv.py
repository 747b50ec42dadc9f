"""dK and dV of the fused backward: a program keeps one key tile, and sums over its group's heads and query tiles.

Scores are transposed, keys by queries, so that P and dS feed `P.T @ dO` and `dS.T @ Q` from registers.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl

from .. import descriptors
from ..arguments import Job
from ..launch import launch
from ..records import Inputs, Lists, Output, Parameters, PerToken, Tiles
from ..tile.mask import transposed_place
from ..tile.memory import load, store
from ..tile.products import add_weighted, inner, scaled, zeros
from ..tile.ranges import query_walk, tile_at
from ..tile.scores import scores
from ..tile.sequence import find_tile, locate
from ..tile.softmax import gradient, rebuild, row_term, surviving
from .tile_lists import query_lists

# How many KV heads run at the same time. With only one, the last head's longest tile would start late and finish alone.
_ABREAST = 2


@triton.jit
def attention_backward_kv(
    x: Inputs,
    q_tma: tl.tensor,
    d_out_tma: tl.tensor,
    terms_tma: tl.tensor,
    bias_tma: tl.tensor,
    terms: PerToken,
    dk: Output,
    dv: Output,
    params: Parameters,
    lists: Lists,
    slots: tl.tensor,
    abreast: tl.tensor,
    spec: tl.constexpr,
) -> None:
    rest = tl.program_id(0) // abreast
    kv_head = rest // slots * abreast + tl.program_id(0) % abreast
    number, tile = find_tile(params.kv, rest % slots, spec.block_kv)
    seq = locate(params, number)
    if tile * spec.block_kv >= seq.kv.length:
        return
    j = tile * spec.block_kv + tl.arange(0, spec.block_kv)
    keys = load(x.k, None, seq.kv, kv_head, tile * spec.block_kv, spec.block_kv, 0, spec.k_dims, spec)
    values = load(x.v, None, seq.kv, kv_head, tile * spec.block_kv, spec.block_kv, 0, spec.v_dims, spec)
    key_total = zeros(spec.block_kv, spec.k_dims)
    value_total = zeros(spec.block_kv, spec.v_dims)
    # The query heads share one pipelined loop, unless they visit different tiles or it would have to load tensors.
    apart: tl.constexpr = spec.by_head or spec.loads
    for turn in range(params.group if apart else 1):
        head = kv_head * params.group + turn
        walk = query_walk(params, lists, seq, head, tile, spec)
        n = tile * 0
        for _ in range(walk.tiles * (1 if apart else params.group)):
            q_tile, edge = tile_at(walk, lists, n)
            top = q_tile * spec.block_q
            at = transposed_place(head, top, tile * spec.block_kv, edge, spec)
            queries = load(x.q, q_tma, seq.q, head, top, spec.block_q, 0, spec.k_dims, spec)
            # Each value is loaded just before its use: dK and dV leave few registers.
            masked, derivative = scores(inner(keys, queries, spec.k_dims, spec), bias_tma, params, seq, at, spec)
            shift = row_term(terms, terms_tma, 0, seq, head, top, spec)[None, :]
            weights = rebuild(masked, shift, row_term(terms, terms_tma, 1, seq, head, top, spec)[None, :], params, spec)
            d_out = load(x.d_out, d_out_tma, seq.q, head, top, spec.block_q, 0, spec.v_dims, spec)
            d_weights = inner(values, d_out, spec.v_dims, spec)
            delta = row_term(terms, terms_tma, 2, seq, head, top, spec)[None, :]
            d_scores = gradient(weights * derivative, d_weights, delta, params, seq, at)
            # ptxas serialises all products if dS is computed while this one runs.
            value_total = add_weighted(value_total, surviving(weights, params, seq, at), d_out, spec.v_dims, spec)
            key_total = add_weighted(key_total, d_scores, queries, spec.k_dims, spec)
            if not apart:
                head = tl.where(n + 1 == walk.tiles, head + 1, head)
            n = tl.where(n + 1 == walk.tiles, 0, n + 1)
    if params.dropout is not None:
        value_total = scaled(value_total, params.dropout.gain)
    store(dk, seq.kv, kv_head, j, 0, scaled(key_total, params.slope_factor), spec.k_dims)
    store(dv, seq.kv, kv_head, j, 0, value_total, spec.v_dims)


def run(job: Job, tiles: Tiles, x: Inputs, terms: PerToken, dk: Output, dv: Output) -> None:
    params = job.params
    slots = params.kv.slots(tiles.block_kv)
    lists = query_lists(job, tiles) if job.is_masked or params.intervals is not None else None
    q_tma = descriptors.of_rows(x.q, tiles, tiles.block_q, tiles.k_dims)
    d_out_tma = descriptors.of_rows(x.d_out, tiles, tiles.block_q, tiles.v_dims)
    arguments = (
        x,
        q_tma,
        d_out_tma,
        descriptors.of_values(terms, tiles, tiles.block_q),
        descriptors.of_bias(job, tiles),
        terms,
        dk,
        dv,
        params,
        lists,
        slots,
        math.gcd(dk.heads, _ABREAST),
    )
    launch(attention_backward_kv, job.recorder, slots * dk.heads, (tiles.visiting(lists), job.traits), *arguments)
