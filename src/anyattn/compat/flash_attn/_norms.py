"""flash_attn's norms in plain PyTorch: dropout, add the residual, then normalise, in float32."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """The norm; then, each where asked for, a second one with `weight1`, the sum, and the masks of x and x1."""
    wide = torch.promote_types(x.dtype, torch.float32)
    scaled = x.to(wide) if rowscale is None else x.to(wide) * rowscale.reshape(*x.shape[:-1], 1)
    total, mask = _dropped(scaled, dropout_p)
    mask1 = None
    if x1 is not None:
        second, mask1 = _dropped(x1.to(wide), dropout_p)
        total = total + second
    if residual is not None:
        total = total + residual
    centred = total if is_rms_norm else total - total.mean(-1, keepdim=True)
    unit = centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt()

    def affine(gain: Tensor, shift: Tensor | None) -> Tensor:
        y = unit * (gain.to(wide) + 1 if zero_centered_weight else gain)
        return (y if shift is None else y + shift).to(out_dtype or x.dtype)

    stream = total.to(residual.dtype if residual is not None else wide if residual_in_fp32 else x.dtype)
    stream = stream if residual_out is None else residual_out.copy_(stream)
    results: list[Any] = [affine(weight, bias) if out is None else out.copy_(affine(weight, bias))]
    results += [] if weight1 is None else [affine(weight1, bias1)]
    results += [stream] * bool(prenorm) + [mask, mask1] * bool(return_dropout_mask)
    return results[0] if len(results) == 1 else tuple(results)


def rms_norm_fn(*args: Any, **kwargs: Any) -> Any:
    """The arguments of `layer_norm_fn`, less `is_rms_norm`."""
    later = zip(("return_dropout_mask", "out_dtype", "out", "residual_out"), args[13:])
    return layer_norm_fn(*args[:13], **dict(later), **kwargs, is_rms_norm=True)  # type: ignore[misc]


def layer_norm_linear_fn(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    options: dict[str, Any] = {"eps": eps, "residual_in_fp32": residual_in_fp32, "is_rms_norm": is_rms_norm}
    y, stream = layer_norm_fn(x, norm_weight, norm_bias, residual, prenorm=True, **options)
    y = nn.functional.linear(y, linear_weight.to(y.dtype), None if linear_bias is None else linear_bias.to(y.dtype))
    return (y, stream) if prenorm else y


def dropout_add_layer_norm(
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
    *,
    is_rms_norm: bool = False,
) -> Any:
    """The older spelling, with a scale for each feature of x0 and one mask."""
    x = x0 if layerscale is None else (x0 * layerscale).to(x0.dtype)
    steps = epsilon, dropout_p, rowscale, True, residual_in_fp32, False, is_rms_norm, True
    y, stream, mask, _ = layer_norm_fn(x, weight, bias, residual, None, None, None, *steps)
    if return_dropout_mask:
        mask = torch.ones_like(x0, dtype=torch.uint8) if mask is None else mask.to(torch.uint8)
        return (y, stream, mask) if prenorm else (y, mask)
    return (y, stream) if prenorm else y


dropout_add_rms_norm = partial(dropout_add_layer_norm, is_rms_norm=True)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return layer_norm_fn(x, weight, bias, eps=epsilon)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return rms_norm_fn(x, weight, None, eps=epsilon)


class RMSNorm(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = nn.Dropout(dropout_p) if dropout_p else None
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0 if self.zero_centered_weight else 1)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        p = self.drop.p if self.drop is not None and self.training else 0.0
        steps = self.eps, p, None, prenorm, residual_in_fp32, self.zero_centered_weight
        return rms_norm_fn(x, self.weight, self.bias, residual, None, None, None, *steps)


class DropoutAddLayerNorm(nn.Module):
    _is_rms_norm = False

    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.prenorm, self.p, self.eps, self.residual_in_fp32 = prenorm, p, eps, residual_in_fp32
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.bias = None if self._is_rms_norm else nn.Parameter(torch.zeros_like(self.weight))

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:
        steps = self.p * self.training, self.eps, None, None, self.prenorm, self.residual_in_fp32
        return dropout_add_layer_norm(x0, residual, self.weight, self.bias, *steps, is_rms_norm=self._is_rms_norm)


class DropoutAddRMSNorm(DropoutAddLayerNorm):
    _is_rms_norm = True


def _dropped(x: Tensor, p: float) -> tuple[Tensor, Tensor | None]:
    return torch.native_dropout(x, p, True) if p else (x, None)
