"""The operators that DINOv2 imports along with attention, in plain PyTorch."""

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
