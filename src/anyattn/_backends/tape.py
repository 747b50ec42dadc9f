"""Repeating a pass without its backend, whose Python code would take most of the host's time.

A backend allocates and launches through a `Recorder`. If its kernels were given nothing but the call's operands and the
recorder's buffers, the record becomes a `Tape`. A later pass with the same layouts allocates, puts its own addresses
into the packed parameters, and launches.

In decoding, k and v are longer at each step. Their *measures*, the length and three strides of each, can be put into
the parameters in the same way, if the backend allows it.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import compress
from operator import ne
from typing import Any, Callable

import torch
from torch import Tensor

from .._call import Tensors
from . import scratch
from .driver import Field, Kernel, Launch, Measure

_ALIGNMENT = 512  # bytes, as torch's allocator gives
_LARGEST_PART = 32 << 20  # of a workspace. A larger buffer keeps its size, and so the block that torch cached for it
_MOST_LAUNCHES = 32  # a longer pass keeps the card busy anyway
_EMPTY_ON_GPU = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)  # which compiled graphs use, from 2.3 on


class Recorder:
    """What a pass allocates and launches."""

    def __init__(self, device: torch.device, operands: Tensors = (), measures: Sequence[int] = ()) -> None:
        """The backend must be given `self.operands`: on a GPU no two of them are one object, so each names a slot."""
        self.device, self.operands = device, _distinct(operands) if device.type == "cuda" else operands
        self.measures = measures
        self.restart()

    def restart(self) -> Recorder:
        self.buffers: dict[Tensor, bool] = {}  # and whether each starts as zeros
        self.launches: list[tuple[Launch, Sequence[Field]]] = []
        self.lasting: set[Tensor] = set()  # never freed
        self.takes_any_measures = False
        self.last_steps: list[tuple[Callable[..., object], tuple[Tensor, ...]]] = []
        self._versions: dict[Tensor, int] = {}
        return self

    def buffer(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, zeroed: bool = False) -> Tensor:
        return self._note((torch.zeros if zeroed else torch.empty)(shape, dtype=dtype, device=self.device), zeroed)

    def scratch(self, wanted: int, least: int) -> Tensor:
        """As `scratch.allocate`. What a nearly full card forces on a pass is not recorded, so no tape repeats it."""
        memory = scratch.allocate(self.device, wanted, least)
        return self._note(memory, False) if memory.numel() >= min(wanted, scratch.cap(self.device)) else memory

    def variable_measures(self) -> list[Measure]:
        """To launch with in place of the plain numbers. Nothing else of the pass may need their exact values."""
        self.takes_any_measures, found = True, list(map(Measure, self.measures))
        for number, measure in enumerate(found):
            measure.number = number
        return found

    def launch(self, kernel: Kernel, blocks: int, *fields: Field) -> None:
        if blocks:
            launch = Launch(kernel, blocks, fields)
            launch.start()
            if len(self.launches) <= _MOST_LAUNCHES:
                self.launches.append((launch, fields))

    def afterwards(self, step: Callable[..., object], *buffers: Tensor) -> None:
        """After the last launch: torch's operations on whole buffers. `step` must hold no tensor."""
        unwritten = [x for x in buffers if self._versions.get(x) == _version(x)]
        step(*buffers)
        self._versions.update({x: _version(x) for x in unwritten})
        self.last_steps.append((step, buffers))

    def tape(self, found: tuple[Any, ...]) -> Tape | None:
        """None if torch did work that a tape would not repeat, such as copying an operand or writing to a buffer."""
        if not 0 < len(self.launches) <= _MOST_LAUNCHES or any(_version(x) != n for x, n in self._versions.items()):
            return None
        try:
            return Tape(self, found)
        except KeyError:
            return None

    def _note(self, tensor: Tensor, zeroed: bool) -> Tensor:
        self.buffers[tensor], self._versions[tensor] = zeroed, _version(tensor)
        return tensor


