"""`flash_attn.modules.mlp` and the layers of `flash_attn.ops.fused_dense` for one device, in plain PyTorch."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from torch import Tensor, nn
from torch.nn import functional

Activation = Callable[[Tensor], Tensor]


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    return functional.silu(x) * y


def sqrelu_fwd(x: Tensor) -> Tensor:
    return functional.relu(x).square()


class FusedDense(nn.Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        return_residual: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.return_residual = return_residual

    def forward(self, x: Tensor) -> Any:
        return (super().forward(x), x) if self.return_residual else super().forward(x)


class Mlp(nn.Module):
    _inputs = 1  # of the activation, for each hidden feature

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Activation = functional.gelu,
        bias1: bool = True,
        bias2: bool = True,
        return_residual: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        hidden = hidden_features or 4 * in_features
        self.activation, self.return_residual = activation, return_residual
        self.fc1 = nn.Linear(in_features, self._inputs * hidden, bias1, device, dtype)
        self.fc2 = nn.Linear(hidden, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor) -> Any:
        *values, gate = self.fc1(x).chunk(self._inputs, -1)
        y = self.fc2(values[0] * self.activation(gate) if values else self.activation(gate))
        return (y, x) if self.return_residual else y


class GatedMlp(Mlp):
    _inputs = 2

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Activation = functional.sigmoid,
        bias1: bool = True,
        bias2: bool = True,
        multiple_of: int = 128,
        return_residual: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        hidden = -(-(hidden_features or 8 * in_features // 3) // multiple_of) * multiple_of
        super().__init__(in_features, hidden, out_features, activation, bias1, bias2, return_residual, device, dtype)


class FusedMLP(Mlp):
    """`checkpoint_lvl` and `heuristic` tune the original's kernels, and change no result."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        bias1: bool = True,
        bias2: bool = True,
        activation: str = "gelu_approx",
        return_residual: bool = False,
        checkpoint_lvl: int = 0,
        heuristic: int | str = "auto",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        known: Any = {
            "gelu_approx": partial(functional.gelu, approximate="tanh"),
            "relu": functional.relu,
            "sqrelu": sqrelu_fwd,
        }
        if activation not in known:
            raise ValueError(f"activation is {activation!r}; it must be one of {', '.join(known)}")
        sizes = in_features, hidden_features, out_features
        super().__init__(*sizes, known[activation], bias1, bias2, return_residual, device, dtype)
