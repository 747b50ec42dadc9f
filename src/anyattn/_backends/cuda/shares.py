"""Splits the keys of a forward pass that has too few tiles to fill the card, and joins the results: see shares.cuh."""

from __future__ import annotations

from ctypes import c_int

import torch

from ..._call import FEW_QUERIES, INVARIANT_SHARES, MAX_TOKENS, Call
from .. import scratch
from ..driver import Address
from ..tape import Recorder
from .compiler import Build, Family, Macros, loaded
from .structs import Layout, Pointer, Results, Struct, fields

_LEAST_KEYS = 256  # in a share
_MOST_SHARES = 256  # see merge.cu
_DECODING = 4  # queries of a deterministic sequence whose keys are split, in a batch that may hold longer ones
_NOT_WORTH_A_LAUNCH = 4  # shares
_SORTED = 4  # times as many tiles as the tasks that are wanted
_MERGING_WARPS, _MANY_SHARES = 4, 16  # see merge.cu
_MERGING_BLOCKS = 1024  # fill any card, and more would take time to start


class Shares(Struct):
    _fields_ = (
        *fields(outputs=Pointer, statistics=Pointer, parts=Pointer),
        *fields(room=c_int, most=c_int, least=c_int, wanted=c_int, workers=c_int, queries=c_int),
    )


class Merge(Struct):
    _fields_ = fields(layout=Layout, shares=Shares, results=Results)


def build(family: Family, operands: Macros) -> Build:
    return Build(family, "merge", operands, Merge)


def split(
    call: Call, tiles: int, height: int, workers: int, recorder: Recorder, sorts: bool = False
) -> tuple[Shares, int]:
    """For at most so many tiles of `height` rows, of which `workers` run at once. With a bound on the tasks.

    A kernel that `sorts` its tasks by size gains from that with more tiles than need splitting.
    """
    rows, part_bytes, side = call.q[..., 0].numel(), _part_bytes(call), call.kv_side
    if call.deterministic:  # each sequence's own lengths decide
        queries = FEW_QUERIES if call.q_side.plain else _DECODING
        splits = call.q.shape[1] <= queries if call.q_side.plain else call.mixes_requests
        most, split_rows = INVARIANT_SHARES if splits else 1, min(rows, call.sequences * queries * call.q.shape[2])
        tasks = tiles + min(tiles, split_rows) * (most - 1)
        return _shares(call, recorder, room=split_rows * most, most=most, wanted=0, workers=0, queries=queries), tasks
    length = 1 << side.max_len.bit_length()  # the same for all the lengths that share a tape
    even = side.plain or call.sequences == 1
    # More waves of tasks even out their lengths, but each task has its own start and its own part to merge.
    waves = 1 if even and 8 * (workers % tiles) <= workers else 2 if tiles <= workers else 3
    wanted = min(workers * waves, scratch.cap(recorder.device) // (height * part_bytes))
    most = min(_MOST_SHARES, min(length, call.band.width()) // _LEAST_KEYS)
    decodes = call.q.shape[0] * call.q.shape[1] <= FEW_QUERIES * call.sequences  # for the most part
    most_tiles = wanted // 2 if even else wanted * _SORTED if sorts and decodes else wanted
    if most <= _NOT_WORTH_A_LAUNCH or tiles > most_tiles:
        most = 1
    elif side.plain and call.q_side.plain:  # all get the same
        most = min(most, wanted // tiles)
    elif sorts and not even:  # its small tasks even out the end
        wanted = min(wanted, 2 * workers)
    room, tasks = min(rows * most, wanted * height), min(tiles * most, tiles + wanted)
    return _shares(call, recorder, room=room, most=most, wanted=wanted, workers=workers, queries=MAX_TOKENS), tasks


def evenly(call: Call, count: int, recorder: Recorder) -> Shares:
    """For a kernel that gives every tile so many, or as many as can be merged."""
    rows, most = call.q[..., 0].numel(), min(count, _MOST_SHARES)
    return _shares(call, recorder, room=rows * most, most=most, wanted=0, workers=0, queries=MAX_TOKENS)


def _shares(call: Call, recorder: Recorder, room: int, most: int, **limits: int) -> Shares:
    size = room * _part_bytes(call)
    memory = recorder.buffer((size + 8 * call.q[..., 0].numel(),), torch.uint8) if most > 1 else None
    limits.update(room=room, most=most, least=_LEAST_KEYS)
    return Shares(outputs=memory, statistics=Address(memory, size - 8 * room), parts=Address(memory, size), **limits)


def _part_bytes(call: Call) -> int:
    return 4 * call.v.shape[3] + 8


def merge(call: Call, family: Family, operands: Macros, parameters: Merge, recorder: Recorder) -> None:
    """Does nothing if no keys were split."""
    if parameters.shares.most > 1:
        batch, rows, heads, _ = call.q.shape
        warps = heads * -(-call.v.shape[3] // (32 if parameters.shares.most > _MANY_SHARES else 128))
        blocks = min(-(-warps // _MERGING_WARPS), -(-_MERGING_BLOCKS // (batch * rows)))  # for each query
        kernel = loaded(build(family, operands), recorder.device.index, 0)
        recorder.launch(kernel, batch * rows * blocks, parameters.field())
