"""`merge`: attention over the union of disjoint sets of keys, from the attention over each."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ._call import stats_dtype
from ._features.arguments import float_tensor


def merge(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """Combine results of `attention(..., return_lse=True)` for the same queries. It is differentiable.

    Each argument is a list of parts, or the parts stacked on dim 0. An infinite LSE of either sign marks a row that
    saw no key, whatever its output holds. The sum is taken in float32 or better, and has the first part's dtype.
    """
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(f"merge got {len(outs)} outs and {len(lses)} lses; it needs as many of each, at least one")
    first = outs[0]
    for n, (out, lse) in enumerate(zip(outs, lses)):
        device = getattr(first, "device", torch.device("cpu"))
        float_tensor(f"outs[{n}]", out, device)
        float_tensor(f"lses[{n}]", lse, device)
        if out.dim() < 3 or out.shape != first.shape:
            raise ValueError(f"outs[{n}] has shape {tuple(out.shape)}; all must have one shape [..., len, heads, dim]")
        fitting = (*out.shape[:-3], out.shape[-2], out.shape[-3])
        if lse.shape != fitting:
            raise ValueError(f"lses[{n}] has shape {tuple(lse.shape)}; it must be [..., heads, len] = {fitting}")
    stacked = torch.stack(list(lses)).to(stats_dtype(first.dtype))
    empty = stacked.isinf()
    nothing = empty.all(0)
    # Rows with no key at all get finite logits, or their gradient would be NaN.
    logits = stacked.masked_fill(empty, -torch.inf).masked_fill(nothing, 0)
    weights, hidden = (tensor.transpose(-1, -2).unsqueeze(-1) for tensor in (logits.softmax(0), empty))
    total = first.masked_fill(hidden[0], 0) * weights[0]
    for n in range(1, len(outs)):
        total = torch.addcmul(total, outs[n].masked_fill(hidden[n], 0), weights[n])
    return total.to(first.dtype).contiguous(), logits.logsumexp(0).masked_fill(nothing, -torch.inf)
