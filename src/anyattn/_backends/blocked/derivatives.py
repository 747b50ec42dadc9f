"""Forward mode, and derivatives of any order, in linear memory.

Attention is a sum over strips of whole rows, and so is each of its derivatives. So autograd differentiates the plain
formula of one strip at a time, and the results are added up. `_features/chains.py` names the derivatives.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from ..._call import Call, Tensors, stats_dtype
from ..._features import chains
from ..._features.dropout import keep_scale
from ..._features.formula import formula
from ..._score.evaluate import in_dtype
from .. import scratch
from .chain_rule import own_autograd
from .groups import Group, groups
from .strips import Strip, chunks, reach

_Function = Callable[..., Sequence[Any]]

_BYTES_A_SCORE = 64  # of the formula. Each backward pass through it makes that about 2.5 times as much
_CPU_SCORES = 1 << 19
_BY_QUERY, _BY_KEY = ("q", "out", "stats"), ("k", "v")


def derivative(call: Call, chain: str, inputs: Tensors) -> list[Tensor | None]:
    """`inputs` has a tensor, or None for zeros, for each input of the chain."""
    in_roles, out_roles, wide = chains.roles(chain)[0], chains.output_roles(call, chain), stats_dtype(call.q.dtype)
    kinds: list[Any] = [role and chains.shape_and_dtype(call, role) for role in out_roles]
    totals: list[Any] = [kind and call.q.new_zeros(kind[0], dtype=wide) for kind in kinds]
    for group in groups(call) if call.q.numel() else ():
        given = [_take(group, role, tensor) for role, tensor in zip(in_roles, inputs)]
        sums = [_zeros(group, role, total) for role, total in zip(out_roles, totals)]
        for strip in _strips(group, chain):
            with own_autograd():
                leaves = [_leaf(strip, role, tensor, wide) for role, tensor in zip(in_roles, given)]
                found = _differentiated(strip, chain, wide)(*leaves)
            for role, total, part in zip(out_roles, sums, found):
                if role is not None and part is not None:
                    _add(strip, role, total, part.detach())
        for role, total, part in zip(out_roles, totals, sums):
            if role in _BY_QUERY:
                group.queries.put(_by_token(role, total), part)
            elif role in _BY_KEY:
                group.keys.add(total, part, call.deterministic)
    return [kind and total.to(kind[1]) for kind, total in zip(kinds, totals)]


def _differentiated(strip: Strip, chain: str, wide: torch.dtype) -> _Function:
    call, hidden = strip.group.call, strip.hidden_at_once()
    gains = (~strip.dropped()).to(wide) * keep_scale(call.dropout) if call.dropout else None

    def attention(q: Tensor, k: Tensor, v: Tensor, bias: Any, sinks: Any, captured: Any) -> Sequence[Tensor]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q @ k.transpose(2, 3) * call.scale
        if strip.group.rules.changes_scores and scores.numel():
            known = {"score": scores if hidden is None else scores.masked_fill(hidden, 0), "captured": captured}
            scores = strip.evaluate([strip.group.rules.score], wide, bias=bias, **known)[0].expand_as(scores)
        out, stats = formula(scores, v, sinks, hidden, gains)
        return out, stats.movedim(0, -1)

    function: _Function = attention
    for n, step in enumerate(chain):
        function = (_forward_mode if step == "f" else _backward)(function, len(chains.roles(chain[:n])[0]))
    return function


def _backward(function: _Function, count: int) -> _Function:
    return lambda *given: _gradients(function(*given[:count]), given[:count], given[count:])


def _forward_mode(function: _Function, count: int) -> _Function:
    """A backward pass is linear in the gradients that it gets, and differentiating it by them gives the tangents."""

    def tangents(*given: Any) -> Sequence[Any]:
        outputs = function(*given[:count])
        upstream = [None if x is None else torch.zeros_like(x, requires_grad=True) for x in outputs]
        return _gradients(_gradients(outputs, given[:count], upstream), upstream, given[count:])

    return tangents


def _gradients(outputs: Sequence[Any], inputs: Sequence[Any], upstream: Sequence[Any]) -> list[Tensor | None]:
    """None stands for zeros throughout."""
    pairs = [
        (x, gradient) for x, gradient in zip(outputs, upstream) if x is not None is not gradient and x.requires_grad
    ]
    if not pairs:
        return [None] * len(inputs)
    (outputs, upstream), present = zip(*pairs), [x for x in inputs if x is not None]
    found = iter(torch.autograd.grad(outputs, present, upstream, create_graph=True, allow_unused=True))
    return [None if x is None else next(found) for x in inputs]


def _strips(group: Group, chain: str) -> Iterator[Strip]:
    """Of all rows, since the LSE of one that sees no key depends on its sink."""
    (_, kv_heads, kv_len, dim), (_, heads, q_len, _) = group.k.shape, group.q.shape
    most = int(scratch.cap(group.q.device) / (_BYTES_A_SCORE * 2.5 ** (len(chain) + chain.count("f"))))
    most, share = min(most, _CPU_SCORES) if group.q.is_cpu else most, heads // kv_heads
    rows = min(q_len, 128 if group.q.is_cpu else 1024)
    rows = max(1, min(rows, most // (share * reach(group, rows))))
    pairs = max(1, most // (share * (rows + dim) * (reach(group, rows) + dim)))
    for chunk in chunks(group, max(1, pairs // kv_heads), pairs):
        for first in range(0, q_len, rows):
            span = slice(first, min(first + rows, q_len))
            columns = slice(max(0, first + group.low), min(kv_len, span.stop + group.high))
            yield Strip(group, chunk, span, columns).narrowed() or Strip(group, chunk, span, slice(0, 0))


def _by_token(role: str | None, tensor: Any) -> Tensor:
    return tensor.permute(1, 3, 2, 0) if role == "stats" else tensor


def _take(group: Group, role: str, tensor: Tensor | None) -> Tensor | None:
    """The filling of a group adds nothing to any key, since all that it adds has a factor of the shape of a result."""
    if tensor is None or role not in _BY_QUERY + _BY_KEY:
        return tensor
    place = group.keys if role in _BY_KEY else group.queries
    return place.take(_by_token(role, tensor), fill_with_zeros=role in chains.RESULT)


def _zeros(group: Group, role: str | None, total: Any) -> Any:
    """The group's part of a total, or the total itself if that has no tokens."""
    if role not in _BY_QUERY + _BY_KEY:
        return total
    return total.new_zeros((*(group.k if role in _BY_KEY else group.q).shape[:3], _by_token(role, total).shape[3]))


def _index(strip: Strip, role: str) -> Any:
    if role == "captured":
        return slice(None)
    return strip.chunk.heads if role == "sinks" else strip.keys if role in _BY_KEY else strip.queries


def _leaf(strip: Strip, role: str, tensor: Tensor | None, wide: torch.dtype) -> Tensor | None:
    if tensor is None:
        return None
    part = strip.read(tensor.detach()) if role == "bias" else tensor.detach()[_index(strip, role)]
    return in_dtype(part, wide).clone().requires_grad_()


def _add(strip: Strip, role: str, total: Tensor, part: Tensor) -> None:
    if role == "bias":
        strip.add_to(total, part)
    else:
        total[_index(strip, role)] += part
