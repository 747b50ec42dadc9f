"""Matrix products on tiles of q, k, v and dO, in every dtype.

A float32 row is `scale * 2^-14 * (high + low)`, with float16 parts and a power of two taken from the row's largest
element. Three float16 products then give float32's accuracy, however large or small the row is. To "lift" a row is to
multiply it by `2^14 / scale`, which brings it into float16's range.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

_UNLIFT_BOTH = tl.constexpr(2.0**-28)


class Tile(NamedTuple):
    """[tokens, features]. A head dim that is no power of two adds a tail tile. Unused fields repeat `high`."""

    high: tl.tensor
    low: tl.tensor
    tail_high: tl.tensor
    tail_low: tl.tensor
    scale: tl.tensor


class Sum(NamedTuple):
    """A float32 accumulator with the features of a Tile."""

    main: tl.tensor
    tail: tl.tensor


@triton.jit
def power_below(size: tl.tensor) -> tl.tuple:
    """The power of two at or below each size, and the factor that takes that size to between 2^14 and 2^15."""
    exponent = tl.minimum(tl.maximum((size.to(tl.int32, bitcast=True) >> 23) & 255, 15), 254)
    return (exponent << 23).to(tl.float32, bitcast=True), ((268 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def split(main: tl.tensor, tail: tl.tensor, dims: tl.constexpr) -> Tile:
    peak = tl.max(tl.abs(main), 1)
    if dims.tail > 0:
        peak = tl.maximum(peak, tl.max(tl.abs(tail), 1))
    scale, lift = power_below(peak)
    high, low = _halves(main * lift[:, None])
    tail_high, tail_low = _halves(tail * lift[:, None])
    return Tile(high, low, tail_high, tail_low, scale)


@triton.jit
def add_inner(total: tl.tensor, a: Tile, b: Tile, dims: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """`total + a @ b.T`, without the rows' scales. Small terms go first, because tensor cores truncate their sums."""
    if spec.parts == 2:
        total = tl.dot(a.high, b.low.T, tl.dot(a.low, b.high.T, total))
        if dims.tail > 0:
            total = tl.dot(a.tail_high, b.tail_low.T, tl.dot(a.tail_low, b.tail_high.T, total))
    total = tl.dot(a.high, b.high.T, total)
    if dims.tail > 0:
        total = tl.dot(a.tail_high, b.tail_high.T, total)
    return total


@triton.jit
def unlift(total: tl.tensor, row_scale: tl.tensor, column_scale: tl.tensor) -> tl.tensor:
    return total * (row_scale * _UNLIFT_BOTH)[:, None] * column_scale[None, :]


@triton.jit
def inner(a: Tile, b: Tile, dims: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """`a @ b.T`."""
    total = add_inner(tl.zeros((a.high.shape[0], b.high.shape[0]), tl.float32), a, b, dims, spec)
    if spec.parts > 0:
        total = unlift(total, a.scale, b.scale)
    return total


@triton.jit
def zeros(rows: tl.constexpr, dims: tl.constexpr) -> Sum:
    return Sum(tl.zeros((rows, dims.main), tl.float32), tl.zeros((rows, dims.tail or 1), tl.float32))


@triton.jit
def anchor(rows: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    """Zeros, one a row, in the register layout of a product's result. A tile that they are added to takes that layout.

    Without that, Triton lays a loaded tile out so that its row maxima need a reduction across warps, and passes it to
    the next product through shared memory.
    """
    nothing = tl.zeros((rows, columns), tl.float32)
    return tl.max(tl.dot(tl.zeros((rows, 16), tl.float16), tl.zeros((16, columns), tl.float16), nothing), 1)[:, None]


@triton.jit
def in_registers(a: Tile, dims: tl.constexpr) -> Tile:
    """The same tile, kept in registers as the left operand of many products. That frees shared memory for stages."""
    zero = anchor(a.high.shape[0], dims.main).to(a.high.dtype)
    return Tile(a.high + zero, a.low + zero, a.tail_high + zero, a.tail_low + zero, a.scale)


@triton.jit
def scaled(total: Sum, factor: tl.tensor) -> Sum:
    return Sum(total.main * factor, total.tail * factor)


@triton.jit
def _split_product(
    a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((a_high.shape[0], b_high.shape[1]), tl.float32)
    if spec.parts == 2:
        total = tl.dot(a_high, b_low, tl.dot(a_low, b_high, total))
    return tl.dot(a_high, b_high, total)


@triton.jit
def add_weighted(total: Sum, weights: tl.tensor, b: Tile, dims: tl.constexpr, spec: tl.constexpr) -> Sum:
    """`total + weights @ b`."""
    main, tail = total
    if spec.parts == 0:
        if weights.dtype == tl.float32:
            weights = weights.to(b.high.dtype)
        main = tl.dot(weights, b.high, main)
        if dims.tail > 0:
            tail = tl.dot(weights, b.tail_high, tail)
    else:
        # Each step has its own scale. It is added to the total outside the tensor cores, whose truncation would build
        # up a bias.
        weights *= b.scale[None, :]
        scale, lift = power_below(tl.max(tl.abs(weights), 1))
        high, low = _halves(weights * lift[:, None])
        scale = (scale * _UNLIFT_BOTH)[:, None]
        main += _split_product(high, low, b.high, b.low, spec) * scale
        if dims.tail > 0:
            tail += _split_product(high, low, b.tail_high, b.tail_low, spec) * scale
    return Sum(main, tail)
