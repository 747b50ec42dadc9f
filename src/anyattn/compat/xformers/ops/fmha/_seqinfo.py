"""The `q_seqinfo` and `k_seqinfo` of a bias: lengths as Python lists, and again as tensors for the kernels."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar, Union

import torch
from torch import Tensor

Device = Union[torch.device, str, None]
T = TypeVar("T")


def counts(name: str, values: Iterable[int]) -> list[int]:
    found = [operator.index(value) for value in values]
    if min(found, default=0) < 0:
        raise ValueError(f"{name} holds {min(found)}; its values must be 0 or more")
    return found


def upload(values: Sequence[int], device: Device) -> Tensor:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    tensor = torch.tensor(values, dtype=torch.int32, device="cpu")
    return tensor.to(device, non_blocking=torch.device(device).type == "cuda")


def moved(record: T, device: Device) -> T:
    """A copy of a dataclass with its tensors on the device. Fields that shared a value still do."""
    done: dict[int, object] = {}
    changes = {}
    for field in dataclasses.fields(record):  # type: ignore[arg-type]
        value = getattr(record, field.name)
        if hasattr(value, "to"):
            changes[field.name] = done[id(value)] = done[id(value)] if id(value) in done else value.to(device)
    return dataclasses.replace(record, **changes)  # type: ignore[type-var]


@dataclass
class _SeqLenInfo:
    """Sequences back to back."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: Device = None) -> _SeqLenInfo:
        lengths = counts("seqlens", seqlens)
        starts = [0, *itertools.accumulate(lengths)]
        return _SeqLenInfo(upload(starts, device), max(lengths, default=0), min(lengths, default=0), starts)

    def from_seqlens_inplace(self, seqlens: Iterable[int]) -> None:
        """New lengths in the same tensor, as a CUDA graph needs."""
        lengths = self._replacements(seqlens)
        self.seqstart_py[1:] = itertools.accumulate(lengths)
        self.seqstart.copy_(upload(self.seqstart_py, "cpu"), non_blocking=True)

    def _replacements(self, seqlens: Iterable[int]) -> list[int]:
        lengths, count = counts("seqlens", seqlens), len(self.seqstart_py) - 1
        if len(lengths) != count or max(lengths, default=0) > self.max_seqlen:
            raise ValueError(f"seqlens is {lengths}; in place it must be {count} lengths of {self.max_seqlen} at most")
        return lengths

    def to(self: T, device: Device) -> T:
        return moved(self, device)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return zip(self.seqstart_py, self.seqstart_py[1:])

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        starts = self.seqstart_py
        if x.shape[:2] != (1, starts[-1]):
            raise ValueError(f"the tensor to split has shape {tuple(x.shape)}; it must be [1, {starts[-1]}, ...]")
        sizes = [1] * (len(starts) - 1) if batch_sizes is None else batch_sizes
        edges = [starts[n] for n in (0, *itertools.accumulate(sizes))]
        parts = x.split([stop - start for start, stop in zip(edges, edges[1:])], dim=1)
        return [part.reshape(size, part.shape[1] // size, *x.shape[2:]) for size, part in zip(sizes, parts)]


@dataclass
class _GappySeqInfo(_SeqLenInfo):
    """Sequences at any starts. With pages, `seqlen` holds where each one ends in its own row."""

    seqlen: Tensor
    seqlen_py: list[int]

    @classmethod
    def from_seqlens_gappy(
        cls, seqstarts: Sequence[int], seqlens: Sequence[int], paged: bool, *, device: Device = None
    ) -> _GappySeqInfo:
        starts, lengths = counts("kv_seqstarts", seqstarts), counts("kv_seqlen", seqlens)
        if not lengths or len(starts) - len(lengths) not in ((0, 1) if paged else (1,)):
            raise ValueError(f"kv_seqstarts has {len(starts)} entries for {len(lengths)} sequences; it needs one more")
        stored = [start + length for start, length in zip(starts, lengths)] if paged else lengths
        starts = [*starts[: len(lengths)], -1] if paged else starts
        return cls(upload(starts, device), max(lengths), min(lengths), starts, upload(stored, device), stored)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py))


@dataclass
class _PaddedSeqLenInfo(_SeqLenInfo):
    """Sequences at the start of slots of `padding` tokens."""

    seqlen: Tensor
    seqlen_py: list[int]
    padding: int

    @classmethod
    def from_seqlens_padded(cls, seqlens: Sequence[int], padding: int, *, device: Device = None) -> _PaddedSeqLenInfo:
        lengths = counts("kv_seqlen", seqlens)
        longest, shortest = max(lengths, default=0), min(lengths, default=0)
        if longest > padding:
            raise ValueError(f"kv_seqlen holds {longest}; no length may exceed kv_padding, {padding}")
        starts = [n * padding for n in range(len(lengths) + 1)]
        return cls(upload(starts, device), longest, shortest, starts, upload(lengths, device), lengths, padding)

    def from_seqlens_padded_inplace(self, seqlens: Sequence[int]) -> None:
        """New lengths in the same tensor, as a CUDA graph needs."""
        self.seqlen_py[:] = self._replacements(seqlens)
        self.seqlen.copy_(upload(self.seqlen_py, "cpu"), non_blocking=True)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py))
