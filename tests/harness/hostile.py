"""Memory that exposes a kernel which reads what nobody wrote, or writes past its buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable
from unittest import mock

import torch
from torch import Tensor

from anyattn._backends import tape

_GUARD = 1024  # bytes on each side; it keeps the allocator's alignment
_POISON = 0xFF  # NaN in every float type, and -1 in integers
_MOST_HELD = 1 << 28  # bytes of buffers kept for one check of their guards
_ALLOCATORS = (*((torch, name) for name in ("empty", "empty_like", "empty_strided")), (Tensor, "new_empty"))


@contextlib.contextmanager
def hostile_memory(device_type: str) -> Iterator[None]:
    """`torch.empty` and its kin return poison between two guard bands. A changed band raises `AssertionError`."""
    empty, held = torch.empty, list[Tensor]()

    def check() -> None:
        guards = [end for buffer in held for end in (buffer[:_GUARD], buffer[-_GUARD:])]
        sizes = [len(buffer) - 2 * _GUARD for buffer in held]
        held.clear()
        if guards and (changed := (torch.stack(guards) != _POISON).any(1).nonzero().flatten().tolist()):
            side = "after" if changed[0] % 2 else "before"
            raise AssertionError(f"memory {side} a buffer of {sizes[changed[0] // 2]} bytes was written")

    def guarded(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def wrapper(*args: Any, **kwargs: Any) -> Tensor:
            like = allocate(*args, **kwargs)
            if type(like) is not Tensor or like.device.type != device_type or not like.numel() or like.requires_grad:
                return like
            if like.is_cuda and torch.cuda.is_current_stream_capturing():
                return like
            buffer = empty(like.untyped_storage().nbytes() + 2 * _GUARD, dtype=torch.uint8, device=like.device)
            if len(held) > 1000 or sum(map(len, held)) > _MOST_HELD:
                check()
            held.append(buffer.fill_(_POISON))
            return like.set_(buffer.untyped_storage(), _GUARD // like.element_size(), like.shape, like.stride())

        return wrapper

    with torch.device("cpu"):  # its first use lists the functions that it serves, which must be torch's own
        empty(0)
    with contextlib.ExitStack() as stack:
        for owner, name in (*_ALLOCATORS, (tape, "_EMPTY_ON_GPU")):
            if getattr(owner, name, None):
                stack.enter_context(mock.patch.object(owner, name, guarded(getattr(owner, name))))
        yield
    check()
