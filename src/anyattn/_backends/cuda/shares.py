"""Splits the keys of a forward pass that has too few tiles to fill the card, and joins the results: see shares.cuh."""

from __future__ import annotations

from ctypes import c_int

import torch

from ..._call import Call
from .. import scratch
from ..driver import Address
from ..tape import Recorder
from .compiler import Build, Family, Macros, loaded
from .structs import Layout, Pointer, Results, Struct, fields

_LEAST_KEYS = 256  # in a share
_MOST_SHARES, _INVARIANT_SHARES = 127, 16
_NOT_WORTH_A_LAUNCH = 4  # shares
_WAVES = 4  # of tasks, where their lengths may differ
_MERGED_COLUMNS, _MERGING_WARPS = 128, 4


class Shares(Struct):
    _fields_ = fields(
        outputs=Pointer, statistics=Pointer, parts=Pointer, room=c_int, most=c_int, least=c_int, wanted=c_int
    )


class Merge(Struct):
    _fields_ = fields(layout=Layout, shares=Shares, results=Results)


def build(family: Family, operands: Macros) -> Build:
    return Build(family, "merge", operands, Merge)


def split(call: Call, tiles: int, height: int, workers: int, recorder: Recorder) -> tuple[Shares, int]:
    """For at most so many tiles of `height` rows, of which `workers` run at once. With a bound on the tasks."""
    rows, part_bytes, side = call.q[..., 0].numel(), _part_bytes(call), call.kv_side
    if call.batch_invariant:
        most, wanted, room, tasks = _INVARIANT_SHARES, 0, rows * _INVARIANT_SHARES, tiles * _INVARIANT_SHARES
    else:
        length = 1 << side.max_len.bit_length()  # the same for all the lengths that share a tape
        even = side.plain or call.sequences == 1
        wanted = workers * (1 if even and 8 * (workers % tiles) <= workers else _WAVES)
        wanted = min(wanted, scratch.cap(recorder.device) // (height * part_bytes))
        most = min(_MOST_SHARES, min(length, call.band.width()) // _LEAST_KEYS)
        if call.deterministic or most <= _NOT_WORTH_A_LAUNCH or (2 if even else 1) * tiles > wanted:
            most = 1
        room, tasks = min(rows * most, wanted * height), min(tiles * most, tiles + wanted)
    return _shares(call, room, most, wanted, recorder), tasks


def evenly(call: Call, count: int, recorder: Recorder) -> Shares:
    """For a kernel that gives every tile so many."""
    return _shares(call, call.q[..., 0].numel() * count, count, 0, recorder)


def _shares(call: Call, room: int, most: int, wanted: int, recorder: Recorder) -> Shares:
    size = room * _part_bytes(call)
    memory = recorder.buffer((size + 8 * call.q[..., 0].numel(),), torch.uint8) if most > 1 else None
    limits = {"room": room, "most": most, "least": _LEAST_KEYS, "wanted": wanted}
    return Shares(outputs=memory, statistics=Address(memory, size - 8 * room), parts=Address(memory, size), **limits)


def _part_bytes(call: Call) -> int:
    return 4 * call.v.shape[3] + 8


def merge(call: Call, family: Family, operands: Macros, parameters: Merge, recorder: Recorder) -> None:
    """Does nothing if no keys were split."""
    if parameters.shares.most > 1:
        warps = call.q[..., 0].numel() * -(-call.v.shape[3] // _MERGED_COLUMNS)
        kernel = loaded(build(family, operands), recorder.device.index, 0)
        recorder.launch(kernel, -(-warps // _MERGING_WARPS), parameters.field())
