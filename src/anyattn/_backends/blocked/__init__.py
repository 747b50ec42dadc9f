"""Attention from PyTorch operations: every option on every device, in linear memory.

`pieces` and `groups` turn a call into dense batches, and `strips` cuts those into blocks of queries with the keys that
they see. A group runs on torch's own kernel where `fused` finds that exact, and otherwise through `unfused`.
`chosen` makes the groups of a call whose queries select their keys.
`derivatives` has every derivative beyond the first backward pass, for all backends.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..._call import Call, Gradients, Result, Upstream, stats_dtype
from ..._features import scales
from ..._features.statistics import add_sinks, sink_gradients
from ..._problem import Feature, Problem, Stage
from ..base import dtype_name
from ..errors import Refusal
from ..tape import Recorder
from . import fused, unfused
from .groups import Given, groups, is_one_group

_NEVER_FUSED = {Feature.SOFTCAP, Feature.DROPOUT, Feature.SELECTED, Feature.KV_SCALE}


class Config(NamedTuple):
    operands: torch.dtype  # of the unfused products; sums and softmax are float32 or better
    fused: torch.dtype | None  # the dtype in which torch's kernel is tried

    def __str__(self) -> str:
        own = f"{dtype_name(self.operands)} products"
        return own if self.fused is None else f"torch's {dtype_name(self.fused)} kernel where exact, else {own}"


def refusals(problem: Problem, stage: Stage) -> list[Refusal]:
    return []


def configure(problem: Problem, stage: Stage) -> Config:
    device, dtype = problem.device, problem.dtype
    tensor_cores_from = {torch.float16: (7, 0), torch.bfloat16: (8, 0)}.get(dtype)
    narrow = device.kind == "cuda" and tensor_cores_from is not None and device.capability >= tensor_cores_from
    operands = dtype if narrow else stats_dtype(dtype)
    if problem.features & _NEVER_FUSED or not fused.takes(problem, stage):
        return Config(operands, None)
    return Config(operands, dtype if device.kind == "cpu" else operands)


def forward(call: Call, config: Config, recorder: Recorder) -> Result:
    q, (batch, rows, heads, _) = call.q, call.q.shape
    whole = is_one_group(call)
    if not whole:
        out = q.new_zeros((batch, rows, heads, call.v.shape[3]))
        stats = q.new_zeros((2, batch, heads, rows), dtype=stats_dtype(q.dtype))
        stats[1] = -torch.inf
    gains = scales.gains(call) if call.scales_v else None
    for group in groups(call):
        group = group if group.k.dtype is q.dtype else group._replace(k=group.k.to(q.dtype), v=group.v.to(q.dtype))
        found = None if config.fused is None else fused.forward(group, config.fused)
        part, part_stats = found or unfused.forward(group, config.operands)
        if call.sinks is not None:
            part_stats, share = add_sinks(part_stats, call.sinks)
            part = part * share[..., None]
        if gains is not None:
            part = part * (gains if isinstance(gains, float) else group.queries.take(gains.expand(batch, rows, -1, 1)))
        if whole:
            return Result(_stored(part, q.dtype), part_stats.contiguous())
        group.queries.put(out, part)
        group.queries.put(stats.permute(1, 3, 2, 0), part_stats.permute(1, 2, 3, 0))
    return Result(out, stats)


def backward(call: Call, result: Result, upstream: Upstream, config: Config, recorder: Recorder) -> Gradients:
    q, k, v, bias, wide = call.q, call.k, call.v, call.bias, stats_dtype(call.q.dtype)
    d_bias = bias.new_zeros(bias.shape, dtype=wide) if bias is not None and upstream.bias_needs_grad else None
    d_captured = None if call.captured is None else torch.zeros_like(call.captured, dtype=wide)
    delta = torch.zeros_like(result.stats[0])
    whole = is_one_group(call)
    shared = call.pages is not None or call.band.width() < call.columns  # pieces may have keys in common
    shared = shared or bool(call.selections)
    if not whole:
        dq = q.new_zeros(q.shape)
        dk, dv = (tensor.new_zeros(tensor.shape, dtype=wide if shared else q.dtype) for tensor in (k, v))
    for group in groups(call):
        queries, keys = group.queries, group.keys
        given = Given(
            queries.take(result.out),
            queries.take(result.stats.permute(1, 3, 2, 0)).permute(3, 0, 1, 2),
            queries.take(upstream.d_out, fill_with_zeros=True),
            None if upstream.d_lse is None else queries.take(upstream.d_lse.transpose(1, 2), fill_with_zeros=True),
            upstream.partial,
        )
        part_delta = None if call.sinks is None and not upstream.partial else given.delta()
        parts = None if config.fused is None else fused.backward(group, given, config.fused)
        parts = parts or unfused.backward(group, given, config.operands, part_delta, d_bias, d_captured)
        if part_delta is not None:
            queries.put(delta.transpose(1, 2), part_delta)
        if whole:
            dq, dk, dv = (_stored(part, q.dtype) for part in parts)
            continue
        queries.put(dq, parts[0])
        for total, part in ((dk, parts[1]), (dv, parts[2])):
            if shared:
                keys.add(total, part, call.deterministic)
            else:
                keys.put(total, part)
    d_bias = None if bias is None or d_bias is None else d_bias.to(bias.dtype)
    d_captured = None if d_captured is None else d_captured.to(call.captured)
    d_sinks = None if call.sinks is None else sink_gradients(call.sinks, result.stats, delta)
    return Gradients(dq, dk.to(q.dtype), dv.to(q.dtype), d_bias, d_sinks, d_captured)


def _stored(part: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    part = part.transpose(1, 2)
    return (part if part.dtype is dtype else part.to(dtype, memory_format=torch.contiguous_format)).contiguous()
