"""Repeating a pass without planning it again, which would take most of its host time.

If a pass touched only its inputs and its `Recorder`'s buffers, the record becomes a tape: the same launches,
with their parameters packed. A later call that differs only in its addresses allocates, puts those in, and launches.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import starmap
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from . import scratch
from .driver import Field, Kernel, Launch

_ALIGNMENT = 512  # bytes, as torch's allocator gives
_LARGEST_PART = 32 << 20  # of a workspace. A larger buffer keeps its size, and so the block that torch cached for it
_MOST_LAUNCHES = 32  # a longer pass keeps the card busy anyway


class Recorder:
    """What a pass allocates and launches. Its buffers are written only through it: a tape repeats nothing else."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffers: list[tuple[Tensor, bool]] = []  # and whether it starts as zeros
        self.launches: list[tuple[Launch, int]] = []  # and how many buffers there were by then
        self.lasting: list[int] = []  # addresses of memory that is never freed
        self.last_steps: list[tuple[Callable[..., object], tuple[Tensor, ...]]] = []

    def buffer(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, zeroed: bool = False) -> Tensor:
        tensor = (torch.zeros if zeroed else torch.empty)(shape, dtype=dtype, device=self.device)
        self.buffers.append((tensor, zeroed))
        return tensor

    def scratch(self, wanted: int, least: int) -> Tensor:
        """As `scratch.allocate`. What a nearly full card forces on a pass is not for a tape."""
        memory = scratch.allocate(self.device, wanted, least)
        if memory.numel() >= min(wanted, scratch.cap(self.device)):
            self.buffers.append((memory, False))
        return memory

    def launch(self, kernel: Kernel, blocks: int, *fields: Field) -> None:
        if blocks:
            launch = Launch(kernel, blocks, fields)
            launch.start()
            self.launches.append((launch, len(self.buffers)))

    def afterwards(self, step: Callable[..., object], *buffers: Tensor) -> None:
        """After the last launch: torch's operations on whole buffers. `step` must hold no tensor."""
        step(*buffers)
        self.last_steps.append((step, buffers))


class Entry:
    """What is known of one kind of pass or call."""

    runs = 0
    tape: Tape | None = None
    routine: Any = None  # of `_routine.py`, which keeps whole calls on the same shelf

    def note(self, recorder: Recorder, inputs: Sequence[Tensor | None], found: tuple[Any, ...]) -> None:
        self.runs += 1
        if (
            self.runs == 2 and 0 < len(recorder.launches) <= _MOST_LAUNCHES
        ):  # one that comes once would not repay a tape
            with contextlib.suppress(_Foreign):
                self.tape = Tape(recorder, [x for x in inputs if x is not None], found)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.name = object()  # its number may pass to a later thread, which has no CUDA context yet


_thread = _Thread()


def find(facts: Hashable, inputs: Sequence[Tensor | None]) -> tuple[Entry, list[int]]:
    """For a pass that depends only on `facts` and on the layout of `inputs`: its entry, and their addresses."""
    layouts: list[Hashable] = []
    addresses = []
    for x in inputs:
        if x is None:
            layouts.append(None)
        else:
            at = x.data_ptr()
            addresses.append(at)
            # A tape knows an input by its address, so it matters which inputs share one.
            layouts += x.shape, x.stride(), x.dtype, at & 15, addresses.index(at)
    return shelf(facts, _thread.name, *layouts), addresses


@lru_cache(maxsize=256)
def shelf(*key: Hashable) -> Entry:
    return Entry()


class _Foreign(Exception):
    """The pass used a tensor that torch's operations made, such as a copy of an operand."""


class _Stretch(NamedTuple):
    """Memory from `first` to `last` now, which will start at `offset` from the tape's address number `base`."""

    first: int
    last: int
    base: int
    offset: int = 0


def _bytes(x: Tensor) -> int:
    return x.numel() * x.element_size()


def _stretches_of(inputs: list[Tensor]) -> list[_Stretch]:
    """Of views that share their storage, only the first addresses: any other could have come from either."""
    storages = [x.untyped_storage().data_ptr() for x in inputs]
    sizes = [_bytes(x) if x.is_contiguous() and storages.count(at) == 1 else 1 for x, at in zip(inputs, storages)]
    return [_Stretch(x.data_ptr(), x.data_ptr() + size - 1, n) for n, (x, size) in enumerate(zip(inputs, sizes))]


def _allocator(device: torch.device) -> Callable[..., Tensor]:
    """It takes a shape, strides and a dtype. The one that torch's compiler uses goes past the dispatcher."""
    quick = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None) if device.type == "cuda" else None
    return quick or (lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device))


class Tape:
    """Buffers that torch sees, and large ones, are allocated one by one, and all others as parts of one workspace."""

    def __init__(self, recorder: Recorder, inputs: list[Tensor], found: tuple[Any, ...]) -> None:
        seen = {id(x) for x in (*found, *(x for _, buffers in recorder.last_steps for x in buffers)) if x is not None}
        apart = [(x, zeroed) for x, zeroed in recorder.buffers if zeroed or id(x) in seen or _bytes(x) > _LARGEST_PART]
        numbers, given = {id(x): n for n, (x, _) in enumerate(apart)}, len(inputs)
        if not seen <= numbers.keys():
            raise _Foreign
        self._last_steps = [(step, [numbers[id(x)] for x in buffers]) for step, buffers in recorder.last_steps]
        self._empty, self._kind = _allocator(recorder.device), type(found)
        self._results = [numbers.get(id(x)) for x in found]
        self._buffers = [(tuple(x.shape), x.stride(), x.dtype) for x, _ in apart]
        self._zeroed = [n for n, (_, zeroed) in enumerate(apart) if zeroed]
        stretches, size = _stretches_of(inputs), 0
        for x, _ in recorder.buffers:
            first, last = x.data_ptr(), x.data_ptr() + _bytes(x) - 1
            if id(x) in numbers:
                stretches.append(_Stretch(first, last, given + numbers[id(x)]))
            else:
                stretches.append(_Stretch(first, last, given + len(apart), size))
                size += _bytes(x) + -_bytes(x) % _ALIGNMENT
        if size:
            self._buffers.append(((size,), (1,), torch.uint8))
        self._bases = [0] * (given + len(self._buffers))
        self._places: list[list[tuple[Callable[[int], Any], int]]] = [[] for _ in self._bases]
        self._launches = [launch for launch, _ in recorder.launches]
        for launch, buffers in recorder.launches:
            for at, put in launch.addresses():
                # A later buffer may lie where a foreign tensor did.
                home = next((each for each in stretches[: given + buffers] if each.first <= at <= each.last), None)
                if home is not None:
                    self._places[home.base].append((put, home.offset + at - home.first))
                elif at not in recorder.lasting:
                    raise _Foreign

    def play(self, addresses: list[int]) -> Any:
        """None if the card has no room: a plan may get by with less."""
        try:
            buffers = list(starmap(self._empty, self._buffers))
        except torch.cuda.OutOfMemoryError:
            return None
        for n in self._zeroed:
            buffers[n].zero_()
        bases = self._bases
        for n, base in enumerate((*addresses, *map(Tensor.data_ptr, buffers))):
            if base != bases[n]:
                bases[n] = 0  # in case of an interrupt
                for put, offset in self._places[n]:
                    put(base + offset)
                bases[n] = base
        for launch in self._launches:
            launch.start()
        for step, numbers in self._last_steps:
            step(*[buffers[n] for n in numbers])
        return tuple.__new__(self._kind, [None if n is None else buffers[n] for n in self._results])
