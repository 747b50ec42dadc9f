"""The operators that models import along with attention, in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """Add `alpha * scaling * source` to the rows `index` of `input`, in place."""
    scaled = source if scaling is None else source * scaling
    return input.index_add_(0, index, scaled.to(input.dtype), alpha=alpha)


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """The chosen rows of each source, flattened and joined."""
    if len(sources) != len(indices):
        raise ValueError(f"index_select_cat got {len(sources)} sources and {len(indices)} indices; they must pair up")
    return torch.cat([source.index_select(0, index).flatten() for source, index in zip(sources, indices)])


def rms_norm(x: Tensor, weight: Tensor | None, eps: float = 1e-6) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    unit = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (unit if weight is None else unit * weight).to(x.dtype)


def rms_norm_add(x: Tensor, y: Tensor, weight: Tensor | None, eps: float = 1e-6) -> Tensor:
    """Add y to x in place, and return the norm of that."""
    return rms_norm(x.add_(y), weight, eps)


class RMSNorm(nn.Module):
    def __init__(self, dim: int, include_weight: bool = True, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps, self.weight = eps, nn.Parameter(torch.ones(dim)) if include_weight else None

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)

    def increment_and_forward_(self, x: Tensor, y: Tensor) -> Tensor:
        return rms_norm_add(x, y, self.weight, self.eps)


def swiglu(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    w3: Tensor,
    b3: Tensor | None,
    *,
    op: object = None,
) -> Tensor:
    """`op` chose among the original's kernels for this one function."""
    linear = nn.functional.linear
    return linear(nn.functional.silu(linear(x, w1, b1)) * linear(x, w2, b2), w3, b3)


class SwiGLU(nn.Module):
    """`w3(silu(w1(x)) * w2(x))`, with the original's parameter names: `w12` holds `w1` and `w2` by default."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        *,
        _pack_weights: bool = True,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.hidden_features = hidden_features or in_features
        self.out_features = out_features or in_features
        self.w12 = nn.Linear(in_features, 2 * self.hidden_features, bias) if _pack_weights else None
        if not _pack_weights:
            self.w1, self.w2 = (nn.Linear(in_features, self.hidden_features, bias) for _ in range(2))
        self.w3 = nn.Linear(self.hidden_features, self.out_features, bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = (self.w1(x), self.w2(x)) if self.w12 is None else self.w12(x).chunk(2, dim=-1)
        return self.w3(nn.functional.silu(gate) * value)
