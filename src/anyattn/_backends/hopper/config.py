"""Chooses the kernel and its tile sizes for a `Problem`."""

from __future__ import annotations

from typing import NamedTuple

from ..._problem import Feature, Problem
from ..cuda import operands
from ..cuda.compiler import Macros

# These take registers for each column of a tile, and so do masks.
_HEAVY = {Feature.BIAS, Feature.SCORE, Feature.DROPOUT, Feature.PREDICATE}
MASKS = {Feature.PREDICATE, Feature.INTERVALS, Feature.DENSE_MASK, Feature.BLOCK_MASK}
_CHANGES_SCORES = {Feature.BIAS, Feature.SCORE, Feature.DROPOUT, Feature.SOFTCAP}
_EIGHT_BIT = {Feature.BAND, Feature.PACKED, Feature.PADDED, Feature.SINKS}
_STAGED_ELEMENTS = 100 << 10  # of Q, K and V in shared memory
_SELECTED_COLUMNS = 1664  # of tiles of 64 rows, which shared memory holds beside P and dS


class Config(NamedTuple):
    name: str
    block_q: int
    block_kv: int
    operands: Macros
    macros: Macros
    backward: Config | None = None  # of a forward pass, so that the kernels of a step compile side by side

    @property
    def serves(self) -> bool:
        """Whether it has the parameters of forward_serving.cuh."""
        return ("SERVING", True) in self.macros

    @property
    def finishes(self) -> bool:
        """Whether finish.cu follows it."""
        return ("ONE_TILE", False) in self.macros

    def __str__(self) -> str:
        rows = "heads" if self.name.startswith("selected") else "queries"
        return f"{self.name}.cu, {self.block_q} {rows} x {self.block_kv} keys" + ", for a cache" * self.serves


class _Blocks(NamedTuple):
    """How forward.cu cuts up the keys."""

    size: int
    skipped: bool = False  # by a warpgroup that sees nothing of one
    one: bool = False  # holds all the keys


def is_wide(problem: Problem) -> bool:
    return max(problem.dim, problem.value_dim) > 256


def is_latent(problem: Problem) -> bool:
    return problem.v_in_k and is_wide(problem)


def gathers(problem: Problem) -> bool:
    """Whether its pages hold runs that are too short for TMA, whose swizzle repeats every eight rows."""
    return problem.page_alignment < 8


def against_eight_bits(problem: Problem) -> str | None:
    """Why a call with `quantize=True` runs in full precision, or None."""
    if not problem.quantize:
        return "a gradient is needed"
    if problem.dim != problem.value_dim or problem.dim not in (64, 128):
        return "the eight-bit kernel takes head dims 64 and 128"
    if problem.kv_dtype is not None:
        return "the eight-bit kernel takes no float8 cache"
    if others := problem.features - _EIGHT_BIT:
        return "the eight-bit kernel does not fuse: " + ", ".join(sorted(feature.value for feature in others))
    return None if problem.large and not problem.few_queries else "rounding k and v would take more time than it saves"


def forward(problem: Problem) -> Config:
    if Feature.SELECTED in problem.features:
        return _by_halves(problem, "selected_forward")
    if against_eight_bits(problem) is None:
        return _config(problem, "forward_eight", 128, 256, BLOCK_KV=256)
    paged = Feature.PAGED in problem.features
    serves = paged or (problem.long_cache and not problem.features & MASKS)
    found = _by_halves(problem, "forward_latent") if serves and is_latent(problem) else _forward(problem, serves)
    macros = (*found.macros, ("SERVING", serves), ("PAGED", paged), ("GATHERS", gathers(problem)))
    return found._replace(macros=macros, backward=None if paged or problem.kv_dtype else backward(problem))


