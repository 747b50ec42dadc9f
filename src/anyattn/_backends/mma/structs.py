"""The parameters of the `mma` kernels. Each struct has the name of its counterpart in the CUDA source."""

from __future__ import annotations

from ctypes import c_float, c_int

from ..cuda.cells import Cells
from ..cuda.key_gradients import KeyGradients
from ..cuda.shares import Shares
from ..cuda.structs import (
    Divisor,
    Layout,
    Order,
    Pages,
    Pointer,
    Results,
    Saved,
    Scores,
    Statistics,
    Strided,
    Struct,
    fields,
)


class Grid(Struct):
    _fields_ = fields(fold=Divisor, heads=c_int, query_heads=c_int, workers=c_int, order=Order, cells=Cells)


class Forward(Struct):
    _fields_ = (
        *fields(q=Strided, k=Strided, v=Strided, layout=Layout, grid=Grid, pages=Pages, shares=Shares),
        *fields(results=Results, scores=Scores),
    )


class Backward(Struct):
    _fields_ = (
        *fields(q=Strided, k=Strided, v=Strided, d_out=Strided, layout=Layout, grid=Grid, statistics=Statistics),
        *fields(centres=Pointer, sums=Pointer, dq=Pointer, to=KeyGradients, scores=Scores),
    )


class ShortForward(Struct):
    _fields_ = fields(q=Strided, k=Strided, v=Strided, layout=Layout, results=Results, scores=Scores)


class ShortBackward(Struct):
    _fields_ = (
        *fields(q=Strided, k=Strided, v=Strided, d_out=Strided, layout=Layout, saved=Saved, out=Pointer),
        *fields(dq=Pointer, to=KeyGradients, scores=Scores),
    )


class Slab(Struct):
    _fields_ = (
        *fields(cells=Pointer, carry=Pointer),
        *fields(first_head=c_int, kv_heads=c_int, first_slot=c_int, slots=c_int, reach=c_int),
    )


class SlabBackward(Struct):
    _fields_ = (
        *fields(q=Strided, k=Strided, v=Strided, d_out=Strided, layout=Layout, mask=Cells, slab=Slab),
        *fields(statistics=Statistics, centres=Pointer, dq=Pointer, dk=Pointer, dv=Pointer, run=c_int, scores=Scores),
    )


class Finish(Struct):
    _fields_ = fields(layout=Layout, sums=Pointer, dq=Pointer, scale=c_float)
