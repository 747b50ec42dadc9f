"""The fused forward: a program keeps one query tile of one head, and runs a softmax over its key tiles."""

from __future__ import annotations

import triton
import triton.language as tl

from ..arguments import Job
from ..launch import launch, rows_descriptor
from ..records import Lists, Operand, Output, Planes, Scene, Tiles
from ..tile.memory import load, store
from ..tile.products import inner, scaled
from ..tile.ranges import key_walk, tile_at
from ..tile.sequence import query_program, row_address, slot_count
from ..tile.softmax import absorb, begin, conclude, masked_scores, store_pair
from .tile_lists import key_lists


@triton.jit
def attention_forward(
    q: Operand,
    k: Operand,
    v: Operand,
    k_tma: tl.tensor,
    v_tma: tl.tensor,
    out: Output,
    stats: Planes,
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
    queries = load(q, None, seq.q, head, tile * spec.block_q, spec.block_q, 0, True, spec.k_dims, spec)
    walk = key_walk(scene, lists, seq, head, tile, spec)
    state = begin(spec.block_q, spec.v_dims)
    for edge in tl.static_range(2):
        for n in range(walk.edges if edge else walk.wholes):
            first = tile_at(walk, lists, n, edge) * spec.block_kv
            j = (first + tl.arange(0, spec.block_kv))[None, :]
            keys = load(k, k_tma, seq.kv, kv_head, first, spec.block_kv, 0, edge, spec.k_dims, spec)
            x = masked_scores(inner(queries, keys, spec.k_dims, spec), scene, seq, head, i[:, None], j, edge, spec)
            values = load(v, v_tma, seq.kv, kv_head, first, spec.block_kv, 0, edge, spec.v_dims, spec)
            state = absorb(state, x, values, scene, seq, head, i[:, None], j, spec)
    factor, shift, log_sum = conclude(state.row_max, state.row_sum, scene, head)
    store(out, seq.q, head, i, 0, scaled(state.total, factor[:, None]), spec.v_dims, spec)
    store_pair(stats, row_address(scene, seq, head, i), i < seq.q.length, shift, log_sum)


def run(job: Job, tiles: Tiles, q: Operand, k: Operand, v: Operand, out: Output, stats: Planes) -> None:
    scene = job.scene
    slots = slot_count(scene.q, tiles.block_q)
    lists = None if scene.keeps is None else key_lists(job, tiles)
    k_tma = rows_descriptor(k, tiles, tiles.block_kv, tiles.k_dims)
    v_tma = rows_descriptor(v, tiles, tiles.block_kv, tiles.v_dims)
    arguments = (q, k, v, k_tma, v_tma, out, stats, scene, lists, slots)
    launch(attention_forward, job.device, slots * scene.heads, (tiles, job.traits), *arguments)
