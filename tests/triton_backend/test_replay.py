"""A pass that is played from its tape gives the bits of one that is planned, on a GPU and in Triton's interpreter."""

import functools
import os
import subprocess
import sys
import weakref

import pytest
import torch

import anyattn
from anyattn._backends.triton import replay
from anyattn._testing import compare
from anyattn._testing.cases import CASES, Case

pytest.importorskip("triton")

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETING else "cuda"
runs_kernels = (lambda test: test) if INTERPRETING else pytest.mark.gpu
attention = functools.partial(anyattn.attention, backend="triton")
ONE_HEAD = {"heads": 1, "kv_heads": 1, "dim": 32}
TAPED = [
    Case("fused", (20,), causal=True, sinks=True, alibi="h", dropout=0.2, lse_grad=True, **ONE_HEAD),
    Case("float32", (9, 20), storage="gaps", dtype=torch.float32, **ONE_HEAD),
    Case("masks", (24,), masks=("spans", "blocks"), bias="qk", bias_grad=False, **ONE_HEAD),
    Case("decoding", (1,), (300,), storage="padded", **ONE_HEAD),
]


@pytest.fixture
def played(monkeypatch):
    tapes, play = [], replay._Tape.play
    monkeypatch.setattr(replay._Tape, "play", lambda tape, *given: (tapes.append(tape), play(tape, *given))[1])
    return tapes


def normal(seed):
    return torch.randn(1, 20, 1, 32, generator=torch.Generator().manual_seed(seed)).to(DEVICE, torch.bfloat16)


def check_replay(case):
    """The tapes are made from other tensors, which are still alive and hold other values."""
    inputs, others = case.draw(DEVICE), case.draw(DEVICE)
    for tensor in (others.q, others.k, others.v):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        tensor.detach().as_strided([last + 1 if tensor.numel() else 0], [1]).mul_(0.5)  # it may be an expanded view
    planned = compare.run(attention, inputs)
    compare.run(attention, others)
    torch.testing.assert_close(compare.run(attention, inputs), planned, rtol=0, atol=0)


@runs_kernels
@pytest.mark.parametrize("case", TAPED, ids=lambda case: case.name)
def test_both_passes_are_played(case, played):
    check_replay(case)
    assert len(played) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 64), (torch.float32, 128)], ids=["fused", "slab"])
def test_named_cases(name, dtype, dim):
    check_replay(CASES[name].at(dtype=dtype, dim=dim))


@runs_kernels
def test_a_tape_serves_no_call_that_differs_in_more_than_addresses(played):
    q, k, v = map(normal, range(3))
    unaligned = torch.cat((q.new_zeros(1), q.flatten()))[1:].view_as(q)
    calls = [
        lambda: attention(q, q, q),
        lambda: attention(q, k, v),
        lambda: attention(q, k, k),
        lambda: attention(q, k, v, scale=0.5),
        lambda: attention(q, k, v, causal=True),
        lambda: attention(unaligned, k, v),  # it is copied, which no tape would repeat
    ]
    planned = []
    for call in calls:
        replay.shelf.cache_clear()
        planned.append(call())
    for call, right in zip(calls, planned):
        assert all(torch.equal(call(), right) for _ in range(3))
    assert len(played) == len(calls) - 1


@runs_kernels
@pytest.mark.plain_memory
def test_a_tape_keeps_no_tensor_alive(played):
    q = normal(0)
    outs = [attention(q, q, q) for _ in range(3)]
    watched = [weakref.ref(x) for x in (q, *outs)]
    del q, outs
    assert played and not any(reference() is not None for reference in watched)


@runs_kernels
def test_a_tape_without_room_leaves_the_call_to_the_plan(monkeypatch):
    def full(*_):
        raise torch.cuda.OutOfMemoryError

    q = normal(0)
    planned, _ = attention(q, q, q), attention(q, q, q)
    monkeypatch.setattr(replay._Tape, "play", full)
    assert torch.equal(attention(q, q, q), planned)


if not INTERPRETING:

    def test_in_the_interpreter():
        """Triton reads its switch when it is imported, so these tests get a process of their own."""
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-m", "not gpu"]
        done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-6000:]
