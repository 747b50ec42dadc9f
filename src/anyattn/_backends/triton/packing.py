"""Packs a kernel's arguments into bytes for NVIDIA's driver. Tapes need that, and it takes no C compiler.

The layout is private to Triton, so this serves only the versions in `TESTED`. They flatten tuples and drop constants.
A descriptor becomes a tensor map, its shape and its strides. Two addresses of scratch memory follow the last argument,
and are null for these kernels.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from struct import Struct
from typing import Any

from torch import Tensor

from ..._device import Device
from ..driver import MAP_BYTES, Address, Field, Mapped, Measure, tensor_map

TESTED = ("3.6",)

_CODES = {"i32": "i4x", "i64": "q", "fp32": "f4x", "*": "Q"}  # 8 bytes each
_SIZES = {"i32": 4, "i64": 8, "fp32": 4, "*": 8, "map": MAP_BYTES}
_SCRATCH = 2  # addresses


def knows(card: Device, version: str) -> bool:
    return card.kind == "cuda" and ".".join(version.split(".")[:2]) in TESTED


class Packing:
    """The tensor maps come first in the fields, and then all the other parameters."""

    def __init__(self, compiled: Any) -> None:
        metadata, kinds = compiled.metadata, list(_kinds(compiled.src.signature.values()))
        self._maps = getattr(metadata, "tensordesc_meta", None) or []
        if len(self._maps) != kinds.count("map"):
            raise RuntimeError("it makes no tensor maps of the kernel's descriptors")
        if metadata.global_scratch_size or metadata.profile_scratch_size:
            raise RuntimeError("the kernel asks for scratch memory of Triton's, as under its instrumenting profiler")
        self._sizes = [_SIZES[kind] for kind in kinds]
        self._rest = Struct("".join(_CODES[kind] for kind in kinds if kind != "map") + f"{8 * _SCRATCH}x")
        self.starts: list[int] = []
        map_at, at = 0, len(self._maps) * MAP_BYTES
        for kind in (*kinds, *"*" * _SCRATCH):
            self.starts.append(map_at if kind == "map" else at)
            map_at, at = (map_at + MAP_BYTES, at) if kind == "map" else (map_at, at + 8)

    def check(self, sizes: list[int]) -> None:
        """Raises unless the kernel's parameters have the expected sizes. A patched Triton may have another layout."""
        if sizes != self._sizes + [8] * _SCRATCH:
            raise RuntimeError("it lays out a kernel's parameters in a way that anyattn does not know")

    def fields(self, arguments: tuple[Any, ...]) -> list[Field]:
        maps: list[Field] = []
        numbers: list[Any] = []
        self._gather(arguments, maps, numbers)
        variables: list[Any] = []
        for n, x in enumerate(numbers):
            if type(x) is Measure:
                variables.append((8 * n, x))
            elif not isinstance(x, (int, float)):
                variables.append((8 * n, Address(x)))
                numbers[n] = x.data_ptr()
        return [*maps, Field(self._rest.pack(*numbers), variables)]

    def _gather(self, values: tuple[Any, ...], maps: list[Field], numbers: list[Any]) -> None:
        for value in values:
            if value is None:
                pass
            elif isinstance(value, (int, float, Tensor)):
                numbers.append(value)
            elif isinstance(value, tuple):
                self._gather(value, maps, numbers)
            else:
                maps.append(_encoded(value, self._maps[len(maps)]))
                numbers += (*value.shape, *value.strides)


def _encoded(descriptor: Any, how: dict[str, Any]) -> Field:
    element, sizes, box = how["elem_size"], tuple(descriptor.shape[::-1]), tuple(how["block_size"][::-1])
    strides = tuple([element * stride for stride in descriptor.strides[-2::-1]])
    encoded = tensor_map(descriptor.base.data_ptr(), element, sizes, strides, box, how["swizzle"])
    return Field(encoded, [(0, Mapped(descriptor.base))])


def _kinds(signature: Iterable[Any]) -> Iterator[str]:
    for kind in signature:
        if isinstance(kind, tuple):
            yield from _kinds(kind)
        elif kind.startswith("tensordesc"):
            rank = kind[: kind.index("]")].count(",") + 1
            yield from ("map", *["i32"] * rank, *["i64"] * rank)
        elif kind != "constexpr":
            yield "*" if kind[0] == "*" else kind
