"""Where the tokens of a group lie, and moving them between the call's tensors and the group's."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..._features.scales import FLOAT8
from ..sums import accumulate


class Place:
    """Tokens of tensors `[batch, tokens, heads, ...]`."""

    def __init__(self, where: tuple[Any, Any], stored: slice | Tensor, real: Tensor | None = None) -> None:
        self.where = where  # the batch rows and the tokens: both slices, or both tensors
        self.stored = stored  # their rows or columns: the same for all members, or [members, length]
        self.real = real  # bool [members, length], if some are filling

    def take(self, tensor: Tensor, fill_with_zeros: bool = False) -> Tensor:
        """`[members, heads, length, ...]`"""
        if tensor.dtype in FLOAT8:  # torch has few operations on float8
            return self.take(tensor.view(torch.uint8), fill_with_zeros).view(tensor.dtype)
        if (index := self._flat_index(tensor)) is None:
            part = tensor[self.where]
        else:  # it copies whole tokens, several times faster than indexing
            (words,) = _as_words(tensor.flatten(0, 1))
            part = words.index_select(0, index).view(tensor.dtype).unflatten(0, self.where[1].shape)
        if fill_with_zeros and self.real is not None:
            part.masked_fill_(~self.real.view(*self.real.shape, *[1] * (part.dim() - 2)), 0)
        return part.transpose(1, 2)

    def put(self, tensor: Tensor, part: Tensor) -> None:
        if isinstance(self.where[0], slice):
            self.take(tensor).copy_(part)
            return
        part = part.transpose(1, 2).flatten(0, 1).to(tensor.dtype)
        if (index := self._flat_index(tensor)) is None:
            tensor[tuple(self._real_only(at.flatten()) for at in torch.broadcast_tensors(*self.where))] = (
                self._real_only(part)
            )
        else:
            words, part = _as_words(tensor.flatten(0, 1), part)
            words.index_copy_(0, self._real_only(index), self._real_only(part))

    def add(self, total: Tensor, part: Tensor, deterministic: bool) -> None:
        """Members may share tokens. `total` is contiguous, and `part` is zero in the filling."""
        if (index := self._flat_index(total)) is None:
            self.take(total).add_(part)
        else:
            accumulate(total.flatten(0, 1), index, part.transpose(1, 2).flatten(0, 1), deterministic)

    def _flat_index(self, tensor: Tensor) -> Tensor | None:
        """Into the first two dims as one, if a view has them so."""
        (batch, token), size = self.where, tensor.shape[1]
        if isinstance(batch, slice) or (len(tensor) > 1 and tensor.stride(0) != size * tensor.stride(1)):
            return None
        return (token if len(tensor) == 1 else token.add(batch, alpha=size)).flatten()

    def _real_only(self, flat: Tensor) -> Tensor:
        return flat if self._real_index is None else flat.index_select(0, self._real_index)

    @cached_property
    def _real_index(self) -> Tensor | None:
        return None if self.real is None else self.real.flatten().nonzero()[:, 0]


class Windows(Place):
    """Members of one length, each `step` tokens after the one before in one batch row. A view holds them all."""

    def __init__(self, batch: int, first: int, length: int, step: int, members: int, device: torch.device) -> None:
        end = first + (members - 1) * step + length
        super().__init__((batch, slice(first, end)), torch.arange(first, end, device=device).unfold(0, length, step))
        self._length, self._step = length, step

    def take(self, tensor: Tensor, fill_with_zeros: bool = False) -> Tensor:
        return tensor[self.where].unfold(0, self._length, self._step).movedim(-1, 2)

    def put(self, tensor: Tensor, part: Tensor) -> None:
        self.take(tensor).copy_(part)

    def add(self, total: Tensor, part: Tensor, deterministic: bool) -> None:
        """Members overlap, but no two in the same `step` of their tokens."""
        for own, share in zip(self.take(total).split(self._step, 2), part.split(self._step, 2)):
            own.add_(share)


class Chosen(Place):
    """Keys that differ by member and perhaps by KV head. The tensors are `[members, kv_heads or 1, length]`."""

    stored: Tensor

    def __init__(self, where: tuple[Tensor, Tensor], stored: Tensor, filling: Tensor) -> None:
        super().__init__(where, stored)
        self.filling = filling

    def take(self, tensor: Tensor, fill_with_zeros: bool = False) -> Tensor:
        """The filling repeats a real key, or is zero where a list has none."""
        if tensor.dtype in FLOAT8:
            return self.take(tensor.view(torch.uint8)).view(tensor.dtype)
        if tensor.is_contiguous():
            index = self._vectors(tensor)
            part = tensor.flatten(0, 2).index_select(0, index.flatten()).view(*index.shape, tensor.shape[3])
        else:
            part = tensor[(*self.where, self._heads(tensor))]
        if (empty := self.filling.all(2)).any():
            part.masked_fill_(empty[..., None, None], 0)
        return part

    def add(self, total: Tensor, part: Tensor, deterministic: bool) -> None:
        accumulate(total.flatten(0, 2), self._vectors(total).flatten(), part.flatten(0, 2), deterministic)

    def _vectors(self, tensor: Tensor) -> Tensor:
        """Into the first three dims as one."""
        batch, token = self.where
        return (batch * tensor.shape[1] + token) * tensor.shape[2] + self._heads(tensor)

    def _heads(self, tensor: Tensor) -> Tensor:
        return torch.arange(tensor.shape[2], device=tensor.device)[:, None]


def _as_words(*tensors: Tensor) -> list[Tensor]:
    """As int64 if all of them can be. Copying by index takes its time for each element, whatever the element's size."""
    step = 8 // tensors[0].element_size()
    fits = all(
        x.is_contiguous()
        and x.stride(-1) == 1
        and not any(n % step for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1]))
        for x in tensors
    )
    return [x.view(torch.int64) if fits else x for x in tensors]
