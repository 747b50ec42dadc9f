"""The backward pass over a paged cache, for a backend whose own backward takes no pages."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from .._call import Call, Gradients, Result, Upstream
from .tape import Recorder


def backward(
    run: Callable[..., Gradients], call: Call, pages: Tensor, result: Result, upstream: Upstream, config: Any
) -> Gradients:
    """Sequences may share pages, so their keys are gathered into rows, and the gradients summed back."""
    index = pages.flatten().long().clamp(0, call.k.shape[0] - 1)
    k, v = (x[index].view(pages.shape[0], -1, *x.shape[2:]) for x in (call.k.contiguous(), call.v.contiguous()))
    found = run(call._replace(k=k, v=v, pages=None), result, upstream, config, Recorder(k.device))
    dk, dv = (
        x.new_zeros(x.shape, dtype=torch.float32).index_put_((index,), rows.view(-1, *x.shape[1:]).float(), True)
        for x, rows in ((call.k, found.dk), (call.v, found.dv))
    )
    return found._replace(dk=dk.to(call.k.dtype), dv=dv.to(call.v.dtype))
