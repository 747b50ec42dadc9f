"""What autocast asks of a tensor, in any torch version."""

from __future__ import annotations

import torch
from torch import Tensor

_ONE_API = hasattr(torch, "get_autocast_dtype")  # torch 2.4


def autocast_for(tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast asks for on the tensor's device, if it is on there."""
    if tensor.is_cuda:
        if not torch.is_autocast_enabled():
            return None
        return torch.get_autocast_dtype("cuda") if _ONE_API else torch.get_autocast_gpu_dtype()
    if not _ONE_API:
        return torch.get_autocast_cpu_dtype() if tensor.is_cpu and torch.is_autocast_cpu_enabled() else None
    kind = "cpu" if tensor.is_cpu else tensor.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None
