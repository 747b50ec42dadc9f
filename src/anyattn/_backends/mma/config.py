"""Chooses the kernels of a pass and their tiles: the first of a list, best first, that the card has room for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch

from ..._problem import Feature, Problem
from ..cuda import operands
from ..cuda.compiler import Macros
from .tiling import Backward, Forward, Heads, ShortBackward, ShortForward, SlabProducts, SlabScores, Tiling

_OCCUPANCIES = (16, 80), (12, 128)  # more warps than eight, and the most registers of matrices that each may then have
# These take registers for each column of a tile.
_HEAVY = {Feature.BIAS, Feature.SCORE, Feature.DROPOUT, Feature.PREDICATE, Feature.DENSE_MASK}
_RESERVED = 1 << 10  # bytes of shared memory that the system takes for each block, from sm80 on


class Kernel(NamedTuple):
    tiling: Any  # the kind of `Tiling` that its pass expects
    shared: int  # bytes
    occupancy: int  # blocks that a multiprocessor runs at once


class Config(NamedTuple):
    generation: int
    operands: Macros
    options: Macros
    kernels: tuple[Kernel, ...]  # none if the card has no room for them
    backward: Config | None = None  # of a forward pass, so that the kernels of a step compile side by side

    @property
    def name(self) -> str:
        """Of its first kernel."""
        return self.kernels[0].tiling.name

    @property
    def is_short(self) -> bool:
        """Whether one tile has all the keys of a sequence."""
        return any(isinstance(kernel.tiling, ShortForward) for kernel in self.kernels)

    def __str__(self) -> str:
        options = dict(self.operands + self.options)
        form = ", bfloat16 as scaled float16" * (self.generation < 80 and not options["FLOAT16"])
        if options["FLOAT32"]:
            form = ", float32 " + ("at TF32's precision" if options["PARTS"] == 1 else "as three float16 products")
        return f"sm{self.generation} instructions, {'; '.join(str(kernel.tiling) for kernel in self.kernels)}{form}"


@cache
def forward(problem: Problem) -> Config:
    kernel = _short(_short_forwards(problem), problem) or _best(_forwards(problem), problem)
    later = backward(problem._replace(kv_dtype=None))
    return _config(problem, [kernel], PAGED=Feature.PAGED in problem.features)._replace(backward=later)


@cache
def backward(problem: Problem) -> Config:
    """The fused kernel makes five products and the pair seven. But it adds to dQ in any order, and cannot convert."""
    heads, widest = _heads(problem), max(problem.dim, problem.value_dim)
    if short := _short(_short_backwards(problem), problem):
        return _config(problem, [short])
    if not (problem.deterministic or heads.converted) and (fused := _first(_backwards(True, True, heads), problem)):
        return _config(problem, [fused])
    if all(pair := [_first(_backwards(by_keys, False, heads), problem) for by_keys in (False, True)]):
        return _config(problem, pair)
    scores, whole = map(SlabScores, (128, 64, 32, 16)), widest + -widest % 16
    products = (SlabProducts(block, min(size, whole)) for block, size in ((64, 128), (32, 128), (32, 64), (16, 64)))
    return _config(problem, [_best(scores, problem), _best(products, problem)])


def _short(tilings: Iterable[Tiling], problem: Problem) -> Kernel | None:
    return _first(tilings, problem) if _heads(problem).direct else None


def _short_forwards(problem: Problem) -> Iterator[ShortForward]:
    if problem.fits_one_tile:
        yield ShortForward(problem.short // 16, problem.short)
    elif problem.few_keys:
        yield ShortForward(4, problem.few_keys, streams=True)


def _short_backwards(problem: Problem) -> Iterator[ShortBackward]:
    if problem.fits_one_tile:
        yield ShortBackward(problem.short // 16, problem.short, shared_bias=problem.shared_bias)
    elif problem.few_keys:
        yield from (ShortBackward(warps, problem.few_keys, streams=True, slicers=warps) for warps in (4, 8))


# Several small blocks on a multiprocessor beat one large one, since the products of one overlap the softmax of another.
def _forwards(problem: Problem) -> Iterator[Forward]:
    heads = _heads(problem)
    if problem.few_queries:  # what counts is how many bytes are on their way
        if heads.float8 and heads.generation >= 80 and not heads.converted:
            yield from _raw_forwards(problem)
        if heads.direct:
            yield Forward(2, 64) if Feature.PAGED in problem.features else Forward(4, 128)
        if heads.parts > 1:  # a team sums a score in another order than the backward pass, which shows in float32
            yield from (Forward(4, 64), Forward(4, 32))
        for block, team in product((64, 32), (1, 2)):
            yield Forward(4, block, team=team, latent=heads.direct and _is_latent(problem))
    elif max(problem.dim, problem.value_dim) <= 64:
        yield Forward(4, 64 if heads.direct else 32)
    elif heads.direct:
        yield from (Forward(4, block, strips=2, held=False) for block in (64, 32))
        yield from (Forward(4, 48, held=held) for held in (False, True))
    else:
        for block, held in product((64, 32), (True, False)):
            yield Forward(8, block, held=held, skips=not heads.converted)
    for team, block, held in product((1, 2, 4), (32, 16), (True, False)):
        yield Forward(8, block, team=team, held=held)
    if not heads.direct:
        yield Forward(8, 16, team=4, overlaid=True)


def _raw_forwards(problem: Problem) -> Iterator[Forward]:
    if (problem.dim | problem.value_dim) % 16:
        return
    raw, latent = partial(Forward, raw=True), _is_latent(problem)
    if problem.group_rows > 16:  # two tiles would each read the cache
        yield from (raw(2, 64), raw(4, 64, strips=2, team=4, held=False, latent=latent))
        yield raw(8, 128, team=4, latent=latent)
    yield raw(1, 32) if problem.dim <= 64 else raw(2, 128, team=2)
    yield from (raw(2, 64, team=2), raw(4, 64, team=4, latent=latent))


def _is_latent(problem: Problem) -> bool:
    """Whether v may well be the first columns of k."""
    return problem.dim > problem.value_dim >= 256 and not (problem.dim | problem.value_dim) % 64


def _backwards(by_keys: bool, fused: bool, heads: Heads) -> Iterator[Backward]:
    """A share of dQ needs K in shared memory, and a direct copy cannot run ahead into the one stage that is in use."""
    if fused and heads.direct:
        yield Backward(True, True, 4, 32, strips=2, stages=1, ahead=False)
        yield from (Backward(True, True, 8, 64), Backward(True, True, 4, 32, held=1, stages=1, ahead=False))
    elif fused:
        yield Backward(True, True, 4, 32, held=1, stages=1)
    elif heads.converted and not by_keys:
        yield Backward(False, False, 8, 64, held=2, stages=1, ahead=False)
    for stages, ahead in ((2, True), (1, not heads.direct), (1, False)):
        for block, held in product((64, 32), (1, 0) if fused else (2, 1, 0)):
            yield Backward(by_keys, fused, 8, block, held=held, stages=stages, ahead=ahead)


def _first(tilings: Iterable[Tiling], problem: Problem) -> Kernel | None:
    return next((kernel for kernel, excess in _fitting(tilings, problem) if not excess), None)


def _best(tilings: Iterable[Tiling], problem: Problem) -> Kernel | None:
    """Where all would spill registers, the one that spills least."""
    return min(_fitting(tilings, problem), key=lambda found: found[1], default=(None,))[0]


def _fitting(tilings: Iterable[Tiling], problem: Problem) -> Iterator[tuple[Kernel, int]]:
    """Those of which enough warps fit a multiprocessor's shared memory, each with the registers that it lacks."""
    heads, room = _heads(problem), problem.device.shared_memory
    reserved = _RESERVED * (heads.generation >= 80)
    for tiling in tilings:
        size, registers = tiling.shared_bytes(heads), tiling.registers(heads) + 24 * (heads.generation < 75)
        if problem.features & _HEAVY and isinstance(tiling, (Forward, Backward)):
            registers += tiling.strips * tiling.block // 2
        warps = next((count for count, most in _OCCUPANCIES if registers <= most), 8)
        occupancy = min((room + reserved) // (size + reserved), warps // tiling.warps)
        if occupancy * tiling.warps >= (4 if isinstance(tiling, ShortForward) else 8):
            yield Kernel(tiling, size, occupancy), max(0, registers - tiling.most_registers)


def _heads(problem: Problem) -> Heads:
    major, minor = problem.device.capability
    generation, single = 80 if major >= 8 else 75 if minor >= 5 else 70, problem.dtype == torch.float32
    converted = single or (problem.dtype == torch.bfloat16 and generation < 80)
    element, parts = 4 if single else 2, 1 + (single and not problem.tf32)
    return Heads(problem.dim, problem.value_dim, element, parts, converted, generation, problem.kv_dtype is not None)


def _config(problem: Problem, kernels: list[Kernel | None], **options: int) -> Config:
    heads, found = _heads(problem), tuple(filter(None, kernels))
    options.update(PARTS=heads.parts, DROPOUT=Feature.DROPOUT in problem.features)
    return Config(heads.generation, operands.macros(problem), tuple(options.items()), found if all(kernels) else ())
