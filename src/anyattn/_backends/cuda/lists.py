"""Launches lists.cu, which turns the mask of a call with `masks.selected` into a list of keys for each query."""

from __future__ import annotations

from ctypes import c_int, c_int64

import torch

from ..._call import Call
from ..._device import describe
from ..._score.lowering import lower
from .. import faults
from ..driver import Address
from ..selected import Lists
from ..tape import Recorder
from . import expression, structs
from .compiler import Build, common_family, loaded
from .structs import Layout, Pages, Pointer, Struct, fields

_SHARED = 17 << 10


class Indices(Struct):
    _fields_ = (
        *fields(data=Pointer, batch_stride=c_int64, head_stride=c_int64, row_stride=c_int64, step=c_int64),
        *fields(document_start=Pointer, document_length=Pointer),
    )


class MakeLists(Struct):
    _fields_ = (
        *fields(layout=Layout, pages=Pages, indices=Indices, keys=Pointer, counts=Pointer),
        *fields(width=c_int, checked=c_int, report=Pointer),
    )


def run(call: Call, recorder: Recorder) -> Lists:
    ((_, (indices, *document), _, _),), (batch, rows, _, _) = call.selections, call.q.shape
    indices = indices if indices.element_size() >= 4 else indices.int()
    (lines, heads, _, width), (batch_stride, head_stride, row_stride, step) = indices.shape, indices.stride()
    start, length = [x.expand(batch, 1, rows, 1).contiguous() for x in document] or (None, None)
    lowered = lower(call, [term for term in call.terms if term.kind != "selected"])
    keys, counts = (recorder.buffer((heads, batch * rows, *last), torch.int32) for last in ((width,), ()))
    strides = {"batch_stride": batch_stride * (lines > 1), "head_stride": head_stride, "row_stride": row_stride}
    parameters = MakeLists(
        layout=structs.layout(call),
        pages=structs.pages(call),
        indices=Indices(data=indices, **strides, step=step, document_start=start, document_length=length),
        keys=keys,
        counts=counts,
        width=width,
        checked=call.checked,
        report=Address(None, faults.memory().data_ptr()),
    )
    family = common_family(describe(recorder.device))
    macros = ("FLOAT16", 0), ("FLOAT32", 0), ("LONG_INDICES", indices.element_size() == 8)
    build = Build(family, "lists", macros, MakeLists, expression.header(lowered.code), "given")
    kernel = loaded(build, recorder.device.index, _SHARED)
    recorder.launch(kernel, counts.numel(), parameters.field(), expression.captured(lowered).field())
    return Lists(keys, counts)
