"""Offsets or cache lengths -> `Sequences`, built once although a model hands the same ones to every layer."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._features.sequences import Sequences
from .._features.tracing import is_compiling

_latest: tuple[Any, ...] = (object(),) * 5  # the arguments and result of `packed`. Even hashing a tensor takes time


def packed(q_offsets: Tensor, kv_offsets: Tensor, max_q_len: Any, max_kv_len: Any) -> Sequences:
    global _latest
    if not is_compiling():
        q_last, kv_last, max_q_last, max_kv_last, seqs = _latest
        if q_offsets is q_last and kv_offsets is kv_last and max_q_len is max_q_last and max_kv_len is max_kv_last:
            return seqs
        q_key = _key(q_offsets)
        kv_key = q_key if kv_offsets is q_offsets else _key(kv_offsets)
        if q_key is not None and kv_key is not None:
            if not (type(max_q_len) is type(max_kv_len) is int):
                return _remembered(q_key, kv_key, _bound(max_q_len), _bound(max_kv_len))
            seqs = _remembered(q_key, kv_key, max_q_len, max_kv_len)
            if q_key is q_offsets and kv_key is kv_offsets:
                _latest = q_offsets, kv_offsets, max_q_len, max_kv_len, seqs
            return seqs
    return Sequences.from_offsets(q_offsets, kv_offsets, max_q_len=max_q_len, max_kv_len=max_kv_len)


def in_row(seqs: Sequences) -> Sequences:
    """The same packed sequences, for q, k and v that are `[1, tokens, heads, dim]`."""
    return _in_row(seqs) if is_compiling() else _remembered_row(seqs)


def cached(lengths: Tensor | None, pages: Tensor | None) -> Sequences | None:
    """For a cache that holds `lengths` keys a row."""
    if lengths is None and pages is None:
        return None
    key = None if is_compiling() else _key(lengths)
    if key is None or (pages is not None and not _read_in_place(pages)):
        return Sequences.from_padding(kv_used=lengths, pages=pages)
    return _remembered_cache(key, pages)


def _read_in_place(values: object) -> bool:
    """Whether kernels read the tensor where it lies, so that its identity is enough."""
    return type(values) is Tensor and values.is_cuda and values.dtype is torch.int32 and values.is_contiguous()


def _key(offsets: object) -> object:
    """What identifies the offsets even after they are overwritten in place, or None."""
    if _read_in_place(offsets):
        return offsets
    return tuple(offsets.tolist()) if type(offsets) is Tensor and offsets.is_cpu and offsets.dim() == 1 else None


def _bound(length: Any) -> Any:
    if isinstance(length, Tensor):
        return int(length) if length.device.type == "cpu" else None
    return length


@lru_cache(maxsize=8)
def _remembered(q_offsets: Any, kv_offsets: Any, max_q_len: Any, max_kv_len: Any) -> Sequences:
    same = q_offsets == kv_offsets if type(q_offsets) is type(kv_offsets) is tuple else q_offsets is kv_offsets
    if same and max_q_len == max_kv_len:
        return Sequences.from_offsets(q_offsets, max_q_len=max_q_len)
    return Sequences.from_offsets(q_offsets, kv_offsets, max_q_len=max_q_len, max_kv_len=max_kv_len)


def _in_row(seqs: Sequences) -> Sequences:
    return Sequences(seqs._q, seqs._kv, seqs._pages, in_row=True)


_remembered_row = lru_cache(maxsize=8)(_in_row)


@lru_cache(maxsize=8)
def _remembered_cache(lengths: Any, pages: Tensor | None) -> Sequences:
    return Sequences.from_padding(kv_used=lengths, pages=pages)