def _by_halves(problem: Problem, name: str) -> Config:
    """A kernel on halves.cuh."""
    slot = max(_panels(problem.dim), problem.value_dim + -problem.value_dim % 128)
    stages = min(6, (_SELECTED_COLUMNS + 64 - _panels(problem.dim)) // slot) // 2 * 2
    return _config(problem, name, 64, 64, STAGES=stages)


def _forward(problem: Problem, serves: bool) -> Config:
    dim, value_dim = _panels(problem.dim), _panels(problem.value_dim)
    if is_wide(problem):
        block_kv = 128 if dim <= 512 else 64
        return _config(
            problem, "forward_wide", 128, block_kv, BLOCK_KV=block_kv, SMALL_PAGES=problem.page_alignment < 64
        )
    heavy, float8 = bool(problem.features & (_HEAVY | MASKS)), problem.kv_dtype is not None
    warpgroups = _warpgroups(problem, serves)
    if heavy or float8 or serves or max(dim, value_dim) > 128:
        blocks = _Blocks(64 if heavy and warpgroups > 2 else _largest_block(dim, value_dim, heavy, float8))
    else:
        blocks = _light_blocks(problem, warpgroups)
    block_kv, skips, one_block = blocks
    # On an H100, queries in registers gain a few percent at 128, and next to nothing at 64, 96 or (in part) 256.
    holds_q = 96 < problem.dim <= 128 and value_dim <= 128 and warpgroups == 2 and not (heavy or float8)
    q_stages = 2 if dim + value_dim <= 256 and not (holds_q or float8) else 1
    # Warpgroups that skip work on different blocks, so they take all the stages that fit.
    fitting = (_STAGED_ELEMENTS - q_stages * 64 * warpgroups * dim) // (block_kv * (dim + value_dim))
    return _config(
        problem,
        "forward",
        64 * warpgroups,
        block_kv,
        WARPGROUPS=warpgroups,
        BLOCK_KV=block_kv,
        STAGES=fitting if skips else 3 if warpgroups > 2 and max(block_kv, dim, value_dim) < 128 else 2,
        Q_STAGES=q_stages,
        HOLDS_Q=holds_q,
        SKIPS=skips,
        ONE_BLOCK=one_block,
    )


def _warpgroups(problem: Problem, serves: bool) -> int:
    """More of them hide more of the softmax, if they have the registers and their taller tile wastes little."""
    widest, masked = max(problem.dim, problem.value_dim), problem.features & MASKS
    heavy = problem.features & (_HEAVY - {Feature.DROPOUT} if problem.brief and widest <= 64 else _HEAVY)
    if serves or heavy or problem.kv_dtype or Feature.BLOCK_MASK in masked or (masked and problem.narrow):
        return 2
    if widest > 64:
        return 3 if widest <= 128 and problem.few_keys and not masked else 2
    if problem.short:
        return max(2, -(-problem.short // 64))
    return 4 if problem.brief or problem.narrow or problem.few_keys or problem.value_dim <= 48 else 3


def _light_blocks(problem: Problem, warpgroups: int) -> _Blocks:
    """For a kernel with registers to spare, which the lengths can decide."""
    keys = problem.few_keys or problem.short
    if 0 < keys <= 128:
        return _Blocks(max(64, keys), one=True)
    if problem.narrow:
        return _Blocks(64, skipped=True)
    if warpgroups == 4:
        uneven = Feature.BAND in problem.features or (problem.brief and not problem.short)  # their shares of the work
        return _Blocks(80 if problem.value_dim <= 48 else 64, skipped=uneven)
    return _Blocks(keys // 2 or 128)


def _largest_block(dim: int, value_dim: int, heavy: bool, float8: bool) -> int:
    """For two warpgroups. A float8 cache needs room for K and V as they are stored, too."""
    if float8 and dim + value_dim > 256:
        return 64 if dim + value_dim <= 384 else 48
    block_kv = 80 if value_dim > 192 or dim + value_dim > 384 else 96 if dim + value_dim > 320 else 128
    return 64 if heavy and block_kv < 128 else block_kv


def backward(problem: Problem) -> Config:
    widest = max(problem.dim, problem.value_dim)
    if Feature.SELECTED in problem.features:
        stages = min(4, (_SELECTED_COLUMNS - _panels(problem.dim) - _panels(problem.value_dim)) // _panels(widest))
        return _config(problem, "selected_backward", 64, 64, STAGES=stages, JOINED=problem.latent)
    if problem.value_dim <= 128 < problem.dim <= 192 and not problem.features & _CHANGES_SCORES:
        return _config(problem, "backward_wide", 64, 128, BLOCK_Q=64, STAGES=2, ONE_TILE=False)
    if widest > 128:
        return _config(problem, "backward_slab", 128, 128)
    block_q, stages = (96, 3) if widest <= 64 else (64, 2)
    # The blocks of a mask are powers of two, as a rule.
    if problem.features & {*_HEAVY, Feature.BLOCK_MASK} or problem.narrow or problem.short % 96:
        block_q = 64
    return _config(problem, "backward", block_q, 128, BLOCK_Q=block_q, STAGES=stages, ONE_TILE=problem.one_key_tile)


def _panels(dim: int) -> int:
    """The columns that a head takes in shared memory, which is laid out in panels of 64."""
    return dim + -dim % 64


def _config(problem: Problem, name: str, block_q: int, block_kv: int, **macros: int) -> Config:
    own = (("DROPOUT", Feature.DROPOUT in problem.features), *macros.items())
    return Config(name, block_q, block_kv, operands.macros(problem), own)
