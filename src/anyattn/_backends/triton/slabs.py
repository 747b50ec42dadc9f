"""Cuts a call's tiles of scores into slabs that fit the scratch cap, from what the host knows of the lengths.

The slabs are ordered so that every key tile meets its query tiles in ascending order, and every query tile meets its
key tiles in descending order. So a program can tell whether its slab starts or finishes the sum that it works on.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._device import describe
from .arguments import Job
from .records import Slab

# Programs of the score pass per multiprocessor. More would cost time: each looks up its sequence, and many are idle.
_WAVES = 16
_KEY_WAVES = 2


class Cut(NamedTuple):
    slabs: list[Slab]
    memory: Tensor  # [planes * tiles * block, block]
    tiles: int  # in each plane
    rows_span_slabs: bool
    keys_span_slabs: bool


def cut(job: Job, block: int, planes: int, dtype: torch.dtype, key_slices: int = 0) -> Cut:
    """`key_slices` is how many programs compute the dK and dV of one key tile. It is 0 in the forward pass."""
    params, call, processors = job.params, job.call, describe(job.recorder.device).processors
    all_slots, expected = params.q.slots(block), max(1, -(-call.kv_side.max_len // block))
    reach = -(-(call.band.width() + block - 1) // block) + 1
    width = min(expected, reach)
    max_len = call.columns if call.checked or reach <= expected else expected * block
    tile_bytes = planes * block * block * dtype.itemsize
    wanted = params.heads * all_slots * width * tile_bytes
    memory = job.recorder.scratch(wanted, tile_bytes)
    room = memory.numel() // tile_bytes
    if params.group * all_slots * width <= room:
        columns, slots = width, all_slots
        heads = _even(params.heads // params.group, room // (params.group * slots * columns)) * params.group
    else:
        # A square slab has long sums over both queries and keys, and so the fewest partial sums to load and store.
        columns = _even(width, max(math.isqrt(room), room // (params.group * all_slots)))
        heads = min(params.group, room // columns)
        if key_slices and heads == params.group:
            # Too few key tiles would leave the card waiting for the longest of their sums, so take several KV heads.
            enough = round(_KEY_WAVES * processors / (key_slices * max(columns, room // (heads * columns))))
            heads *= _even(params.heads // heads, max(1, min(enough, room // (heads * columns))))
        slots = _even(all_slots, room // (heads * columns))
    sharers = min(columns, -(-_WAVES * processors // (heads * slots)))
    run = max(heads, params.group)
    slabs = [
        Slab(head, min(heads, first + run - head, params.heads - head), slot, count, column, columns, max_len, sharers)
        for first in range(0, params.heads, run)
        for head in range(first, first + run, heads)
        for slot in range(0, all_slots, slots)
        for count in (min(slots, all_slots - slot),)
        for column in reversed(range(0, _reach(job, block, slot, count, width), columns))
    ]
    tiles = heads * slots * columns
    memory = memory[: tiles * tile_bytes].view(dtype).view(-1, block)
    return Cut(
        slabs,
        memory,
        tiles,
        columns < width,
        (heads, slots, columns) != (run, all_slots, width),
    )


def _even(total: int, most: int) -> int:
    """The size of the fewest equal pieces of at most `most`."""
    return -(-total // -(-total // most))


def _reach(job: Job, block: int, slot: int, count: int, width: int) -> int:
    """An upper bound on the key tiles that these query slots see. For causal rows of known length it is tighter."""
    call, side = job.call, job.params.q
    each = -(-side.size // block)
    if not (call.q_side.plain and call.kv_side.plain) or slot % each + count > each:
        return width
    stop = side.origin + (slot % each + count) * block + call.band.limits(side.whole, call.columns)[1]
    return max(1, min(width, -(-stop // block)))
