"""How a kernel tells the host of bad lengths and indices, with no synchronisation and no harm to the CUDA context.

The kernel clamps them to its buffers and writes `8 * sequence + what` to a word of pinned memory. Every pass looks at
that word before it starts.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import threading

import torch
from torch import Tensor

_WHAT = (
    "",
    "its offsets in q decrease or leave the tensor, or it uses more tokens than its slot has",
    "its offsets in k decrease or leave the tensor, or it uses more tokens than its slot or its pages have",
    "it uses a page that k does not have",
    "a query names a key past its end. Keys are numbered within their sequence, and a negative index hides",
)
_INDEX = 4

_lock = threading.Lock()
_memory: Tensor | None = None
_word = ctypes.c_int64()


def memory() -> Tensor:
    """The word. It is never freed, and any GPU can write to it."""
    global _memory, _word
    with _lock:
        if _memory is None:
            _memory = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=torch.cuda.is_available())
            _word = ctypes.c_int64.from_address(_memory.data_ptr())
            atexit.register(_at_exit)
    return _memory


def raise_any() -> None:
    if not _word.value:
        return
    if torch.cuda.is_initialized():
        if torch.cuda.is_current_stream_capturing():
            return
        torch.cuda.synchronize()  # or the layers still in the queue would report the same fault to a later call
    (sequence, what), _word.value = divmod(_word.value, 8), 0
    raise ValueError(
        f"{'masks.selected' if what == _INDEX else 'seqs'} of an earlier call was invalid, and that call's results are "
        f"wrong. For sequence {sequence}, {_WHAT[what]}. Set ANYATTN_CHECK=1 to raise at that call"
    )


def _at_exit() -> None:
    if torch.cuda.is_initialized():
        with contextlib.suppress(RuntimeError):  # a ruined context has raised its own error
            torch.cuda.synchronize()
    raise_any()
