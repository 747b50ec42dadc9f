"""Repeating a pass without planning it again. Building the records of its launches takes most of its host time.

A pass writes a `Log`. If it touched only its inputs and the log's buffers, the log becomes a tape: the same launches,
with stand-ins for the tensors. A later call that differs only in its addresses allocates, fills those in, and launches.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, Callable, NamedTuple, TypeVar

import torch
from torch import Tensor

_Found = TypeVar("_Found", bound=tuple[Any, ...])
_Launch = tuple[Callable[..., None], int, tuple[Any, ...]]

_ALIGNMENT = 512  # bytes, as torch's allocator gives
_MOST_LAUNCHES = 32  # a longer pass keeps the card busy anyway


class Log:
    """What a pass allocates and launches. Only launches may write to these buffers: a tape repeats nothing else."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffers: list[tuple[Tensor, bool]] = []  # and whether it starts as zeros
        self.launches: list[_Launch] = []

    def buffer(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, zeroed: bool = False) -> Tensor:
        return self.adopt(_Buffer(shape, dtype, zeroed).allocate(self.device), zeroed)

    def adopt(self, tensor: Tensor, zeroed: bool = False) -> Tensor:
        self.buffers.append((tensor, zeroed))
        return tensor


def run(facts: Hashable, inputs: Sequence[Tensor | None], plan: Callable[[Log], _Found]) -> _Found:
    """`plan(log)`, which may depend only on `facts` and on the layout of `inputs`."""
    present = [x for x in inputs if x is not None]
    addresses, device = [x.data_ptr() for x in present], present[0].device
    layouts = [(x.shape, x.stride(), x.dtype, at & 15) for x, at in zip(present, addresses)]
    # A tape is one thread's, and knows an input by its address: so it matters which inputs share one.
    entry = shelf(facts, device, threading.get_ident(), *map(type, inputs), *layouts, *map(addresses.index, addresses))
    if entry.tape is not None:
        try:
            return entry.tape.play(addresses, device)
        except torch.cuda.OutOfMemoryError:
            pass  # the plan may get by with less
    log = Log(device)
    found = plan(log)
    entry.runs += 1
    if entry.runs == 2 and len(log.launches) <= _MOST_LAUNCHES:  # a pass that comes only once would not repay a tape
        with contextlib.suppress(_Foreign):
            entry.tape = _Tape(log, addresses, found)
    return found


class _Entry:
    runs = 0
    tape: _Tape | None = None


@lru_cache(maxsize=256)
def shelf(*key: Hashable) -> _Entry:
    return _Entry()


class _Foreign(Exception):
    """The pass used a tensor that torch's operations made, such as a copy of an operand."""


class _Buffer(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype
    zeroed: bool

    def allocate(self, device: torch.device) -> Tensor:
        return (torch.zeros if self.zeroed else torch.empty)(self.shape, dtype=self.dtype, device=device)


class _StandIn:
    """What Triton asks of a tensor."""

    def __init__(self, dtype: torch.dtype, data_ptr: Callable[[], int]) -> None:
        self.dtype, self.data_ptr = dtype, data_ptr


class _Tape:
    """Results and zeroed buffers are allocated one by one, and all others as parts of one workspace."""

    def __init__(self, log: Log, addresses: list[int], found: tuple[Any, ...]) -> None:
        results = [id(x) for x in found]
        apart = [(x, zeroed) for x, zeroed in log.buffers if zeroed or id(x) in results]
        numbers = {id(x): n for n, (x, _) in enumerate(apart)}
        if any(x is not None and id(x) not in numbers for x in found):
            raise _Foreign
        self._kind: Callable[..., Any] = type(found)
        self._results = [numbers.get(id(x)) for x in found]
        self._buffers = [_Buffer(x.shape, x.dtype, zeroed) for x, zeroed in apart]
        # For each stretch of memory: its first and last address now, and its base and offset when the tape plays.
        stretches, size = [(at, at, n, 0) for n, at in enumerate(addresses)], 0
        for x, _ in log.buffers:
            start, length = x.data_ptr(), x.numel() * x.element_size()
            if id(x) in numbers:
                stretches.append((start, start + length - 1, len(addresses) + numbers[id(x)], 0))
            else:
                stretches.append((start, start + length - 1, len(addresses) + len(apart), size))
                size += length + -length % _ALIGNMENT
        if size:
            self._buffers.append(_Buffer((size,), torch.uint8, False))
        self._places: list[tuple[int, int]] = []
        self._addresses: list[int] = []
        known: dict[int, Any] = {}
        self._launches = [
            (start, programs, self._detached(values, stretches, known)) for start, programs, values in log.launches
        ]

    def _detached(self, value: Any, stretches: list[tuple[int, int, int, int]], known: dict[int, Any]) -> Any:
        """An argument with stand-ins for its tensors. Launches share most of their records."""
        if value is None or type(value) in (int, float):
            return value
        if id(value) in known:
            return known[id(value)]
        copy: Any
        if isinstance(value, tuple):
            copy = tuple.__new__(type(value), [self._detached(member, stretches, known) for member in value])
        elif isinstance(value, Tensor):
            at = value.data_ptr()
            place = next(
                ((base, offset + at - low) for low, high, base, offset in stretches if low <= at <= high), None
            )
            if place is None:
                raise _Foreign
            copy = _StandIn(value.dtype, partial(self._addresses.__getitem__, len(self._places)))
            self._places.append(place)
        else:  # a descriptor
            copy = type(value)(
                self._detached(value.base, stretches, known), value.shape, value.strides, value.block_shape
            )
        known[id(value)] = copy
        return copy

    def play(self, addresses: list[int], device: torch.device) -> Any:
        buffers = [buffer.allocate(device) for buffer in self._buffers]
        bases = addresses + [buffer.data_ptr() for buffer in buffers]
        self._addresses[:] = [bases[base] + offset for base, offset in self._places]
        for start, programs, values in self._launches:
            start(programs, values)
        return self._kind(*[None if n is None else buffers[n] for n in self._results])
