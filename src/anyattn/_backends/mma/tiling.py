"""The shapes that each kernel can take. Their fields become its macros.

`shared_bytes` is a bound on the kernel's `sizeof(Shared)`, which the compiler checks. `registers` counts those of a
thread that hold matrices. Beyond `most_registers`, the rest of the 255 are too few for addresses and small operands.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import ClassVar, NamedTuple, Union

from ..cuda.compiler import Macros

CELL = 128  # of a slab

_ALIGNMENT, _SMALL_MEMBERS = 128, 256  # bytes: of a tile, and for all else in a `Shared`


class Heads(NamedTuple):
    """The operands, and the form in which a card takes them: see formats.cuh."""

    dim: int
    value_dim: int
    element: int  # bytes
    parts: int
    converted: bool
    generation: int
    float8: bool = False  # k and v

    @property
    def direct(self) -> bool:
        return self.generation >= 80 and not (self.converted or self.float8)

    def widths(self, team: int = 1) -> tuple[int, int]:
        return _round_up(self.dim, 16 * team), _round_up(self.value_dim, 16 * team)

    def tile_bytes(self, rows: int, width: int) -> int:
        return 2 * self.parts * rows * width + _round_up(4 * rows, _ALIGNMENT) * self.converted

    def held_registers(self, width: int) -> int:
        """For a strip of a left operand."""
        return width * self.parts // (2 if self.generation < 75 else 4)

    def copy_registers(self, elements: int, warps: int) -> int:
        return 0 if self.direct else elements * (1 if self.float8 else self.element) // (128 * warps)


@dataclass(frozen=True)
class Forward:
    warps: int
    block: int
    strips: int = 1
    team: int = 1
    held: bool = True  # Q is in registers
    overlaid: bool = False
    skips: bool = True  # a warp skips a block that its rows do not see. The branch keeps conversions from overlapping
    latent: bool = False  # it reads a cache once if v is the first columns of k
    raw: bool = False  # tiles of a float8 cache keep their bytes

    name: ClassVar[str] = "forward"
    most_registers: ClassVar[int] = 216

    @property
    def rows(self) -> int:
        return 16 * self.strips * self.warps // self.team

    def shared_bytes(self, heads: Heads) -> int:
        dim, value_dim = heads.widths(self.team)
        widths = dim, dim if self.latent else value_dim
        if self.raw:
            widths = _round_up(widths[0] // 2, 16 * self.team), _round_up(widths[1] // 2, 16 * self.team)
        tiles = (max if self.overlaid else sum)([heads.tile_bytes(self.block, width) for width in widths])
        exchange = 64 * self.warps * self.strips * self.block * (self.team > 1)
        if self.raw and not self.held:  # see split_keys.cuh
            exchange = (768 * self.team + 256) * self.strips
        return tiles + heads.tile_bytes(self.rows, dim) * (not self.held) + exchange + _SMALL_MEMBERS

    def registers(self, heads: Heads) -> int:
        dim, value_dim = heads.widths(self.team)
        strip = (value_dim // 2 + heads.held_registers(dim) * self.held) // self.team + self.block // 2 * heads.parts
        strip += self.block // 2 * (heads.generation < 75)  # P as a left operand is larger there
        on_their_way = 0 if self.raw else heads.copy_registers(self.block * max(dim, value_dim), self.warps)
        return self.strips * strip + on_their_way

    def __str__(self) -> str:
        return f"{self.rows} queries x {self.block} keys"


@dataclass(frozen=True)
class Backward:
    by_keys: bool
    fused: bool
    warps: int
    block: int
    strips: int = 1
    held: int = 0  # how many of the block's own operands are in registers. V or dO goes there before K or Q
    stages: int = 2
    ahead: bool = True  # a tile is on its way while the one before is used
    team: int = 1

    name: ClassVar[str] = "backward"

    @property
    def most_registers(self) -> int:
        return 200 if self.fused else 208

    @property
    def rows(self) -> int:
        return 16 * self.strips * self.warps

    def shared_bytes(self, heads: Heads) -> int:
        stage = sum(heads.tile_bytes(self.block, width) for width in heads.widths())
        stage += 16 * self.block * self.by_keys + 2 * self.rows * self.block * self.fused
        own = sum(heads.tile_bytes(self.rows, width) for width in heads.widths()[: 2 - self.held])
        return self.stages * stage + own + 16 * self.rows * (not self.by_keys) + _SMALL_MEMBERS

    def registers(self, heads: Heads) -> int:
        dim, value_dim = heads.widths()
        held = heads.held_registers(sum((value_dim, dim)[: self.held]))
        strip = (dim + value_dim * self.by_keys) // 2 + held + self.block // 2 * (1 + heads.parts)
        return self.strips * strip + heads.copy_registers(self.block * (dim + value_dim), self.warps) * self.ahead

    def __str__(self) -> str:
        queries, keys = (self.block, self.rows) if self.by_keys else (self.rows, self.block)
        return f"{queries} queries x {keys} keys" + (
            "" if self.fused else " for dk and dv" if self.by_keys else " for dq"
        )


@dataclass(frozen=True)
class ShortForward:
    warps: int
    block: int
    streams: bool = False  # a sequence has many tiles of queries
    strips: int = 1
    team: int = 1

    name: ClassVar[str] = "short_forward"
    most_registers: ClassVar[int] = 216

    @property
    def rows(self) -> int:
        return 16 * self.warps

    def shared_bytes(self, heads: Heads) -> int:
        return 2 * heads.tile_bytes(self.rows, heads.widths()[0]) + self._key_bytes(heads)

    def _key_bytes(self, heads: Heads) -> int:
        return (1 if self.streams else 2) * heads.tile_bytes(self.block, sum(heads.widths()))

    def registers(self, heads: Heads) -> int:
        return heads.widths()[1] // 2 + self.block

    def __str__(self) -> str:
        return f"whole sequences of up to {self.block} {'keys' if self.streams else 'tokens'}"


@dataclass(frozen=True)
class ShortBackward(ShortForward):
    shared_bias: bool = False
    slicers: int = 1  # warps that share the columns of dK and dV

    name: ClassVar[str] = "short_backward"

    def shared_bytes(self, heads: Heads) -> int:
        return 2 * heads.tile_bytes(self.rows, sum(heads.widths()) + self.block) + self._key_bytes(heads)

    def registers(self, heads: Heads) -> int:
        if self.streams:
            sums = -(-self.block * self.slicers // self.rows) * sum(heads.widths(self.slicers)) // (2 * self.slicers)
            return sums + max(self.block, heads.widths()[0] // 2 + self.block // 4)
        return max(heads.widths()) // 2 + self.block // 2 * (3 + self.shared_bias)


@dataclass(frozen=True)
class SlabScores:
    depth: int
    warps: int = 8
    team: int = 1

    name: ClassVar[str] = "slab_scores"
    most_registers: ClassVar[int] = 208

    def shared_bytes(self, heads: Heads) -> int:
        return 4 * heads.tile_bytes(CELL, self.depth) + 16 * CELL + _SMALL_MEMBERS

    def registers(self, heads: Heads) -> int:
        apart = 16 + 2 * heads.held_registers(self.depth)
        return 128 + heads.copy_registers(2 * CELL * self.depth, self.warps) + apart * heads.converted

    def __str__(self) -> str:
        return f"slabs of {CELL} queries x {CELL} keys"


@dataclass(frozen=True)
class SlabProducts:
    block: int
    slice: int
    warps: int = 4
    strips: int = 2
    team: int = 1

    name: ClassVar[str] = "slab_products"
    most_registers: ClassVar[int] = 200

    def shared_bytes(self, heads: Heads) -> int:
        return 2 * heads.tile_bytes(self.block, self.slice) + _SMALL_MEMBERS

    def registers(self, heads: Heads) -> int:
        weights = (
            self.block * heads.element // 4 + (self.block + 16) * heads.converted + 2 * heads.held_registers(self.block)
        )
        return self.slice + weights + heads.copy_registers(self.block * self.slice, self.warps)

    def __str__(self) -> str:
        return f"{self.slice} columns at a time"


Tiling = Union[Forward, Backward, ShortForward, SlabScores, SlabProducts]


def macros(tiling: Tiling) -> Macros:
    return tuple((name.upper(), value) for name, value in asdict(tiling).items())


def _round_up(number: int, unit: int) -> int:
    return number + -number % unit
