"""Appends to a KV cache in one launch of append.cu. A step with the layouts of an earlier one plays its tape."""

from __future__ import annotations

import math
from ctypes import c_int, c_int64, c_uint
from typing import NamedTuple

import torch
from torch import Tensor

from ..._call import Tensors
from ..._device import Device, describe
from ..._features.cache import Append
from .. import driver
from ..tape import Cache, Recorder
from .compiler import Build, common_family, loaded
from .structs import Pointer, Struct, fields

DTYPES = (torch.float16, torch.bfloat16, torch.float32)

_WARPS = 4

_cache = Cache()


class Tokens(Struct):
    _fields_ = (
        *fields(data=Pointer, batch_stride=c_int64, token_stride=c_int64, head_stride=c_int64, dim_stride=c_int64),
        *fields(batch=c_int, size=c_int, heads=c_int, dim=c_int),
    )


class Table(Struct):
    _fields_ = fields(data=Pointer, position_stride=c_int64, pair_stride=c_int64)


class Rotary(Struct):
    _fields_ = (
        *fields(cos=Table, sin=Table, starts=Pointer),
        *fields(positions=c_int, pairs=c_int, interleaved=c_int, ordered=c_int),
    )


class Appending(Struct):
    _fields_ = (
        *fields(q=Tokens, k=Tokens, v=Tokens, k_cache=Tokens, v_cache=Tokens, rotary=Rotary),
        *fields(lengths=Pointer, left_padding=Pointer, pages=Pointer, q_offsets=Pointer, new_offsets=Pointer),
        *fields(turned_q=Pointer, used=Pointer, sequences=c_int, width=c_int, q_rows=c_uint, new_rows=c_uint),
    )


class _Results(NamedTuple):
    turned_q: Tensor | None
    used: Tensor


def runs_on(card: Device) -> bool:
    return card.kind == "cuda" and card.capability >= (7, 0)


def build(card: Device, dtype: torch.dtype, tables: torch.dtype) -> Build:
    operands = ("FLOAT16", dtype == torch.float16), ("FLOAT32", dtype == torch.float32)
    entries = ("TABLE_BYTES", torch.finfo(tables).bits // 8), ("TABLE_FLOAT16", tables == torch.float16)
    return Build(common_family(card), "append", (*operands, *entries), Appending)


def run(step: Append) -> tuple[Tensor, Tensor]:
    """As `append_plainly`, on the current device. Raises `Unavailable` if the kernel does not compile or load."""
    q, rotary, device = step.q, step.rotary, step.q.device
    operands: Tensors = (q, step.k, step.v, step.k_cache, step.v_cache, step.lengths, step.left_padding, step.pages)
    operands += (step.q_offsets, step.new_offsets)
    operands += (None, None, None) if rotary is None else (rotary.cos, rotary.sin, rotary.starts)
    layouts = [None if x is None else (x.shape, x.stride()) for x in operands]
    turning = rotary and (rotary.cos.dtype, rotary.interleaved, rotary.ordered)
    prepared = _cache.prepared(device, driver.current_stream(), q.dtype, turning, *layouts)
    addresses = [x.data_ptr() for x in operands if x is not None]
    found = None if prepared.tape is None else prepared.tape.play((), addresses)
    if found is None:
        found = _launch(step, recorder := Recorder(device, operands))
        prepared.tape = recorder.tape(found)
    return q if found.turned_q is None else found.turned_q, found.used


def _launch(step: Append, recorder: Recorder) -> _Results:
    q, k, v, k_cache, v_cache, lengths, left_padding, pages, q_offsets, new_offsets, cos, sin, starts = (
        recorder.operands
    )
    rotary, dtype, sequences = step.rotary, step.q.dtype, step.lengths.shape[0]
    tables, device = dtype if cos is None else cos.dtype, recorder.device
    kernel = loaded(build(describe(device), dtype, tables), device.index, 0)
    turned_q = None if rotary is None else recorder.buffer(step.q.shape, dtype)
    used = recorder.buffer((sequences,), torch.int32)
    q_rows, new_rows = 0 if rotary is None else math.prod(step.q.shape[:-1]), math.prod(step.k.shape[:-1])
    positions, pairs = (0, 0) if cos is None else cos.shape
    parameters = Appending(
        **dict(zip(("q", "k", "v", "k_cache", "v_cache"), map(_tokens, (q, k, v, k_cache, v_cache)))),
        rotary=Rotary(
            cos=_table(cos),
            sin=_table(sin),
            starts=lengths if starts is None else starts,
            positions=positions,
            pairs=pairs,
            interleaved=rotary is not None and rotary.interleaved,
            ordered=rotary is not None and rotary.ordered,
        ),
        lengths=lengths,
        left_padding=left_padding,
        pages=pages,
        q_offsets=q_offsets,
        new_offsets=new_offsets,
        turned_q=turned_q,
        used=used,
        sequences=sequences,
        width=1 if pages is None else pages.shape[1],
        q_rows=q_rows,
        new_rows=new_rows,
    )
    warps = max(q_rows + 2 * new_rows, -(-sequences // 32))
    recorder.launch(kernel, -(-warps // _WARPS), parameters.field())
    return _Results(turned_q, used)


def _tokens(x: Tensor | None) -> Tokens:
    assert x is not None
    sizes, strides = (1, *x.shape)[-4:], (0, *x.stride())[-4:]
    return Tokens(**dict(zip((name for name, *_ in Tokens._fields_), (x, *strides, *sizes))))


def _table(x: Tensor | None) -> Table:
    position_stride, pair_stride = (0, 0) if x is None else x.stride()
    return Table(data=x, position_stride=position_stride, pair_stride=pair_stride)
