"""What becomes a tape, and which addresses it launches with. A stand-in for the driver runs a kernel that adds."""

import ctypes
import struct
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from anyattn._backends import driver, tape
from anyattn._backends.cuda.structs import Pointer, Struct, fields
from anyattn._backends.driver import Address, Field, Mapped

SIZE = 8
KERNEL = SimpleNamespace(function=None, threads=1, shared=0, starts=(0,))
CPU = torch.device("cpu")


class Rest(Struct):
    _fields_ = fields(size=ctypes.c_int, b=Pointer, total=Pointer)


class Found(NamedTuple):
    out: torch.Tensor
    nothing: None = None


@pytest.fixture(autouse=True)
def adder(monkeypatch):
    """The kernel takes a tensor map of a, a number, and the addresses of b and their sum."""

    def launch(*arguments):
        (start,) = struct.unpack("Q", arguments[-2])
        assert start % 64 == 0
        a, size, b, total = struct.unpack("Q120xi4x2Q", ctypes.string_at(start, 152))
        a, b, total = ((ctypes.c_float * size).from_address(at) for at in (a, b, total))
        total[:] = [x + y for x, y in zip(a, b)]

    def replace(at, address):
        ctypes.c_uint64.from_address(at).value = address

    functions = {"cuLaunchKernel": launch, "cuTensorMapReplaceAddress": replace}
    monkeypatch.setattr(driver, "_function", lambda name, *_: functions[name])
    monkeypatch.setattr(driver, "_bind_context", lambda: None)
    monkeypatch.setattr(driver, "current_stream", lambda: 0)


def add(recorder, a, b, total):
    recorder.launch(
        KERNEL,
        1,
        Field(struct.pack("Q120x", a.data_ptr()), [(0, Mapped(a))]),
        Rest(size=SIZE, b=b, total=total).field(),
    )
    return total


def tape_of(run, *operands):
    recorder = tape.Recorder(CPU, tape._distinct(operands))
    return recorder.tape(Found(run(recorder, *recorder.operands)))


def test_addresses_in_inputs_buffers_and_lasting_memory():
    ones = torch.ones(SIZE)

    def run(recorder, a, b):
        recorder.lasting.add(ones)
        first = add(recorder, a, Address(b, 4 * SIZE), recorder.buffer((3, SIZE))[2])
        second = add(recorder, first, recorder.buffer((SIZE,), zeroed=True), recorder.buffer((SIZE,)))
        third, out = add(recorder, ones, second, recorder.buffer((SIZE,))), recorder.buffer((SIZE,))
        recorder.afterwards(lambda x, doubled: torch.mul(x, 2, out=doubled), third, out)
        return out

    made = tape_of(run, torch.randn(SIZE), torch.randn(2, SIZE))
    calls = [(torch.randn(SIZE), torch.randn(2, SIZE)) for _ in range(3)]
    calls += [(calls[2][0], calls[0][1]), calls[0], calls[0]]
    found = [made.play((), [a.data_ptr(), b.data_ptr()]) for a, b in calls]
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


def writes_to_a_buffer_through_torch(recorder, a, b):
    return add(recorder, a, recorder.buffer((SIZE,)).fill_(1), recorder.buffer((SIZE,)))


def takes_a_view_of_an_operand(recorder, a, b):
    """Operands may share their storage, so the view could be of either."""
    return add(recorder, a[1:], b, recorder.buffer((SIZE,)))


@pytest.mark.parametrize(
    "run",
    [
        copies_an_input,
        returns_a_copy,
        ends_with_a_step_on_an_input,
        launches_nothing,
        writes_to_a_buffer_through_torch,
        takes_a_view_of_an_operand,
    ],
)
def test_a_pass_that_no_tape_could_repeat(run):
    a, b = torch.randn(2, SIZE)
    assert tape_of(lambda recorder, a, b: add(recorder, a, b, recorder.buffer((SIZE,))), a, b) is not None
    assert tape_of(run, a, b) is None


def test_a_tape_that_was_made_with_one_tensor_as_two_operands_takes_two():
    a, b = torch.randn(2, SIZE)
    made = tape_of(lambda recorder, a, b: add(recorder, a, b, recorder.buffer((SIZE,))), a, a)
    assert torch.equal(made.play((), [a.data_ptr(), b.data_ptr()]).out, a + b)
