"""The fused forward: a program keeps one query tile of one head, and runs a softmax over its key tiles."""

from __future__ import annotations

import triton
import triton.language as tl

from .. import descriptors
from ..arguments import Job
from ..launch import launch
from ..records import Lists, Operand, Output, Parameters, Planes, Tiles
from ..tile.mask import place
from ..tile.memory import load, store
from ..tile.products import in_registers, inner, scaled
from ..tile.ranges import key_walk, tile_at
from ..tile.scores import scores
from ..tile.sequence import query_program, row_address
from ..tile.softmax import absorb, begin, conclude, gained, store_pair
from .tile_lists import key_lists


@triton.jit
def attention_forward(
    q: Operand,
    k: Operand,
    v: Operand,
    k_tma: tl.tensor,
    v_tma: tl.tensor,
    bias_tma: tl.tensor,
    out: Output,
    stats: Planes,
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
    queries = load(q, None, seq.q, head, tile * spec.block_q, spec.block_q, 0, spec.k_dims, spec)
    if spec.held:
        queries = in_registers(queries, spec.k_dims)
    walk = key_walk(params, lists, seq, head, tile, spec)
    state = begin(spec.block_q, spec.v_dims)
    for n in range(walk.tiles):
        kv_tile, edge = tile_at(walk, lists, n)
        at = place(head, tile * spec.block_q, kv_tile * spec.block_kv, edge, spec)
        keys = load(k, k_tma, seq.kv, kv_head, at.left, spec.block_kv, 0, spec.k_dims, spec)
        x = scores(inner(queries, keys, spec.k_dims, spec), bias_tma, params, seq, at, spec)[0]
        values = load(v, v_tma, seq.kv, kv_head, at.left, spec.block_kv, 0, spec.v_dims, spec)
        state = absorb(state, x, values, params, seq, at, spec)
    factor, shift, log_sum = conclude(state.row_max, state.row_sum, params, head)
    store(out, seq.q, head, i, 0, scaled(state.total, gained(factor, params, seq, head, spec)), spec.v_dims)
    store_pair(stats, row_address(params, seq, head, i), i < seq.q.length, shift, log_sum)


def run(job: Job, tiles: Tiles, q: Operand, k: Operand, v: Operand, out: Output, stats: Planes) -> None:
    params = job.params
    slots = params.q.slots(tiles.block_q)
    lists = key_lists(job, tiles) if job.is_masked else None
    k_tma = descriptors.of_rows(k, tiles, tiles.block_kv, tiles.k_dims)
    v_tma = descriptors.of_rows(v, tiles, tiles.block_kv, tiles.v_dims)
    arguments = (q, k, v, k_tma, v_tma, descriptors.of_bias(job, tiles), out, stats, params, lists, slots)
    launch(
        attention_forward,
        job.recorder,
        slots * params.heads,
        (tiles.visiting(lists).indirect(k.pages is not None), job.traits),
        *arguments,
    )
