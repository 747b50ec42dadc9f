"""Kernel parameters as ctypes structures. Each has the name and the fields of a struct in the CUDA source.

The compiler checks every offset and size: see `assertions`.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator, Sequence
from ctypes import c_float, c_int, c_int64
from typing import Any

import torch
from torch import Tensor

from ..._call import Call, Result
from ..._features import dropout
from ..._score.lowering import Lowered, reciprocal
from .. import faults
from ..driver import Address, Field, Measure
from ..tape import Recorder


class Pointer(ctypes.c_uint64):
    """Its value is given as a tensor, an `Address` or None."""


def fields(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Struct(ctypes.Structure):
    """All fields must be given, by name, except padding, whose names start with an underscore."""

    def __init__(self, **values: Any) -> None:
        self.variables: list[tuple[int, Any]] = []
        for name, kind, *_ in self._fields_:
            if name.startswith("_"):
                continue
            value, at = values.pop(name), getattr(type(self), name).offset
            if kind is Pointer:
                tensor, offset = address = value if isinstance(value, Address) else Address(value)
                value = offset if tensor is None else tensor.data_ptr() + offset
                self.variables.append((at, address))
            elif isinstance(value, Measure):
                self.variables.append((at, value))
            elif isinstance(value, Struct):
                self.variables += [(at + place, variable) for place, variable in value.variables]
            setattr(self, name, value)
        assert not values, values

    def field(self) -> Field:
        return Field(bytes(self), self.variables)


def assertions(kind: type[Struct], rest: str | None) -> str:
    """C++ that fails unless its struct has this layout. The member `rest`, which has no field here, follows it."""

    def members(kind: Any, path: str, start: int) -> Iterator[tuple[str, int, int]]:
        for name, inner in kind._fields_:
            at = start + getattr(kind, name).offset
            if issubclass(inner, Struct):
                yield from members(inner, f"{path}{name}.", at)
            elif not name.startswith("_"):
                yield path + name, at, ctypes.sizeof(inner)

    struct, checks = kind.__name__, []
    for name, at, size in members(kind, "", 0):
        checks.append((f"OFFSET_OF({struct}, {name}) == {at} && sizeof((({struct}*)0)->{name}) == {size}", name))
    if rest is not None:
        checks.append((f"OFFSET_OF({struct}, {rest}) == {ctypes.sizeof(kind)}", rest))
    else:
        checks.append((f"sizeof({struct}) == {ctypes.sizeof(kind)}", "size"))
    return "".join(f'static_assert({check}, "Python has another {name}");\n' for check, name in checks)


class SideLayout(Struct):
    _fields_ = fields(starts=Pointer, used=Pointer, size=c_int, _above_size=c_int, heads=c_int, packed=c_int)


class Layout(Struct):
    _fields_ = (
        *fields(q=SideLayout, kv=SideLayout, top_low=c_int, top_high=c_int, bottom_low=c_int, bottom_high=c_int),
        *fields(count=c_int, group=c_int, plain=c_int),
    )


def layout(call: Call, columns: int | None = None) -> Layout:
    """`columns` may be given as a `Measure`."""
    (_, rows, heads, _), kv_heads, columns = call.q.shape, call.k.shape[2], columns or call.columns
    return Layout(
        q=SideLayout(starts=call.q_starts, used=call.q_used, size=rows, heads=heads, packed=call.q_packed),
        kv=SideLayout(starts=call.kv_starts, used=call.kv_used, size=columns, heads=kv_heads, packed=call.kv_packed),
        **call.band._asdict(),
        count=call.sequences,
        group=heads // kv_heads,
        plain=call.q_side.plain and call.kv_side.plain,
    )


def slots(call: Call, unit: int) -> int:
    """As `Layout::slots`."""
    batch, rows = call.q.shape[:2]
    return rows // unit + call.sequences if call.q_packed else batch * -(-rows // unit)


class Strided(Struct):
    _fields_ = fields(data=Pointer, batch_stride=c_int64, token_stride=c_int64, head_stride=c_int64)


def strided(tensor: Tensor, strides: Sequence[int] = ()) -> Strided:
    batch, token, head = strides or tensor.stride()[:3]
    return Strided(data=tensor, batch_stride=batch, token_stride=token, head_stride=head)


class Divisor(Struct):
    _fields_ = fields(value=c_int, multiplier=c_int, shift=c_int)


def divisor(value: int) -> Divisor:
    multiplier, shift = reciprocal(value)
    return Divisor(value=value, multiplier=multiplier, shift=shift)


class Pages(Struct):
    _fields_ = fields(table=Pointer, width=c_int, count=c_int, size=Divisor)


def pages(call: Call) -> Pages:
    count, size = call.k.shape[:2]
    return Pages(table=call.pages, width=call.columns // size, count=count, size=divisor(size))


class Order(Struct):
    _fields_ = fields(sharers=c_int, cached_tokens=c_int)


class Results(Struct):
    _fields_ = fields(out=Pointer, shift=Pointer, log_sum=Pointer, sinks=Pointer, report=Pointer)


def results(call: Call, recorder: Recorder) -> tuple[Result, Results]:
    """Room for a forward pass's result, and its description."""
    batch, rows, heads, _ = call.q.shape
    out = recorder.buffer((batch, rows, heads, call.v.shape[3]), call.q.dtype)
    stats = recorder.buffer((2, batch, heads, rows))
    log_sum, report = Address(stats, 4 * batch * heads * rows), None
    if not call.checked:
        report = Address(None, faults.memory().data_ptr())
    return Result(out, stats), Results(out=out, shift=stats, log_sum=log_sum, sinks=call.sinks, report=report)


class Saved(Struct):
    _fields_ = fields(shift=Pointer, log_sum=Pointer, d_lse=Pointer, sinks=Pointer, d_sinks=Pointer)


def saved(call: Call, stats: Tensor, d_lse: Tensor | None, recorder: Recorder) -> tuple[Tensor | None, Saved]:
    """Room for the gradients of the sinks, and the description of what a backward pass knows of each query."""
    d_sinks = None if call.sinks is None else recorder.buffer(stats.shape[1:])
    log_sum, d_lse = Address(stats, 4 * stats[0].numel()), None if d_lse is None else d_lse.contiguous()
    return d_sinks, Saved(shift=stats, log_sum=log_sum, d_lse=d_lse, sinks=call.sinks, d_sinks=d_sinks)


class Statistics(Struct):
    _fields_ = fields(shift=Pointer, log_sum=Pointer, offset=Pointer, delta=Pointer)


class Dropout(Struct):
    _fields_ = fields(seed=Pointer, threshold=c_int, gain=c_float)


class Scores(Struct):
    """In C++ it ends with a `Captured`, so it is the last field of a kernel's parameters."""

    _fields_ = (
        *fields(unit=c_float, unit_log2=c_float, slope_factor=c_float, slack=c_float),
        *fields(dropout=Dropout, d_bias=Pointer, d_captured=Pointer),
    )


_RESCALE_SLACK_LOG2 = 8


def scores(call: Call, lowered: Lowered, d_bias: Tensor | None = None, d_captured: Tensor | None = None) -> Scores:
    unit_log2, chance = lowered.unit / math.log(2), call.dropout
    return Scores(
        unit=lowered.unit,
        unit_log2=unit_log2,
        slope_factor=lowered.slope_factor,
        slack=0 if call.q.dtype == torch.float32 else _RESCALE_SLACK_LOG2 / unit_log2,
        dropout=Dropout(seed=call.seed, threshold=dropout.threshold(chance), gain=dropout.keep_scale(chance)),
        d_bias=d_bias,
        d_captured=d_captured,
    )
