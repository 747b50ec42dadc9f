"""Kernel parameters as ctypes structures. Each has the name and the fields of a struct in the CUDA source.

The compiler checks every offset and size: see `assertions`.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator
from ctypes import c_float, c_int
from typing import Any

from torch import Tensor

from ..._call import Call
from ..._features import dropout
from ..._score.lowering import Lowered
from ..driver import Address, Field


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
    _fields_ = fields(starts=Pointer, used=Pointer, size=c_int, heads=c_int)


class Layout(Struct):
    _fields_ = (
        *fields(q=SideLayout, kv=SideLayout, top_low=c_int, top_high=c_int, bottom_low=c_int, bottom_high=c_int),
        *fields(count=c_int, packed=c_int, group=c_int, plain=c_int),
    )


def layout(call: Call) -> Layout:
    (_, rows, heads, _), (_, columns, kv_heads, _) = call.q.shape, call.k.shape
    return Layout(
        q=SideLayout(starts=call.q_starts, used=call.q_used, size=rows, heads=heads),
        kv=SideLayout(starts=call.kv_starts, used=call.kv_used, size=columns, heads=kv_heads),
        **call.band._asdict(),
        count=call.sequences,
        packed=call.q_packed,
        group=heads // kv_heads,
        plain=call.q_side.plain and call.kv_side.plain,
    )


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
        slack=_RESCALE_SLACK_LOG2 / unit_log2,
        dropout=Dropout(seed=call.seed, threshold=dropout.threshold(chance), gain=dropout.keep_scale(chance)),
        d_bias=d_bias,
        d_captured=d_captured,
    )
