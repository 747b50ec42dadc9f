"""dK and dV of the fused backward: a program keeps one key tile, and sums over its group's heads and query tiles.

Scores are transposed, keys by queries, so that P and dS feed `P.T @ dO` and `dS.T @ Q` from registers.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ..arguments import Job
from ..launch import launch, rows_descriptor
from ..records import Inputs, Lists, Output, Planes, Scene, Tiles
from ..tile.memory import load, store
from ..tile.products import add_weighted, inner, scaled, zeros
from ..tile.ranges import query_walk, tile_at
from ..tile.sequence import find_tile, locate, slot_count
from ..tile.softmax import gradient, row_terms
from .tile_lists import query_lists


@triton.jit
def attention_backward_kv(
    x: Inputs,
    q_tma: tl.tensor,
    d_out_tma: tl.tensor,
    terms: Planes,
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
    keys = load(x.k, None, seq.kv, kv_head, tile * spec.block_kv, spec.block_kv, 0, True, spec.k_dims, spec)
    values = load(x.v, None, seq.kv, kv_head, tile * spec.block_kv, spec.block_kv, 0, True, spec.v_dims, spec)
    key_total = zeros(spec.block_kv, spec.k_dims)
    value_total = zeros(spec.block_kv, spec.v_dims)
    # Heads that visit the same tiles share one pipelined loop.
    together = scene.group if lists is None else tl.where(lists.heads == 1, scene.group, 1)
    for edge in tl.static_range(2):
        for turn in range(1 if lists is None else scene.group // together):
            leader = kv_head * scene.group + turn
            walk = query_walk(scene, lists, seq, leader, tile, spec)
            count = walk.edges if edge else walk.wholes
            head = leader
            n = count * 0
            for _ in range(count * together):
                first = tile_at(walk, lists, n, edge) * spec.block_q
                i = (first + tl.arange(0, spec.block_q))[None, :]
                queries = load(x.q, q_tma, seq.q, head, first, spec.block_q, 0, edge, spec.k_dims, spec)
                d_out = load(x.d_out, d_out_tma, seq.q, head, first, spec.block_q, 0, edge, spec.v_dims, spec)
                rows = row_terms(terms, scene, seq, head, i, edge)
                products = inner(keys, queries, spec.k_dims, spec)
                d_weights = inner(values, d_out, spec.v_dims, spec)
                found = gradient(products, d_weights, rows, scene, seq, head, i, j[:, None], edge, spec)
                value_total = add_weighted(value_total, found[0], d_out, spec.v_dims, spec)
                key_total = add_weighted(key_total, found[2], queries, spec.k_dims, spec)
                head = tl.where(n + 1 == count, head + 1, head)
                n = tl.where(n + 1 == count, 0, n + 1)
    if scene.dropout is not None:
        value_total = scaled(value_total, scene.dropout.gain)
    store(dk, seq.kv, kv_head, j, 0, scaled(key_total, scene.scale), spec.k_dims, spec)
    store(dv, seq.kv, kv_head, j, 0, value_total, spec.v_dims, spec)


def run(job: Job, tiles: Tiles, x: Inputs, terms: Planes, dk: Output, dv: Output) -> None:
    scene = job.scene
    slots = slot_count(scene.kv, tiles.block_kv)
    lists = None if scene.keeps is None and scene.intervals is None else query_lists(job, tiles)
    q_tma = rows_descriptor(x.q, tiles, tiles.block_q, tiles.k_dims)
    d_out_tma = rows_descriptor(x.d_out, tiles, tiles.block_q, tiles.v_dims)
    arguments = (x, q_tma, d_out_tma, terms, dk, dv, scene, lists, slots)
    launch(attention_backward_kv, job.device, slots * dk.heads, (tiles, job.traits), *arguments)
