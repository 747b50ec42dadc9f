"""Appends to a KV cache: in one launch where the `triton` backend runs, and otherwise with PyTorch operations."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor

from ._backends import triton
from ._backends.errors import Unavailable
from ._device import describe
from ._features.cache import Append, append_plainly
from ._features.tracing import is_compiling
from ._normalise import normalise
from ._problem import Stage, problem_of

Appender = Callable[[Append], "tuple[Tensor, Tensor]"]

_appenders: dict[tuple[torch.device, torch.dtype], Appender] = {}


def append(step: Append) -> tuple[Tensor, Tensor]:
    """As `append_plainly`, on a step that has been checked. Gradients must be off."""
    q = step.q
    # A tracer must see the writes, and a compiler fuses them by itself.
    if is_compiling() or torch._C._len_torch_dispatch_stack() or not (step.k.numel() and step.k_cache.numel()):
        return append_plainly(step)
    if q.is_cuda and q.device.index != torch.cuda.current_device():
        with torch.cuda.device(q.device):
            return append(step)
    key = q.device, q.dtype
    try:
        if key not in _appenders:
            _appenders[key] = _choose(q)
        return _appenders[key](step)
    except Unavailable:
        _appenders[key] = append_plainly
        return append_plainly(step)


def _choose(q: Tensor) -> Appender:
    x = q.new_empty(1, 1, 1, 1)
    if triton.refusals(problem_of(normalise(x, x, x), describe(q.device), False), Stage.FORWARD):
        return append_plainly
    try:
        from ._backends.triton.kernels.append import run
    except (ImportError, OSError):  # attention itself warns of a Triton that is broken
        return append_plainly
    return run
