"""Launches slab_scores.cu and slab_products.cu for each slab. slab.cuh explains slabs."""

from __future__ import annotations

from itertools import product

import torch

from ..._call import Call, Gradients
from .. import scratch
from ..cuda import expression, prepare
from ..cuda.compiler import loaded
from ..cuda.structs import scores, slots, strided
from . import builds, grid, structs
from .config import Config
from .tiling import CELL

_MOST_CELLS = 8  # that one block of slab_scores.cu computes
_BLOCKS_A_WORKER = 8


def run(job: prepare.Job, config: Config) -> Gradients:
    call, _, upstream, lowered, learned, recorder = job
    (_, _, heads, dim), (_, _, kv_heads, value_dim), device = call.q.shape, call.v.shape, call.q.device
    family, group, width = builds.family(config, device), heads // kv_heads, config.kernels[1].tiling.slice
    programs = [loaded(builds.main(family, config, x, lowered.code), device.index, x.shared) for x in config.kernels]
    gradients, shared, mask, _ = prepare.run(job, family, config.operands, 0, 0)

    # A slab has all the queries of some KV heads, or else some queries of one. The smallest may exceed the cap.
    query_slots, reach = slots(call, CELL), _reach(call)
    key_slots = (
        call.columns // CELL + call.sequences if call.kv_packed else call.sequences * _ceil_div(call.columns, CELL)
    )
    slot_bytes = group * reach * 2 * CELL * CELL * call.q.element_size()

    def shape(room: int) -> tuple[int, int]:
        return _even_share(kv_heads, room // (slot_bytes * query_slots)), _even_share(query_slots, room // slot_bytes)

    most_heads, most_slots = shape(scratch.cap(device))
    cells = recorder.scratch(most_heads * most_slots * slot_bytes, slot_bytes)
    most_heads, most_slots = shape(cells.numel())
    query_tasks, key_tasks = _ceil_div(dim, width), _ceil_div(dim, width) + _ceil_div(value_dim, width)
    carry = recorder.buffer((key_slots, key_tasks, CELL, width), torch.float32) if most_slots < query_slots else None
    cells_a_worker = most_heads * group * most_slots * reach // grid.workers(call, config.kernels[0])
    each = max(1, min(_MOST_CELLS, cells_a_worker // _BLOCKS_A_WORKER))
    operands = {name: strided(x) for name, x in zip(("q", "k", "v", "d_out"), (*call[:3], upstream.d_out))}
    given = {
        **operands,
        **shared,
        "dq": gradients.dq,
        "dk": gradients.dk,
        "dv": gradients.dv,
        "mask": mask,
        "run": each,
    }
    given["scores"], captured = scores(call, lowered, *learned), expression.captured(lowered).field()
    for head, slot in product(range(0, kv_heads, most_heads), range(0, query_slots, most_slots)):
        slab = structs.Slab(
            cells=cells,
            carry=carry,
            first_head=head,
            kv_heads=min(most_heads, kv_heads - head),
            first_slot=slot,
            slots=min(most_slots, query_slots - slot),
            reach=reach,
        )
        tiles, keys = slab.kv_heads * group * slab.slots, min(key_slots, slab.slots + 2 * _blocks(call))
        parameters = structs.SlabBackward(**given, slab=slab).field()
        recorder.launch(programs[0], tiles * _ceil_div(reach, each), parameters, captured)
        recorder.launch(programs[1], tiles * query_tasks + slab.kv_heads * keys * key_tasks, parameters, captured)
    return gradients


def _blocks(call: Call) -> int:
    """A bound on the blocks of keys in one sequence."""
    return max(1, _ceil_div(call.kv_side.max_len if call.checked else call.columns, CELL))


def _reach(call: Call) -> int:
    return min(_blocks(call), _ceil_div(call.band.width() + CELL - 1, CELL) + 1)


def _even_share(total: int, most: int) -> int:
    return _ceil_div(total, _ceil_div(total, max(1, most)))


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
