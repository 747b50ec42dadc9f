"""Layers repeat the same call. It is checked once, and on a GPU soon goes straight to its tape.

Host time matters most in training: autograd's thread and the caller's take turns, and each starts with cold caches.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any, Callable

import torch
from torch import Tensor

from . import _dispatch, _ops, _settings
from ._backends import tape as replay
from ._features.autocast import autocast_for
from ._features.dropout import draw_seed
from ._features.flat import flatten
from ._problem import Call, Keep

Operands = tuple[Tensor, Tensor, Tensor]
Enter = Callable[[Tensor, Tensor, Tensor], Operands]

_TRIES = 3  # a pass gets its tape at its second run, or never
_address = Tensor.data_ptr


def find(
    caller: Hashable, options: Collection[Any], window: Any, seqs: Any, q: Tensor, k: Tensor, v: Tensor
) -> tuple[replay.Entry | None, list[int]]:
    """The place for this call's `Routine`, if it can have one, and the operands' addresses.

    `options` are the values of all other arguments, `window` and `seqs` among them.
    """
    if (
        type(q) is type(k) is type(v) is Tensor
        and _ops.is_plainly_eager()
        and (seqs is None or not _settings.checking())
    ):
        try:
            facts = (
                caller, *options, *map(type, options), *map(type, window or ()),  # 1.0 equals 1 and True
                q.device, k.device, v.device, autocast_for(q), torch._C._get_deterministic_algorithms(),
                seqs is not None and torch.is_inference_mode_enabled(), _dispatch.conditions(q),
            )  # fmt: skip
            return replay.find(facts, (q, k, v))
        except (TypeError, ValueError, RuntimeError):  # such as a list for an option, or a sparse operand
            pass
    return None, []


class Routine:
    """What calls share that differ only in their operands' values, and in those of a dense mask or a bias."""

    def __init__(self, call: Call, enter: Enter, forced: str | None, return_lse: bool) -> None:
        """`enter` turns the operands as they are given into those of the call. It must hold no tensor."""
        self._enter, self._forced, self._return_lse = enter, forced, return_lse
        self._rest = call._replace(keeps=(), bias=None, seed=None)[3:]
        self._tries = _TRIES if call.q.is_cuda and not (call.keeps or call.bias is not None or call.dropout) else 0
        self._tape: replay.Tape | None = None

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        addresses: list[int],
        mask: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """As `_ops.attend`."""
        if (
            self._tape is not None
            and (result := self._tape.play([*addresses, *map(_address, self._others)])) is not None
        ):
            if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
                return _ops.eager.attend(self._enter(q, k, v) + self._others, self._form, self._return_lse, result)
            return result.out, result.stats.sum(0) if self._return_lse else None
        call = tuple.__new__(Call, self._enter(q, k, v) + self._rest)
        if mask is not None or bias is not None or call.dropout:
            seed = draw_seed(q.device) if call.dropout else None
            call = call._replace(keeps=() if mask is None else (Keep(mask, 1, 1),), bias=bias, seed=seed)
        found = _ops.attend(call, self._forced, self._return_lse)
        if self._tries:
            self._look_for_tape(call, addresses)
        return found

    def _look_for_tape(self, call: Call, addresses: list[int]) -> None:
        self._tries -= 1
        tensors, self._form = flatten(call, self._forced)
        entry, found = _dispatch.entry_of(tensors, self._form)
        if entry.tape is not None and found[:3] == addresses:  # or `enter` copies
            self._others, self._tape, self._tries = tensors[3:], entry.tape, 0
