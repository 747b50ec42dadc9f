"""dK and dV of the fused backward: a program keeps one key tile, and sums over its group's heads and query tiles.

Scores are transposed, keys by queries, so that P and dS feed `P.T @ dO` and `dS.T @ Q` from registers.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .. import descriptors
from ..arguments import Job
from ..launch import launch
from ..records import Inputs, Lists, Output, PerToken, Scene, Tiles
from ..tile.mask import transposed_place
from ..tile.memory import load, store
from ..tile.products import add_weighted, inner, scaled, zeros
from ..tile.ranges import query_walk, tile_at
from ..tile.sequence import find_tile, locate
from ..tile.softmax import gradient, row_terms
from .tile_lists import query_lists


@triton.jit
def attention_backward_kv(
    x: Inputs,
    q_tma: tl.tensor,
    d_out_tma: tl.tensor,
    terms_tma: tl.tensor,
    terms: PerToken,
    dk: Output,
    dv: Output,
    scene: Scene,
    lists: Lists,
    slots: tl.tensor,
    spec: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) // slots
    number, tile = find_tile(scene.kv, tl.program_id(0) % slots, spec.block_kv)
    seq = locate(scene, number)
    if tile * spec.block_kv >= seq.kv.length:
        return
    j = tile * spec.block_kv + tl.arange(0, spec.block_kv)
    keys = load(x.k, None, seq.kv, kv_head, tile * spec.block_kv, spec.block_kv, 0, spec.k_dims, spec)
    values = load(x.v, None, seq.kv, kv_head, tile * spec.block_kv, spec.block_kv, 0, spec.v_dims, spec)
    key_total = zeros(spec.block_kv, spec.k_dims)
    value_total = zeros(spec.block_kv, spec.v_dims)
    # Heads that visit the same tiles share one pipelined loop.
    together = scene.group if lists is None else tl.where(lists.heads == 1, scene.group, 1)
    for turn in range(1 if lists is None else scene.group // together):
        head = kv_head * scene.group + turn
        walk = query_walk(scene, lists, seq, head, tile, spec)
        n = tile * 0
        for _ in range(walk.tiles * together):
            q_tile, edge = tile_at(walk, lists, n)
            top = q_tile * spec.block_q
            at = transposed_place(head, top, tile * spec.block_kv, edge, spec)
            queries = load(x.q, q_tma, seq.q, head, top, spec.block_q, 0, spec.k_dims, spec)
            d_out = load(x.d_out, d_out_tma, seq.q, head, top, spec.block_q, 0, spec.v_dims, spec)
            rows = row_terms(terms, terms_tma, seq, head, top, 0, spec)
            products = inner(keys, queries, spec.k_dims, spec)
            found = gradient(products, inner(values, d_out, spec.v_dims, spec), rows, scene, seq, at, spec)
            value_total = add_weighted(value_total, found[0], d_out, spec.v_dims, spec)
            key_total = add_weighted(key_total, found[2], queries, spec.k_dims, spec)
            head = tl.where(n + 1 == walk.tiles, head + 1, head)
            n = tl.where(n + 1 == walk.tiles, 0, n + 1)
    if scene.dropout is not None:
        value_total = scaled(value_total, scene.dropout.gain)
    store(dk, seq.kv, kv_head, j, 0, scaled(key_total, scene.scale), spec.k_dims, spec)
    store(dv, seq.kv, kv_head, j, 0, value_total, spec.v_dims, spec)


def run(job: Job, tiles: Tiles, x: Inputs, terms: PerToken, dk: Output, dv: Output) -> None:
    scene = job.scene
    slots = scene.kv.slots(tiles.block_kv)
    lists = None if scene.keeps is None and scene.intervals is None else query_lists(job, tiles)
    q_tma = descriptors.of_rows(x.q, tiles, tiles.block_q, tiles.k_dims)
    d_out_tma = descriptors.of_rows(x.d_out, tiles, tiles.block_q, tiles.v_dims)
    arguments = (
        x,
        q_tma,
        d_out_tma,
        descriptors.of_values(terms, tiles, tiles.block_q),
        terms,
        dk,
        dv,
        scene,
        lists,
        slots,
    )
    launch(
        attention_backward_kv, job.device, slots * dk.heads, (tiles.indirect(lists is not None), job.traits), *arguments
    )
