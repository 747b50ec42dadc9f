"""Lists of the tiles that masks leave visible: of key tiles for each query tile, or the other way round.

Both directions use the same test, so a slab's matrix products never read a tile that its score pass skipped.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..arguments import Job
from ..launch import launch
from ..records import Grid, Lists, Parameters, Tiles
from ..tile.mask import Place, key_interval, read_grid, variables
from ..tile.ranges import band_keys, band_queries, covering, is_whole, list_of
from ..tile.sequence import Sequence, find_tile, locate

_ELEMENTS = 16384  # that a program looks at in one step


class _Survey(NamedTuple):
    block_q: int
    block_kv: int
    by_key: bool
    chunk: int  # tiles a step
    reach: tuple[tuple[int, int], ...]  # the most rows and columns of each mask tensor under one tile
    warps: int = 8
    stages: int = 1


@triton.jit
def _survey_mask(
    mask: Grid,
    params: Parameters,
    seq: Sequence,
    head: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    n: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tuple:
    """Whether a mask tensor keeps any, and all, of each tile whose corner is (i, j)."""
    rows: tl.constexpr = spec.mask_blocks[n][0]
    columns: tl.constexpr = spec.mask_blocks[n][1]
    layout: tl.constexpr = spec.mask_layouts[n]
    # Sampling the tile once per block of the mask, and at its far edge, meets every block that it overlaps.
    down = tl.minimum(tl.arange(0, spec.reach[n][0]) * rows, spec.block_q - 1)[None, :, None]
    across = tl.arange(0, spec.reach[n][1])[None, None, :]
    if columns > 1:
        across = tl.minimum(across * columns, spec.block_kv - 1)
    # Beyond the sequence's end a mask may read as anything. Such a tile is an edge anyway.
    flags = read_grid(
        mask, layout, params, seq, head, i[:, None, None] + down, j[:, None, None] + across, rows, columns
    )
    return tl.max(tl.max(flags, 2), 1) != 0, tl.min(tl.min(flags, 2), 1) != 0


@triton.jit
def _survey_predicate(
    params: Parameters, seq: Sequence, head: tl.tensor, i: tl.tensor, j: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """The same for the predicates, which are evaluated for each score."""
    rows = i[:, None, None] + tl.arange(0, spec.block_q)[None, :, None]
    columns = j[:, None, None] + tl.arange(0, spec.block_kv)[None, None, :]
    shown = spec.functions.visible(variables(params, seq, Place(head, rows, columns, i, j, i)), params.captured, spec)
    flags = shown.to(tl.int32) + 0 * (rows + columns)
    return tl.max(tl.max(flags, 2), 1) != 0, tl.min(tl.min(flags, 2), 1) != 0


@triton.jit
def list_tiles(lists: Lists, params: Parameters, spec: tl.constexpr) -> None:
    slot = tl.program_id(0) // lists.heads
    head = tl.program_id(0) % lists.heads
    if spec.by_key:
        number, own = find_tile(params.kv, slot, spec.block_kv)
        seq = locate(params, number)
        start, stop = band_queries(seq, own * spec.block_kv, spec.block_kv)
        first, end = covering(start, tl.where(own * spec.block_kv < seq.kv.length, stop, 0), spec.block_q)
    else:
        number, own = find_tile(params.q, slot, spec.block_q)
        seq = locate(params, number)
        start, stop = band_keys(seq, own * spec.block_q, spec.block_q)
        first, end = covering(start, tl.where(own * spec.block_q < seq.q.length, stop, 0), spec.block_kv)
    entries = list_of(lists, slot, head)
    count = slot * 0
    for at in range(first, end, spec.chunk):
        real = at + tl.arange(0, spec.chunk) < end
        tile = tl.minimum(at + tl.arange(0, spec.chunk), end - 1)
        i = (tile if spec.by_key else tl.zeros_like(tile) + own) * spec.block_q
        j = (tl.zeros_like(tile) + own if spec.by_key else tile) * spec.block_kv
        shown = real
        whole = is_whole(seq, i, j, spec.block_q, spec.block_kv)
        if params.intervals is not None:
            starts, stops = key_interval(params, seq, i[:, None] + tl.arange(0, spec.block_q)[None, :])
            seen = tl.minimum(stops, j[:, None] + spec.block_kv) - tl.maximum(starts, j[:, None])
            shown &= tl.max(seen, 1) > 0
            whole &= tl.min(seen, 1) == spec.block_kv
        if params.masks is not None:
            for n in tl.static_range(len(params.masks)):
                some, every = _survey_mask(params.masks[n], params, seq, head, i, j, n, spec)
                shown &= some
                whole &= every
        if spec.has_predicate:
            some, every = _survey_predicate(params, seq, head, i, j, spec)
            shown &= some
            whole &= every
        found = 2 * tile + tl.where(whole, 0, 1)
        tl.store(entries + count + tl.cumsum(shown.to(tl.int32), 0), found, mask=shown)
        count += tl.sum(shown.to(tl.int32), 0)
    tl.store(entries, count)


def key_lists(job: Job, tiles: Tiles) -> Lists:
    slots, width = job.params.q.slots(tiles.block_q), -(-job.params.kv.size // tiles.block_kv)
    return _run(
        job,
        _survey(tiles.block_q, tiles.block_kv, False, job.traits.mask_blocks, job.traits.has_predicate),
        slots,
        width,
    )


def query_lists(job: Job, tiles: Tiles) -> Lists:
    slots, width = job.params.kv.slots(tiles.block_kv), -(-job.params.q.size // tiles.block_q)
    return _run(
        job,
        _survey(tiles.block_q, tiles.block_kv, True, job.traits.mask_blocks, job.traits.has_predicate),
        slots,
        width,
    )


def _run(job: Job, survey: _Survey, slots: int, width: int) -> Lists:
    heads = job.params.heads if job.traits.by_head else 1
    lists = Lists(job.recorder.buffer((slots, heads, width + 1), torch.int32), heads, width)
    launch(list_tiles, job.recorder, slots * heads, (survey, job.traits), lists, job.params)
    return lists


@cache
def _survey(
    block_q: int, block_kv: int, by_key: bool, blocks: tuple[tuple[int, ...], ...], each_score: bool
) -> _Survey:
    reach = tuple((_reach(block_q, rows), _reach(block_kv, columns)) for rows, columns in blocks)
    largest = max([block_q * (block_kv if each_score else 4), *(rows * columns for rows, columns in reach)])
    return _Survey(block_q, block_kv, by_key, max(1, _ELEMENTS // largest), reach)


def _reach(tile: int, block: int) -> int:
    return int(triton.next_power_of_2(-(-(tile - 1) // block) + 1))
