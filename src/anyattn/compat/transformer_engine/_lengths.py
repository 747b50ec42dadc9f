"""Cumulative lengths -> `Sequences`. Used lengths are derived from them, so an edit in place needs a new one."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ... import Sequences
from ..._features.tracing import is_compiling
from .. import _offsets

_latest: tuple[object, object, Sequences] | None = None


def padded(cu_q: Tensor, cu_kv: Tensor) -> Sequences:
    """One sequence at the start of each batch row."""
    return _until_edited(_padded, cu_q, cu_kv)


def packed(
    cu_q: Tensor | None,
    cu_kv: Tensor | None,
    slots_q: Tensor | None,
    slots_kv: Tensor | None,
    max_q: int | Tensor | None,
    max_kv: int | Tensor | None,
    split: bool,
) -> Sequences:
    """`thd`: sequence n has `cu[n + 1] - cu[n]` tokens, from `slots[n]` on.

    A call that is `split` over ranks reads the lengths once for each `Sequences`, so a change needs a new one.
    """
    if cu_q is None or cu_kv is None:
        raise ValueError("qkv_format is 'thd', which needs cu_seqlens_q and cu_seqlens_kv")
    slots_q, slots_kv = cu_q if slots_q is None else slots_q, cu_kv if slots_kv is None else slots_kv
    if slots_q is cu_q and slots_kv is cu_kv and not split:
        return _offsets.packed(cu_q, cu_kv, max_q, max_kv)
    return _until_edited(_with_gaps, cu_q, cu_kv, slots_q, slots_kv, max_q, max_kv)


def _padded(cu_q: Tensor, cu_kv: Tensor) -> Sequences:
    return Sequences.from_padding(q_used=cu_q.diff(), kv_used=cu_kv.diff())


def _with_gaps(cu_q: Tensor, cu_kv: Tensor, slots_q: Tensor, slots_kv: Tensor, max_q: Any, max_kv: Any) -> Sequences:
    q_used = cu_q.diff()
    kv_used = q_used if cu_kv is cu_q else cu_kv.diff()
    return Sequences.from_offsets(slots_q, slots_kv, q_used=q_used, kv_used=kv_used, max_q_len=max_q, max_kv_len=max_kv)


def _until_edited(build: Callable[..., Sequences], *sources: Any) -> Sequences:
    """Every layer of a step passes the same tensors."""
    global _latest
    # A graph must work out the used lengths itself, to see the values of each replay.
    if is_compiling() or (sources[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return build(*sources)
    try:
        key = [(id(each), each._version) if isinstance(each, Tensor) else each for each in sources]
    except RuntimeError:  # tensors made under inference_mode do not count their changes
        return build(*sources)
    key.append(torch.is_inference_mode_enabled())  # what is made there cannot be saved for a backward pass
    if (latest := _latest) is None or latest[0] != key:
        _latest = latest = key, sources, build(*sources)  # holding the sources keeps their ids theirs
    return latest[2]
