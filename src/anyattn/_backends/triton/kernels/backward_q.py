"""dQ of the fused backward: a program keeps one query tile of one head, and sums `dS @ K` over its key tiles."""

from __future__ import annotations

import triton
import triton.language as tl

from ..arguments import Job
from ..launch import launch, rows_descriptor
from ..records import Inputs, Lists, Output, Planes, Scene, Tiles
from ..tile.memory import load, store
from ..tile.products import add_weighted, inner, scaled, zeros
from ..tile.ranges import key_walk, tile_at
from ..tile.sequence import query_program, slot_count
from ..tile.softmax import gradient, row_terms
from .tile_lists import key_lists


@triton.jit
def attention_backward_q(
    x: Inputs,
    k_tma: tl.tensor,
    v_tma: tl.tensor,
    terms: Planes,
    dq: Output,
    scene: Scene,
    lists: Lists,
    slots: tl.tensor,
    spec: tl.constexpr,
) -> None:
    seq, tile, head = query_program(scene, slots, spec.block_q)
    if tile < 0:
        return
    kv_head = head // scene.group
    i = tile * spec.block_q + tl.arange(0, spec.block_q)
    queries = load(x.q, None, seq.q, head, tile * spec.block_q, spec.block_q, 0, True, spec.k_dims, spec)
    d_out = load(x.d_out, None, seq.q, head, tile * spec.block_q, spec.block_q, 0, True, spec.v_dims, spec)
    rows = row_terms(terms, scene, seq, head, i[:, None], True)
    walk = key_walk(scene, lists, seq, head, tile, spec)
    total = zeros(spec.block_q, spec.k_dims)
    for edge in tl.static_range(2):
        for n in range(walk.edges if edge else walk.wholes):
            first = tile_at(walk, lists, n, edge) * spec.block_kv
            j = (first + tl.arange(0, spec.block_kv))[None, :]
            keys = load(x.k, k_tma, seq.kv, kv_head, first, spec.block_kv, 0, edge, spec.k_dims, spec)
            values = load(x.v, v_tma, seq.kv, kv_head, first, spec.block_kv, 0, edge, spec.v_dims, spec)
            products = inner(queries, keys, spec.k_dims, spec)
            d_weights = inner(d_out, values, spec.v_dims, spec)
            d_scores = gradient(products, d_weights, rows, scene, seq, head, i[:, None], j, edge, spec)[2]
            total = add_weighted(total, d_scores, keys, spec.k_dims, spec)
    store(dq, seq.q, head, i, 0, scaled(total, scene.scale), spec.k_dims, spec)


def run(job: Job, tiles: Tiles, x: Inputs, terms: Planes, dq: Output) -> None:
    scene = job.scene
    slots = slot_count(scene.q, tiles.block_q)
    lists = None if scene.keeps is None else key_lists(job, tiles)
    k_tma = rows_descriptor(x.k, tiles, tiles.block_kv, tiles.k_dims)
    v_tma = rows_descriptor(x.v, tiles, tiles.block_kv, tiles.v_dims)
    arguments = (x, k_tma, v_tma, terms, dq, scene, lists, slots)
    launch(attention_backward_q, job.device, slots * scene.heads, (tiles, job.traits), *arguments)
