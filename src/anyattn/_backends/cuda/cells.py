"""Launches survey.cu, which fills the map of `kernels/cells.cuh`."""

from __future__ import annotations

import math
from ctypes import c_int, c_int64

import torch

from ..._call import Call
from ..._score.lowering import Lowered
from .. import scratch
from ..tape import Recorder
from . import expression, structs
from .compiler import Build, Family, loaded
from .structs import Layout, Pointer, Struct, fields

_SMALLEST_CELL = 64
_SHARE_OF_SCRATCH = 8


class Cells(Struct):
    _fields_ = fields(flags=Pointer, head_step=c_int64, size=c_int, width=c_int, heads=c_int, by_sequence=c_int)


class Survey(Struct):
    _fields_ = fields(layout=Layout, cells=Cells)


def build(family: Family, lowered: Lowered) -> Build:
    return Build(family, "survey", (("FLOAT16", 0), ("FLOAT32", 0)), Survey, expression.header(lowered.code), "given")


def survey(call: Call, lowered: Lowered, family: Family, recorder: Recorder) -> Cells:
    """It launches nothing for a call that has no mask beyond its band."""
    if lowered.code.visible is None:
        return Cells(flags=None, head_step=0, size=0, width=0, heads=0, by_sequence=0)
    layout, rows, depends = structs.layout(call), call.q.shape[1], lowered.mask_variables
    heads = call.q.shape[2] if "head" in depends else 1
    by_sequence = not layout.plain or bool(depends & {"batch", "sequence"})

    def shape(size: int) -> tuple[int, int]:
        return structs.slots(call, size) if by_sequence else -(-rows // size), -(-call.columns // size)

    size, room = _SMALLEST_CELL, scratch.cap(recorder.device) // _SHARE_OF_SCRATCH
    while heads * math.prod(shape(size)) > room and size < max(rows, call.columns):
        size *= 2
    slots, width = shape(size)
    flags = recorder.buffer((heads, slots, width), torch.uint8)
    cells = Cells(flags=flags, head_step=slots * width, size=size, width=width, heads=heads, by_sequence=by_sequence)
    kernel = loaded(build(family, lowered), recorder.device.index, shared=0)
    recorder.launch(
        kernel, heads * slots, Survey(layout=layout, cells=cells).field(), expression.captured(lowered).field()
    )
    return cells
