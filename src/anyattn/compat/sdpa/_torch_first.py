"""Which calls on a CPU the SDPA patch leaves to torch, because its fused kernel takes them and is at least as fast.

The plan cannot serve these through `blocked`: the host time of a call into anyattn is itself the loss.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._backends.blocked.torch_kernels import CPU_KEYS_THAT_SHOW_NAN

_FLASH = 1  # of torch's SDPBackend
_ZEROES_EMPTY_ROWS = torch.__version__ >= "2.5"


def torch_is_better(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> bool:
    """Only shapes are read. With the values that are hard for torch, the result is what it was without the patch."""
    if is_causal or dropout_p or query.dtype is not torch.float32 or (scale is not None and not scale > 0):
        return False
    if mask is not None and (mask.dtype is not torch.bool or mask.dim() < 2 or not _ZEROES_EMPTY_ROWS):
        return False  # torch's kernel goes wrong on a row that an additive mask hides
    trains = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
    if trains or forward_ad._current_level >= 0:
        return False  # it has no second derivatives and no JVP
    # Asking for torch's choice raises if no enabled kernel fits, and a tracer's tensors always get the answer "math".
    if type(query) is not Tensor or not torch._C._get_math_sdp_enabled():
        return False
    return (
        query.dim() == key.dim() == value.dim() == 4
        and query.numel() > 0
        and value.numel() > 0
        and key.shape[2] >= CPU_KEYS_THAT_SHOW_NAN
        and query.shape[1] == key.shape[1]  # `blocked` is faster on grouped heads
        and torch._fused_sdp_choice(query, key, value, mask, 0.0, False) == _FLASH
    )
