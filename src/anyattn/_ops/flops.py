"""What torch's `FlopCounterMode` counts for a pass.

As for torch's own attention kernels, that is every score of each sequence, hidden or not: two products forward and five
backward. Lengths that the host cannot read count as equal. With `masks.selected`, a query has at most k scores.
"""

from __future__ import annotations

import operator as operators
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .._call import join
from .._features import chains, lengths
from . import operator


def register() -> None:
    """With the counters that are active. Importing their module, to register with all, would import Triton."""
    for mode in _get_current_dispatch_mode_stack():
        counter = getattr(mode, "counter", mode)
        for formulas in (getattr(counter, name, None) for name in ("flop_registry", "flop_mapping")):
            if isinstance(formulas, dict):
                formulas.setdefault(torch.ops.anyattn.attend, _count)


def _count(*arguments: Any, **_: Any) -> int:
    spec, chain, tensors = operator.decoded(*arguments)
    call = join(tensors, spec)
    (batch, rows, heads, dim), value_dim = call.q.shape, call.v.shape[3]
    most = min([term.tensors[0].shape[3] for term in call.selections], default=None)
    if type(call.q) is Tensor and not call.q.is_meta:
        queries, keys = lengths.read_call(call)
        scores = sum(map(operators.mul, queries.lengths, [min(n, most or n) for n in keys.lengths]))
    else:
        scores = batch * rows * call.columns // (max(1, call.sequences) if call.kv_packed else 1)
        scores = scores if most is None else min(scores, batch * rows * most)
    if chain in chains.FIRST_BACKWARD:
        return 2 * scores * heads * (3 * dim + 2 * value_dim)
    return 2 * scores * heads * (dim + value_dim) * 3 ** len(chain)  # a derivative of a product is two more
