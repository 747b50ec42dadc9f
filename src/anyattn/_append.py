"""Appends to a KV cache: in one launch on an NVIDIA card, and otherwise with PyTorch operations."""

from __future__ import annotations

import torch
from torch import Tensor

from ._backends.cuda import append as kernel
from ._backends.errors import Unavailable
from ._device import describe
from ._features.cache import Append, append_plainly
from ._features.tracing import is_compiling

_unavailable: set[torch.device] = set()


def append(step: Append) -> tuple[Tensor, Tensor]:
    """As `append_plainly`, on a step that has been checked. Gradients must be off."""
    # A tracer must see the writes, and a compiler fuses them by itself.
    if is_compiling() or torch._C._len_torch_dispatch_stack() or not _suits_the_kernel(step):
        return append_plainly(step)
    device = step.q.device
    if device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return append(step)
    try:
        return kernel.run(step)
    except Unavailable:  # attention itself warns of an NVRTC that is missing
        _unavailable.add(device)
        return append_plainly(step)


def _suits_the_kernel(step: Append) -> bool:
    device, dtype = step.q.device, step.q.dtype
    if device in _unavailable or not kernel.runs_on(describe(device)):
        return False
    fitting = dtype in kernel.DTYPES and dtype == step.k.dtype == step.k_cache.dtype
    return fitting and 0 not in (step.k.numel(), step.k_cache.numel(), step.lengths.numel())
