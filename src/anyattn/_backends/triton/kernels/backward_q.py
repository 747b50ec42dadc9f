"""dQ of the fused backward: a program keeps one query tile of one head, and sums `dS @ K` over its key tiles."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from .. import descriptors
from ..arguments import Job
from ..launch import launch
from ..records import Inputs, Lists, Output, PerToken, Scene, Tiles
from ..tile.mask import place
from ..tile.memory import load, load_values, store
from ..tile.products import add_weighted, inner, scaled, zeros
from ..tile.ranges import key_walk, tile_at
from ..tile.sequence import query_program
from ..tile.softmax import gradient, recentred, row_terms
from .centres import Recentring
from .tile_lists import key_lists


@triton.jit
def attention_backward_q(
    x: Inputs,
    k_tma: tl.tensor,
    v_tma: tl.tensor,
    terms: PerToken,
    centres: tl.tensor,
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
    queries = load(x.q, None, seq.q, head, tile * spec.block_q, spec.block_q, 0, spec.k_dims, spec)
    d_out = load(x.d_out, None, seq.q, head, tile * spec.block_q, spec.block_q, 0, spec.v_dims, spec)
    rows = row_terms(terms, None, seq, head, tile * spec.block_q, 1, spec)
    walk = key_walk(scene, lists, seq, head, tile, spec)
    total = zeros(spec.block_q, spec.k_dims)
    sums = tl.zeros((spec.block_q,), tl.float32)
    for n in range(walk.tiles):
        kv_tile, edge = tile_at(walk, lists, n)
        at = place(head, tile * spec.block_q, kv_tile * spec.block_kv, edge, spec)
        keys = load(x.k, k_tma, seq.kv, kv_head, at.left, spec.block_kv, 0, spec.k_dims, spec)
        values = load(x.v, v_tma, seq.kv, kv_head, at.left, spec.block_kv, 0, spec.v_dims, spec)
        products = inner(queries, keys, spec.k_dims, spec)
        d_scores = gradient(products, inner(d_out, values, spec.v_dims, spec), rows, scene, seq, at, spec)[2]
        total = add_weighted(total, d_scores, keys, spec.k_dims, spec)
        if centres is not None:
            sums += tl.sum(d_scores, 1)
    if centres is not None:
        excess = sums - load_values(terms, None, 3, seq.q, head, tile * spec.block_q, spec.block_q)
        total = recentred(total, excess, centres, scene, seq, head, 0, spec.k_dims)
    store(dq, seq.q, head, i, 0, scaled(total, scene.scale), spec.k_dims, spec)


def run(job: Job, tiles: Tiles, x: Inputs, terms: PerToken, centres: Tensor | None, dq: Output) -> None:
    scene = job.scene
    slots = scene.q.slots(tiles.block_q)
    lists = None if scene.keeps is None else key_lists(job, tiles)
    k_tma = descriptors.of_rows(x.k, tiles, tiles.block_kv, tiles.k_dims)
    v_tma = descriptors.of_rows(x.v, tiles, tiles.block_kv, tiles.v_dims)
    arguments = (x, k_tma, v_tma, terms, centres, dq, scene, lists, slots)
    facts = (tiles.indirect(lists is not None), job.traits, Recentring(centres is not None))
    launch(attention_backward_q, job.device, slots * scene.heads, facts, *arguments)
