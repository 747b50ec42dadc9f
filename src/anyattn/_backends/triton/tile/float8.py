"""Widens the bytes of a float8 cache to q's dtype. That is exact, for subnormals, infinities and NaN too.

Kernels take such a cache as int8, because which float8 types Triton has depends on the card.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _moved(stored: tl.tensor, fraction: tl.constexpr, bias: tl.constexpr, nan: tl.tensor) -> tl.tensor:
    """Puts the fields where float32 has them, and corrects the exponent's bias with a product."""
    fields: tl.constexpr = -(1 << 31) + (0x7F << (23 - fraction))
    bits = (stored.to(tl.int32) << (23 - fraction)) & fields
    return tl.where(nan, float("nan"), bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - bias))


@triton.jit
def widened(stored: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if spec.cache == "float8_e5m2":  # the high byte of a float16
        x = (stored.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    elif spec.cache == "float8_e5m2fnuz":
        x = _moved(stored, 2, 16, stored == -128)
    elif spec.cache == "float8_e4m3fnuz":
        x = _moved(stored, 3, 8, stored == -128)
    elif spec.converts_e4m3:
        x = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        x = _moved(stored, 3, 7, (stored & 0x7F) == 0x7F)
    return x.to(spec.dtype)
