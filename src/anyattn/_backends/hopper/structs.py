"""Packs the C structs that several kernels take. Each function is named after its struct in the headers."""

from __future__ import annotations

import math
from struct import Struct

import torch
from torch import Tensor

from ..._call import Call
from ..driver import SWIZZLE_128, Address, Field, Format, current_stream, lasting_zero, tensor_map
from ..tape import Recorder

_LAYOUT, _SCORES, _SCHEDULE = Format("2Q2i2Q2i8i"), Format("4f"), Format("Q4i")
_STEPS, _ROWS = Struct("3q40x"), 1 << 30
_CACHED_BYTES = 24 << 20  # of the 50 MB L2 cache, whose two halves each keep a copy of what both read
_RESCALE_SLACK_LOG2 = 8

_tickets: dict[tuple[int, int], Address] = {}


def source(tensor: Tensor, box_rows: int) -> Field:
    batch_step, token_step, head_step = (stride // 8 for stride in tensor.stride()[:3])
    token_step = token_step or 1  # only a single token has no stride
    sizes, steps = (tensor.shape[3], _ROWS, _ROWS, _ROWS), (16 * token_step, 16, 16 * _ROWS)
    encoded = tensor_map(tensor.data_ptr(), 2, sizes, steps, (64, box_rows, 1, 1), SWIZZLE_128)
    return Field(encoded + _STEPS.pack(batch_step, token_step, head_step), mapped=tensor)


def layout(call: Call) -> Field:
    (_, rows, heads, _), (_, columns, kv_heads, _) = call.q.shape, call.k.shape
    return _LAYOUT(
        *(call.q_starts, call.q_used, rows, heads),
        *(call.kv_starts, call.kv_used, columns, kv_heads),
        *(*call.band, call.sequences, call.q_packed, heads // kv_heads, call.q_side.plain and call.kv_side.plain),
    )


def scores(scale: float, softcap: float | None) -> Field:
    scale, squash = (scale, 1.0) if softcap is None else (softcap, scale / softcap)
    scale_log2 = scale / math.log(2)
    return _SCORES(scale, scale_log2, squash, _RESCALE_SLACK_LOG2 / scale_log2)


def schedule(recorder: Recorder, heads: int, sharers: int, streamed_token_bytes: int) -> Field:
    return _SCHEDULE(_ticket_counter(recorder), heads, sharers, _CACHED_BYTES // streamed_token_bytes, 0)


def _ticket_counter(recorder: Recorder) -> Tensor | Address:
    """The counter from which blocks take their tiles (see schedule.cuh).

    Kernels reset it to zero, so each stream reuses one. A CUDA graph may replay on any stream, so it gets its own.
    """
    if torch.cuda.is_current_stream_capturing():
        return recorder.buffer((1,), torch.int32, zeroed=True)
    key = recorder.device.index, current_stream()
    if key not in _tickets:
        _tickets.setdefault(key, lasting_zero())
    return _tickets[key]
