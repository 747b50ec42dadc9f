"""Gradients that kernels sum with atomic additions: those of a bias, and of the tensors that a score function reads.

Usually an element is one float32. A deterministic sum cannot depend on the order of its terms, so there an element is
32 integers, and a term adds its whole mantissa to the one for its exponent. Nothing is rounded until the end.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._call import Call
from .._score.lowering import LEARNED, Code
from .tape import Recorder

BINS = 32  # each for 8 exponents
_LOWEST_EXPONENT = -150  # of a mantissa's last bit, were the exponent field 0


def start(call: Call, code: Code, learned: Sequence[str], recorder: Recorder) -> list[Tensor | None]:
    """The zeros for each of `LEARNED`, or None."""
    found: list[Tensor | None] = []
    for target, name in enumerate(LEARNED):
        exact = any(each.target == target and each.in_any_order for each in code.gradients)
        if name not in learned:
            found.append(None)
        elif exact:
            found.append(recorder.buffer((*getattr(call, name).shape, BINS), torch.int64, zeroed=True))
        else:
            found.append(recorder.buffer(getattr(call, name).shape, zeroed=True))
    return found


def finish(call: Call, sums: Sequence[Tensor | None], recorder: Recorder) -> list[Tensor | None]:
    """The gradients, after the last launch."""
    found = list(sums)
    for target, (name, own) in enumerate(zip(LEARNED, sums)):
        if own is not None and own.dtype != (like := getattr(call, name)).dtype:
            found[target] = gradient = recorder.buffer(like.shape, like.dtype)
            recorder.afterwards(_round, own, gradient)
    return found


def _round(sums: Tensor, gradient: Tensor) -> None:
    if sums.dtype == torch.int64:
        exponents = torch.arange(BINS, dtype=torch.float64, device=sums.device) * (256 // BINS) + _LOWEST_EXPONENT
        sums = (sums * exponents.exp2()).sum(-1).float()
    gradient.copy_(sums)


def accumulate(total: Tensor, index: Tensor, part: Tensor, deterministic: bool) -> None:
    """`total[index] += part`, with repeats. Which operation sums in a fixed order depends on the device."""
    if deterministic and not total.is_cpu:
        total.index_put_((index,), part.to(total.dtype), accumulate=True)
    else:
        total.index_add_(0, index, part.to(total.dtype))
