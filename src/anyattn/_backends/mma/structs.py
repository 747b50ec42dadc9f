"""The parameters of the `mma` kernels. Each struct has the name of its counterpart in the CUDA source."""

from __future__ import annotations

from ctypes import c_float, c_int

from ..._score.lowering import reciprocal
from ..cuda.cells import Cells
from ..cuda.key_gradients import KeyGradients
from ..cuda.structs import Layout, Order, Pointer, Results, Scores, Statistics, Strided, Struct, fields


class Divisor(Struct):
    _fields_ = fields(value=c_int, multiplier=c_int, shift=c_int)


class Grid(Struct):
    _fields_ = fields(fold=Divisor, heads=c_int, query_heads=c_int, workers=c_int, order=Order, cells=Cells)


class Pages(Struct):
    _fields_ = fields(table=Pointer, width=c_int, count=c_int, size=Divisor)


class Shares(Struct):
    _fields_ = fields(
        outputs=Pointer, statistics=Pointer, parts=Pointer, room=c_int, most=c_int, least=c_int, wanted=c_int
    )


class Forward(Struct):
    _fields_ = (
        *fields(q=Strided, k=Strided, v=Strided, layout=Layout, grid=Grid, pages=Pages, shares=Shares),
        *fields(results=Results, scores=Scores),
    )


class Merge(Struct):
    _fields_ = fields(layout=Layout, shares=Shares, results=Results)


class Backward(Struct):
    _fields_ = (
        *fields(q=Strided, k=Strided, v=Strided, d_out=Strided, layout=Layout, grid=Grid, statistics=Statistics),
        *fields(centres=Pointer, sums=Pointer, dq=Pointer, to=KeyGradients, scores=Scores),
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


def divisor(value: int) -> Divisor:
    multiplier, shift = reciprocal(value)
    return Divisor(value=value, multiplier=multiplier, shift=shift)
