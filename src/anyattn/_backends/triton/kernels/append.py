"""Rotates q and the new keys, and writes those and the new values into a cache. A program takes one head of one token.

A token whose slot lies outside the cache is not written, and one beyond the rotary tables becomes NaN.
A negative position, as in a row that only pads the batch, is turned like 0.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._features.cache import Append, append_plainly
from ...tape import Recorder
from ..launch import launch
from ..records import Long, Pointer


class _Tokens(NamedTuple):
    """[batch, size, heads, dim] with any strides."""

    data: Pointer
    batch: int
    size: int
    heads: int
    dim: int
    batch_stride: Long
    row_stride: Long
    head_stride: Long
    dim_stride: Long


class _Turn(NamedTuple):
    """Contiguous tables [positions, pairs]."""

    cos: Pointer
    sin: Pointer
    starts: Pointer  # each row's first position
    positions: int
    pairs: int
    interleaved: int
    q_step: int


class _Appending(NamedTuple):
    dtype: torch.dtype
    tables: torch.dtype | None
    paged: bool
    left_padded: bool
    block: int = 128
    warps: int = 1
    stages: int = 1


@triton.jit
def _head(x: _Tokens, batch: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x.data + batch * x.batch_stride + token * x.row_stride + head * x.head_stride


@triton.jit
def _copy(
    x: _Tokens,
    source: tl.tensor,
    target: tl.tensor,
    stride: tl.tensor,
    turn: _Turn,
    position: tl.tensor,
    block: tl.constexpr,
) -> None:
    for first in range(0, x.dim, block):
        d = first + tl.arange(0, block)
        values = tl.load(source + d * x.dim_stride, mask=d < x.dim)
        if turn is not None:
            turning = d < 2 * turn.pairs
            second = tl.where(turn.interleaved != 0, d % 2 == 1, d >= turn.pairs)
            apart = tl.where(turn.interleaved != 0, 1, turn.pairs)
            partner = tl.load(source + tl.where(second, d - apart, d + apart) * x.dim_stride, mask=turning)
            entry = tl.maximum(position, 0) * turn.pairs + tl.where(turn.interleaved != 0, d // 2, d % turn.pairs)
            known = turning & (position < turn.positions)
            cos = tl.where(known, tl.load(turn.cos + entry, mask=known).to(tl.float32), float("nan"))
            sin = tl.load(turn.sin + entry, mask=known).to(tl.float32)
            turned = values.to(tl.float32) * cos + partner.to(tl.float32) * tl.where(second, sin, -sin)
            values = tl.where(turning, turned.to(values.dtype), values)
        tl.store(target + d * stride, values, mask=d < x.dim)


@triton.jit
def append_to_cache(
    q: _Tokens,
    k: _Tokens,
    v: _Tokens,
    turned_q: _Tokens,
    k_cache: _Tokens,
    v_cache: _Tokens,
    turn: _Turn,
    lengths: tl.tensor,
    left_padding: tl.tensor,
    used: tl.tensor,
    pages: tl.tensor,
    width: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    spec: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    batch, token, head = program // heads // tokens, program // heads % tokens, program % heads
    length = tl.load(lengths + batch)
    if (token == 0) & (head == 0):
        count = length + k.size
        if left_padding is not None:
            count -= tl.load(left_padding + batch)
        tl.store(used + batch, tl.maximum(count, 0))
    start = length
    if turn is not None:
        start = tl.load(turn.starts + batch)
        if (token < q.size) & (head < q.heads):
            source, target = _head(q, batch, token, head), _head(turned_q, batch, token, head)
            _copy(q, source, target, turned_q.dim_stride, turn, start + token * turn.q_step, spec.block)
    position = length + token
    if (token < k.size) & (head < k.heads) & (position >= 0) & (position // k_cache.size < width):
        page, slot = batch, position % k_cache.size
        if pages is not None:
            page = tl.load(pages + batch * width + position // k_cache.size).to(tl.int64)
        if (page >= 0) & (page < k_cache.batch):
            k_slot, v_slot = _head(k_cache, page, slot, head), _head(v_cache, page, slot, head)
            _copy(k, _head(k, batch, token, head), k_slot, k_cache.dim_stride, turn, start + token, spec.block)
            _copy(v, _head(v, batch, token, head), v_slot, v_cache.dim_stride, None, position, spec.block)


def run(step: Append) -> tuple[Tensor, Tensor]:
    q, k, v, k_cache, v_cache, lengths, left_padding, pages, rotary, q_offsets, new_offsets = step
    if q_offsets is not None or new_offsets is not None:
        return append_plainly(step)
    (batch, q_len, heads, _), (_, tokens, kv_heads, _) = q.shape, k.shape
    used, turned, turn, tables = torch.empty_like(lengths), q, None, None
    if rotary is None:
        heads = kv_heads
    else:
        cos, sin, interleaved, ordered, starts = rotary
        starts = lengths if starts is None else starts
        turned, tables, tokens, heads = q.new_empty(q.shape), cos.dtype, max(q_len, tokens), max(heads, kv_heads)
        turn = _Turn(
            cos.contiguous(), sin.contiguous(), starts, cos.shape[0], cos.shape[1], int(interleaved), int(ordered)
        )
    operands = [_Tokens(x, *x.shape, *x.stride()) for x in (q, k, v, turned, k_cache, v_cache)]  # type: ignore[call-arg]
    facts = _Appending(q.dtype, tables, pages is not None, left_padding is not None)
    rest = turn, lengths, left_padding, used, pages, 1 if pages is None else pages.shape[1], tokens, heads
    launch(append_to_cache, Recorder(q.device), batch * tokens * heads, (facts,), *operands, *rest)
    return turned, used
