"""What becomes a tape, and which addresses it launches with. A stand-in for the driver runs a kernel that adds."""

import ctypes
import struct
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from anyattn._backends import driver
from anyattn._backends import tape as replay
from anyattn._backends.driver import Field, Format

SIZE = 8
KERNEL = SimpleNamespace(function=None, threads=1, shared=0, starts=(0,))
CPU = torch.device("cpu")


class Found(NamedTuple):
    out: torch.Tensor
    nothing: None = None


@pytest.fixture(autouse=True)
def adder(monkeypatch):
    """The kernel takes a tensor map of a, a number, and the addresses of b and their sum."""

    def launch(config, function, starts, extra):
        (start,) = struct.unpack("Q", starts)
        assert start % 64 == 0
        a, size, b, total = struct.unpack("Q120xi4x2Q", ctypes.string_at(start, 152))
        a, b, total = ((ctypes.c_float * size).from_address(at) for at in (a, b, total))
        total[:] = [x + y for x, y in zip(a, b)]

    def replace(at, address):
        ctypes.c_uint64.from_address(at).value = address

    functions = {"cuLaunchKernelEx": launch, "cuTensorMapReplaceAddress": replace}
    monkeypatch.setattr(driver, "_function", lambda name, *_: functions[name])
    monkeypatch.setattr(driver, "_bind_context", lambda: None)
    monkeypatch.setattr(driver, "current_stream", lambda: 0)


def add(recorder, a, b, total):
    mapped = Field(struct.pack("Q120x", a.data_ptr()), (), a.data_ptr())
    recorder.launch(KERNEL, 1, mapped, Format("i2Q")(SIZE, b.data_ptr(), total.data_ptr()))
    return total


def tape_of(run, *inputs):
    for _ in range(2):
        entry, _ = replay.find(run, inputs)
        recorder = replay.Recorder(CPU)
        entry.note(recorder, inputs, Found(run(recorder, *inputs)))
    return entry.tape


def test_addresses_in_inputs_buffers_and_lasting_memory():
    ones = torch.ones(SIZE)

    def run(recorder, a, b):
        recorder.lasting.append(ones.data_ptr())
        first = add(recorder, a, b[1], recorder.buffer((3, SIZE))[2])
        second = add(recorder, first, recorder.buffer((SIZE,), zeroed=True), recorder.buffer((SIZE,)))
        third, out = add(recorder, ones, second, recorder.buffer((SIZE,))), recorder.buffer((SIZE,))
        recorder.afterwards(lambda x, doubled: torch.mul(x, 2, out=doubled), third, out)
        return out

    tape = tape_of(run, torch.randn(SIZE), torch.randn(2, SIZE))
    calls = [(torch.randn(SIZE), torch.randn(2, SIZE)) for _ in range(3)]
    calls += [(calls[2][0], calls[0][1]), calls[0], calls[0]]
    found = [tape.play([a.data_ptr(), b.data_ptr()]) for a, b in calls]
    assert all(type(each) is Found and each.nothing is None for each in found)
    torch.testing.assert_close([each.out for each in found], [2 * (a + b[1] + 1) for a, b in calls])


def copies_an_input(recorder, a, b):
    return add(recorder, a.clone(), b, recorder.buffer((SIZE,)))


def returns_a_copy(recorder, a, b):
    return add(recorder, a, b, recorder.buffer((SIZE,))).clone()


def ends_with_a_step_on_an_input(recorder, a, b):
    out = add(recorder, a, b, recorder.buffer((SIZE,)))
    recorder.afterwards(torch.Tensor.add_, out, a)
    return out


def launches_nothing(recorder, a, b):
    return recorder.buffer((SIZE,)).copy_(a)


def gets_a_buffer_where_a_copy_was(recorder, a, b):
    copy = a.clone()
    out = add(recorder, copy, b, recorder.buffer((SIZE,)))
    recorder.buffers.append((copy, False))
    return out


def reads_inside_a_view_of_shared_storage(recorder, a, b):
    return add(recorder, a[1:], b, recorder.buffer((SIZE,)))


@pytest.mark.parametrize(
    "run",
    [
        copies_an_input,
        returns_a_copy,
        ends_with_a_step_on_an_input,
        launches_nothing,
        gets_a_buffer_where_a_copy_was,
        reads_inside_a_view_of_shared_storage,
    ],
)
def test_a_pass_that_no_tape_could_repeat(run):
    a, b = torch.randn(2, SIZE)
    assert tape_of(lambda recorder, a, b: add(recorder, a, b, recorder.buffer((SIZE,))), a, b) is not None
    assert tape_of(run, a, b) is None


def test_an_entry_is_for_one_layout():
    a, b, flat = torch.zeros(4, 4), torch.zeros(4, 4), torch.zeros(17)
    calls = [(a, b), (a, a), (a, b.T), (a, b.int()), (a, b[:3]), (a, flat[1:].view(4, 4)), (a, None), (None, a)]
    entries = [replay.find("facts", inputs)[0] for inputs in calls]
    assert len(set(entries)) == len(calls)
    assert replay.find("facts", (b, a))[0] is entries[0] is not replay.find("others", (a, b))[0]
