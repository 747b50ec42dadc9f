"""The structs that kernels share, as fields of a launch. Each function is named after its struct in the headers."""

from __future__ import annotations

import math
from functools import lru_cache
from struct import Struct

import torch
from torch import Tensor

from ..._problem import Call
from ..driver import SWIZZLE_128, Field, Format, current_stream, tensor_map
from ..tape import Recorder

_LAYOUT, _SCORES, _SCHEDULE = Format("2Q2i2Q2i8i"), Format("4f"), Format("Q4i")
_STEPS, _ROWS = Struct("3q40x"), 1 << 30
_CACHED_BYTES = 24 << 20  # of the 50 MB L2 cache, whose two halves each keep a copy of what both read
_RESCALE_SLACK_LOG2 = 8

_tickets: dict[tuple[int, int], Tensor] = {}


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def source(tensor: Tensor, box_rows: int) -> Field:
    return _source(tensor.data_ptr(), tensor.shape[3], tensor.stride(), box_rows)


@lru_cache(maxsize=4096)
def _source(start: int, dim: int, strides: tuple[int, ...], box_rows: int) -> Field:
    batch_step, token_step, head_step = (stride // 8 for stride in strides[:3])
    token_step = token_step or 1  # only a single token has no stride
    sizes, steps = (dim, _ROWS, _ROWS, _ROWS), (16 * token_step, 16, 16 * _ROWS)
    encoded = tensor_map(start, 2, sizes, steps, (64, box_rows, 1, 1), SWIZZLE_128)
    return encoded._replace(data=encoded.data + _STEPS.pack(batch_step, token_step, head_step))


def layout(call: Call) -> Field:
    (batch, rows, heads, _), (_, columns, kv_heads, _) = call.q.shape, call.k.shape
    (_, packed, q_starts, q_used), (_, _, kv_starts, kv_used) = call.q_side, call.kv_side
    if q_starts is q_used is kv_starts is kv_used is None:
        return _LAYOUT(0, 0, rows, heads, 0, 0, columns, kv_heads, *call.band, batch, 0, heads // kv_heads, 1)
    return _LAYOUT(
        *(address(q_starts), address(q_used), rows, heads),
        *(address(kv_starts), address(kv_used), columns, kv_heads),
        *(*call.band, call.sequences, packed, heads // kv_heads, 0),
    )


@lru_cache(maxsize=256)
def scores(scale: float, softcap: float | None) -> Field:
    scale, squash = (scale, 1.0) if softcap is None else (softcap, scale / softcap)
    scale_log2 = scale / math.log(2)
    return _SCORES(scale, scale_log2, squash, _RESCALE_SLACK_LOG2 / scale_log2)


def schedule(recorder: Recorder, heads: int, sharers: int, streamed_token_bytes: int) -> Field:
    return _SCHEDULE(_ticket_counter(recorder), heads, sharers, _CACHED_BYTES // streamed_token_bytes, 0)


def _ticket_counter(recorder: Recorder) -> int:
    """Kernels leave the counter at zero, so a stream reuses one. A graph may replay on any stream and gets its own."""
    if torch.cuda.is_current_stream_capturing():
        return recorder.buffer((1,), torch.int32, zeroed=True).data_ptr()
    key = recorder.device.index, current_stream()
    if key not in _tickets:
        _tickets.setdefault(key, torch.zeros(1, dtype=torch.int32, device=recorder.device))
    recorder.lasting.append(_tickets[key].data_ptr())
    return recorder.lasting[-1]
