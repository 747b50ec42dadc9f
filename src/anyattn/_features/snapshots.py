"""Copies of what a tensor holds now, for work that runs later: a kernel behind a queue, or a backward pass.

Lengths and masks are often refilled for the next batch, and torch's version counter misses most kinds of write.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .tracing import COMPILES, dispatch_modes, is_compiling, is_plainly_eager, is_transforming, library

_MOST_COPIED = 1 << 22  # elements of a bool or float tensor

# A compiler would drop a plain copy, so it sees operators. One that reads the host cannot be part of a CUDA graph.
_UNSAFE = getattr(getattr(torch, "Tag", None), "cudagraph_unsafe", None)
library.define("snapshot(Tensor tensor) -> Tensor")
library.define("upload(Tensor tensor, Device device) -> Tensor", **{"tags": (_UNSAFE,)} if _UNSAFE else {})  # type: ignore[arg-type]


def moved(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor, or a copy of it on the device. It does not wait for a GPU."""
    if tensor.device == device:
        return tensor
    if _is_compiled() and tensor.is_cpu:
        return torch.ops.anyattn.upload.default(tensor, device)
    if tensor.is_cpu and is_capturing(device):
        if not tensor.is_pinned():
            raise ValueError(f"{name} is on the CPU, where a CUDA graph cannot follow it; put it on {device} or pin it")
        return tensor.to(device, non_blocking=True)
    return _upload(tensor, device)


def snapshot(tensor: Tensor) -> Tensor:
    """A large mask or bias is not copied. Like q, k and v, it is left to autograd's check for edits in place."""
    if tensor.requires_grad:
        return tensor
    if (
        is_plainly_eager() and 0 in (strides := tensor.stride()) and tensor.numel() > 1
    ):  # expanded: copy what it repeats
        return _copy(tensor[tuple([slice(None if stride else 1) for stride in strides])]).expand(tensor.shape)
    return _copy(tensor)


def _copy(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() or tensor.dtype is torch.bool:
        size = tensor.numel()
        if type(size) is not int or size > _MOST_COPIED:  # comparing a symbolic size would guard on it
            return tensor
    return torch.ops.anyattn.snapshot.default(tensor) if _is_compiled() else tensor.clone()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _is_compiled() -> bool:
    return COMPILES and bool(is_compiling() or dispatch_modes()) and not is_transforming()


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A GPU would read pinned memory only when its turn comes. A clone is not pinned, and so is read at once."""
    return tensor.clone().to(device, non_blocking=device.type == "cuda")


library.impl("snapshot", torch.clone, "CompositeExplicitAutograd")
library.impl("upload", _upload, "CompositeExplicitAutograd")
if COMPILES:
    torch.library.register_fake("anyattn::upload", lambda x, device: torch.empty_like(x, device=device), lib=library)