class Tape:
    """Buffers that torch sees, and large ones, are allocated one by one, and all others as parts of one workspace."""

    def __init__(self, recorder: Recorder, found: tuple[Any, ...]) -> None:
        """Raises `KeyError` on a tensor that is neither an operand nor a buffer."""
        seen = {x for x in (*found, *(x for _, buffers in recorder.last_steps for x in buffers)) if x is not None}
        apart = [x for x, zeroed in recorder.buffers.items() if zeroed or x in seen or _bytes(x) > _LARGEST_PART]
        operands = [x for x in recorder.operands if x is not None]
        numbers, given = {x: n for n, x in enumerate(apart)}, len(recorder.measures) + len(operands)
        self.fixed_measures = None if recorder.takes_any_measures else recorder.measures
        self._kind = type(found)
        self._results = [None if x is None else numbers[x] for x in found]
        self._last_steps = [(step, [numbers[x] for x in buffers]) for step, buffers in recorder.last_steps]
        self._buffers = [_allocator(x.shape, x.dtype, x.device, recorder.buffers[x]) for x in apart]

        # A slot is a measure, an operand, a buffer that stands apart, or the workspace.
        slots, homes, size = {x: n for n, x in enumerate(operands, len(recorder.measures))}, {}, 0
        for x in recorder.buffers:
            slot, start = (given + numbers[x], 0) if x in numbers else (given + len(apart), size)
            homes[_storage(x)] = slot, start - x.data_ptr()
            size += 0 if x in numbers else _bytes(x) + -_bytes(x) % _ALIGNMENT
        if size:
            self._buffers.append(_allocator((size,), torch.uint8, recorder.device, False))
        self._values = self._unknown = [-1] * (given + len(self._buffers))
        self._places: list[list[tuple[Callable[[int], Any], int]]] = [[] for _ in self._values]
        self._launches = [launch for launch, _ in recorder.launches]
        for launch, fields in recorder.launches:
            for variable, put in launch.variables(fields):
                if isinstance(variable, Measure):
                    self._places[variable.number].append((put, 0))
                    continue
                tensor, offset = variable
                if tensor is None or tensor in recorder.lasting:
                    continue
                if tensor in slots:
                    self._places[slots[tensor]].append((put, offset))
                else:  # a view of a buffer will do
                    slot, shift = homes[_storage(tensor)]
                    self._places[slot].append((put, tensor.data_ptr() + shift + offset))

    def play(self, measures: Sequence[int], addresses: list[int]) -> Any:
        """With the addresses of the operands. None if the card has no room: the backend may get by with less."""
        try:
            buffers = [make() for make in self._buffers]
        except torch.cuda.OutOfMemoryError:
            return None
        values = [*measures, *addresses, *map(Tensor.data_ptr, buffers)]
        known, self._values = self._values, self._unknown  # in case of an interrupt
        for places, value in compress(zip(self._places, values), map(ne, values, known)):
            for put, offset in places:
                put(value + offset)
        self._values = values
        for launch in self._launches:
            launch.start()
        for step, numbers in self._last_steps:
            step(*[buffers[n] for n in numbers])
        return self._kind._make([None if n is None else buffers[n] for n in self._results])  # type: ignore[attr-defined]


class Prepared:
    """What the first pass of a kind leaves for the next."""

    choice: Any = None
    tape: Tape | None = None


class Cache(threading.local):
    """The most recent kinds of pass. Playing a tape writes to it, so each thread has its own."""

    def __init__(self) -> None:
        self.prepared = lru_cache(maxsize=256)(lambda *key: Prepared())


def _allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device, zeroed: bool) -> Callable[[], Tensor]:
    """On the current device. `torch.empty` would take a fifth of a small call's budget of host time."""
    if zeroed or device.type != "cuda" or _EMPTY_ON_GPU is None:
        return partial(torch.zeros if zeroed else torch.empty, size=tuple(shape), dtype=dtype, device=device)
    return partial(_EMPTY_ON_GPU, tuple(shape), tuple(math.prod(shape[n + 1 :]) for n in range(len(shape))), dtype)


def _distinct(operands: Tensors) -> Tensors:
    first = {x: n for n, x in reversed(list(enumerate(operands)))}
    return tuple([x if x is None or first[x] == n else x.detach() for n, x in enumerate(operands)])


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _bytes(x: Tensor) -> int:
    return x.numel() * x.element_size()


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
