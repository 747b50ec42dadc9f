"""Chooses the kernels and their tile sizes for a `Problem`. It does not import Triton."""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch

from ..._problem import Feature, Problem, Stage
from .records import Dims, Tiles

_KIB = 1024


class Method(str, enum.Enum):
    FUSED = "fused"
    SLAB = "slab"
    DECODE = "split keys"


class Config(NamedTuple):
    """`tiles` has an entry for each main kernel, in the order of launch. Other gradients add one at the end."""

    method: Method
    parts: int
    tiles: tuple[Tiles, ...]

    def __str__(self) -> str:
        shapes = " and ".join(dict.fromkeys(f"{tiles.block_q}x{tiles.block_kv}" for tiles in self.tiles[:2]))
        precision = ("", ", float32 at TF32's precision", ", float32 as three float16 products")[self.parts]
        return f"{self.method.value}, {shapes} tiles{precision}"


# Shapes are (block_q, block_kv, warps, stages), by the width of the head dim. A launch drops stages that do not fit.
# A fifth entry, True, keeps the forward's query tile in registers.
Shape = tuple[int, ...]


class _Card(NamedTuple):
    forward: dict[int, Shape]
    backward_q: dict[int, Shape]
    backward_kv: dict[int, Shape]
    split_forward: dict[int, Shape]
    decode: dict[int, Shape]  # by the bytes of a key
    scores: tuple[int, int, int, int]  # a slab's score pass: block, slice, warps, stages
    products: tuple[int, int, int, int]  # its products: slice, step, warps, stages
    split_scores: tuple[int, int, int, int]
    split_products: tuple[int, int, int, int]
    held_scores: dict[int, Shape]  # a backward score pass that keeps Q and dO in registers, by the bytes of a key
    biased_forward: dict[int, Shape] | None = None  # with a bias, whose tile also takes room in each stage
    tma: bool = False


_HOPPER = _Card(
    forward={64: (128, 64, 4, 3), 128: (64, 64, 4, 3), 256: (128, 64, 8, 2)},
    backward_q={64: (64, 64, 4, 3), 128: (64, 64, 4, 2)},
    backward_kv={64: (64, 64, 4, 3), 128: (64, 64, 4, 2)},
    split_forward={64: (128, 64, 8, 3), 128: (64, 32, 4, 3, True)},
    decode={256: (16, 64, 4, 3), 512: (16, 64, 4, 3), 1024: (32, 32, 8, 3), 2048: (16, 16, 4, 3)},
    scores=(128, 64, 8, 3),
    products=(256, 64, 8, 4),
    split_scores=(128, 64, 8, 3),
    split_products=(128, 64, 8, 3),
    held_scores={512: (64, 32, 4, 3)},
    biased_forward={64: (128, 64, 4, 3), 128: (128, 64, 8, 3), 256: (128, 64, 8, 2)},
    tma=True,
)
_LARGE = _Card(
    forward={64: (128, 64, 4, 3), 128: (128, 64, 8, 3), 256: (128, 32, 8, 2)},
    backward_q={64: (128, 64, 8, 3), 128: (128, 32, 8, 3)},
    backward_kv={64: (32, 128, 8, 3), 128: (32, 128, 8, 2)},
    split_forward={64: (128, 32, 8, 2), 128: (64, 32, 4, 2)},
    decode={256: (16, 64, 4, 3), 512: (16, 32, 4, 3), 1024: (16, 32, 4, 2), 2048: (16, 16, 4, 2)},
    scores=(128, 32, 8, 3),
    products=(128, 32, 4, 4),
    split_scores=(64, 32, 4, 3),
    split_products=(128, 32, 4, 3),
    held_scores={},
)
_SMALL = _LARGE._replace(
    forward={64: (128, 64, 4, 3), 128: (64, 64, 4, 2), 256: (64, 32, 4, 2)},
    backward_q={64: (64, 64, 4, 3), 128: (64, 32, 4, 3)},
    backward_kv={64: (32, 64, 4, 3), 128: (32, 64, 4, 2)},
    decode={256: (16, 64, 4, 3), 512: (16, 32, 4, 3), 1024: (16, 16, 4, 3)},
)


def configure(problem: Problem, stage: Stage) -> Config:
    card = _card(problem)
    parts = 0 if problem.dtype != torch.float32 else 1 if problem.tf32 else 2
    key, value = whole(problem.dim), whole(problem.value_dim)
    width = (key.main + key.tail + value.main + value.tail) // 2
    widest = max(problem.dim, problem.value_dim)

    def fused(table: dict[int, Shape], size: int, tma: bool = card.tma) -> Tiles | None:
        shape = next((shape for limit, shape in table.items() if size <= limit and widest <= 2 * limit), None)
        return (
            None
            if shape is None
            else Tiles(shape[0], shape[1], key, value, shape[2], shape[3], tma, held=len(shape) > 4)
        )

    block, piece, warps, stages = card.split_scores if parts else card.scores
    key_piece, value_piece = (_sliced(dim, piece, parts) for dim in (problem.dim, problem.value_dim))
    scores = Tiles(block, block, key_piece, value_piece, warps, stages, card.tma)
    piece, step, warps, stages = card.split_products if parts else card.products
    key_piece, value_piece = (_sliced(dim, piece, 0) for dim in (problem.dim, problem.value_dim))
    products = Tiles(block, block, key_piece, value_piece, warps, stages, card.tma, step)
    if stage is Stage.FORWARD:
        if problem.few_queries and (tiles := fused(card.decode, width * (4 if parts else 2), tma=False)):
            return Config(Method.DECODE, parts, (tiles,))
        biased = card.biased_forward if Feature.BIAS in problem.features else None
        table = card.split_forward if parts else biased or card.forward
        size = 64 if parts == 1 and widest <= 128 else width  # one part takes half the room of two
        if value.main + value.tail <= 256 and (tiles := fused(table, size)):
            return Config(Method.FUSED, parts, (tiles,))
        return Config(Method.SLAB, parts, (scores, products._replace(stages=min(stages, 3))))
    bias = (
        (scores._replace(block_kv=min(block, 64)),)
        if problem.features & {Feature.BIAS_GRAD, Feature.SCORE_GRAD}
        else ()
    )
    if not parts and (for_q := fused(card.backward_q, width)) and (for_kv := fused(card.backward_kv, width)):
        return Config(Method.FUSED, parts, (for_q, for_kv, *bias))
    held = fused(card.held_scores, width * (4 if parts else 2))
    return Config(Method.SLAB, parts, (held or scores, products, *bias))


def whole(dim: int) -> Dims:
    """The narrowest one or two powers of two that hold a head dim."""
    cover = _power_above(dim)
    tail = _power_above(dim - cover // 2)
    return Dims(dim, cover // 2, tail) if tail < cover // 2 else Dims(dim, cover)


def _sliced(dim: int, widest: int, parts: int) -> Dims:
    """Slices of a head dim, `widest` features each, or half that if it cuts the padded size by a fifth.

    With `parts`, a slice is at most 64 wide, so that it divides the high and the low part of a split float32 row.
    """
    width = min(widest, _power_above(dim))
    if width > 64 and -(-dim // width) * width >= 1.25 * (-(-dim // (width // 2)) * (width // 2)):
        width //= 2
    return Dims(dim, min(width, 64) if parts else width)


def _power_above(number: int) -> int:
    return max(16, 1 << max(0, number - 1).bit_length())


def _card(problem: Problem) -> _Card:
    device = problem.device
    if device.kind == "cuda" and device.capability[0] == 9:
        return _HOPPER
    return _LARGE if device.shared_memory >= 160 * _KIB else _SMALL
