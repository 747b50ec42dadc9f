"""The steps of an expression that Triton's own operators do not match. `expression.py` calls them by name."""

from __future__ import annotations

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The closed form cancels near zero, where a soft cap would multiply its error.
    x2 = x * x
    series = x + x * x2 * (-1 / 3 + x2 * (2 / 15 + x2 * (-17 / 315 + x2 * (62 / 2835 - x2 * (1382 / 155925)))))
    return tl.where(x2 < 0.09, series, 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1))


@triton.jit
def fast_tanh(x: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if spec.nvidia and spec.parts == 0:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        y = tanh(x)
    return y


@triton.jit
def exact_mul(a: tl.tensor, b: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """It is never fused with an addition."""
    if spec.nvidia:
        y = tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1)
    else:
        y = a * b
    return y


@triton.jit
def power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    size = tl.where((b == 0) | (tl.abs(a) == 1), 1.0, tl.exp2(b * tl.log2(tl.abs(a))))
    signed = tl.where(tl.floor(b / 2) * 2 == b, size, tl.where(tl.floor(b) == b, -size, float("nan")))
    return tl.where(a < 0, signed, size)


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """With the sign of b, as in Python."""
    rest = a % b
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def quotient(n: tl.tensor, multiplier: tl.tensor, shift: tl.tensor) -> tl.tensor:
    sign = n >> 31
    product = (n ^ sign).to(tl.int64) * (multiplier.to(tl.int64) & 0xFFFFFFFF)
    return (product >> shift).to(tl.int32) ^ sign


@triton.jit
def bounded(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    index = tl.where(index < 0, index + size, index)
    return tl.where(index < 0, size - 1, tl.minimum(index, size - 1))


@triton.jit
def real(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:  # a finite bias must stay finite
        most: tl.constexpr = 3.4028234663852886e38
        x = tl.where(tl.abs(x) < float("inf"), tl.minimum(tl.maximum(x, -most), most), x)
    return x.to(tl.float32)
