"""Computes a pass on real tensors, below autograd and every tracer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .. import _dispatch
from .._backends import scratch
from .._backends.blocked.derivatives import derivative
from .._call import LEARNED, Spec, join
from .._features import chains, scales
from .._features.autocast import autocast_for


def compute(spec: Spec, chain: str, tensors: tuple[Any, ...]) -> Sequence[Any]:
    if not chain:
        return _dispatch.run(tensors, spec)
    if chain in chains.FIRST_BACKWARD:
        *own, d_out, d_stats, out, stats = tensors
        # The statistics are only ever used through their sum, so either half has the gradient of the LSE.
        d_lse = None if d_stats is None else d_stats[1].contiguous()
        upstream = torch.zeros_like(out) if d_out is None else d_out, d_lse
        found = _dispatch.run((*own, out, stats, *upstream), spec, (chain == "B", False))
        return found if found.d_sinks is None else found._replace(d_sinks=found.d_sinks.sum((0, 2)))
    call = join(tensors, spec)
    scales.refuse_derivatives(call)
    if call.q.is_meta:
        return empty_outputs(spec, chain, tensors)
    if autocast_for(call.q) is not None:
        with torch.autocast(call.q.device.type, enabled=False):
            return compute(spec, chain, tensors)
    inputs = tensors[: len(LEARNED)] + tensors[-len(chains.extra_roles(chain)) :]
    try:
        return derivative(call, chain, inputs)
    except RuntimeError as error:
        if call.deterministic or not scratch.is_exhausted(error):
            raise
    return scratch.with_less(call.q.device, lambda: derivative(call, chain, inputs))


def empty_outputs(spec: Spec, chain: str, tensors: tuple[Any, ...]) -> list[Any]:
    call = join(tensors, spec)
    facts = [role and chains.shape_and_dtype(call, role) for role in chains.output_roles(call, chain)]
    return [call.q.new_empty(each[0], dtype=each[1]) if each else None for each in facts]
