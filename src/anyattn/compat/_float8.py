"""float8 queries and `descale` arguments, as FlashAttention and FlashMLA take them -> what `attention` takes."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._features.arguments import float_tensor
from .._features.scales import FLOAT8


def widened(x: Any) -> Any:
    """bfloat16 holds every float8 value, and is what the originals give for float8 queries. Anything else passes."""
    return x.bfloat16() if isinstance(x, Tensor) and x.dtype in FLOAT8 else x


def kv_scale(*descales: tuple[str, Tensor | None]) -> tuple[Tensor | float, Tensor | float] | None:
    """From the name and value of the scales of q, k and v. Scores are linear in q, so its scale joins k's."""
    q, k, v = [None if value is None else float_tensor(name, value, None) for name, value in descales]
    if q is not None and k is not None and any([1 != a != b != 1 for a, b in zip(q.shape[::-1], k.shape[::-1])]):
        names = f"{descales[0][0]} and {descales[1][0]}"
        raise ValueError(f"{names} have shapes {tuple(q.shape)} and {tuple(k.shape)}; both go by the heads of k")
    k = k if q is None else q if k is None else q.float() * k
    return None if k is None and v is None else (1.0 if k is None else k, 1.0 if v is None else v)
