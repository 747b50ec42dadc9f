"""`cu_seqlens` -> `Sequences`, built once although a model hands the same offsets to every layer."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._features.sequences import Sequences, is_compiling


def packed(q_offsets: Tensor, kv_offsets: Tensor, max_q_len: Any, max_kv_len: Any) -> Sequences:
    keys = (None, None) if is_compiling() else (_key(q_offsets), _key(kv_offsets))
    if keys[0] is None or keys[1] is None:
        return Sequences.from_offsets(q_offsets, kv_offsets, max_q_len=max_q_len, max_kv_len=max_kv_len)
    return _remembered(*keys, _bound(max_q_len), _bound(max_kv_len))


def _key(offsets: object) -> object:
    """What identifies the offsets even after they are overwritten in place, or None."""
    if not isinstance(offsets, Tensor) or offsets.dim() != 1:
        return None
    if offsets.is_cuda:
        # Kernels read such a tensor where it lies, so its identity is enough.
        return offsets if offsets.dtype == torch.int32 and offsets.is_contiguous() else None
    return None if offsets.is_meta else tuple(offsets.tolist())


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
