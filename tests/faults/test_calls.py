"""Faults inside one process: a backend that fails or is interrupted, threads, and a nearly full card."""

import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import anyattn
from anyattn._backends import blocked, scratch
from anyattn._backends.errors import Unavailable
from anyattn._plan import select
from harness.cases import CASES
from harness.compare import check

CASE = CASES["packed"].at(dtype=torch.float32)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def fastest(monkeypatch):
    """Stands in for the first backend. It is `blocked`, but first raises what is put in `faults[stage]`."""

    def stage(name):
        def run(*arguments):
            if backend.faults[name]:
                raise backend.faults[name].pop()
            backend.served.append(name)
            return getattr(blocked, name)(*arguments)

        return run

    backend = SimpleNamespace(**{**vars(blocked), "forward": stage("forward"), "backward": stage("backward")})
    backend.faults, backend.served = {"forward": [], "backward": []}, []
    monkeypatch.setitem(select.BACKENDS, "hopper", backend)
    monkeypatch.setattr(select, "_failures", {})
    monkeypatch.setattr(select, "_warned", set())
    yield backend


def plan():
    q, k, v, options, *_ = CASE.draw()
    return anyattn.explain(q, k, v, **options)


@pytest.mark.parametrize("stage, other", [("forward", "backward"), ("backward", "forward")])
def test_a_pass_that_cannot_compile_moves_on_and_warns_once(fastest, stage, other):
    fastest.faults[stage].append(Unavailable("no compiler", "get one"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(CASE)
        check(CASE)
    assert [str(w.message) for w in caught] == ["anyattn uses blocked, not hopper: no compiler. Remedy: get one"]
    assert fastest.served == [other, other]
    assert f"not hopper {stage}: no compiler" in str(plan())


def test_kernels_that_fail_for_one_cause_share_a_warning(fastest):
    for stage in fastest.faults:
        fastest.faults[stage].append(Unavailable(f"no compiler for the {stage}", "get one"))
    with pytest.warns(UserWarning, match="no compiler for the forward") as caught:
        check(CASE)
    assert len(caught) == 1
    assert "not hopper backward: no compiler for the backward" in str(plan())


def test_a_forced_backend_that_cannot_compile_raises_and_the_next_call_works(fastest):
    fastest.faults["forward"].append(Unavailable("no compiler"))
    with pytest.raises(ValueError, match=r"backend='hopper' cannot run the forward .* no compiler"):
        check(CASE, "hopper")
    check(CASE)


@pytest.mark.parametrize("stage", ["forward", "backward"])
@pytest.mark.parametrize("fault", [KeyboardInterrupt, torch.cuda.OutOfMemoryError])
def test_a_passing_fault_is_raised_and_not_held_against_the_backend(fastest, stage, fault):
    fastest.faults[stage] += [fault() for _ in range(9)]
    with pytest.raises(fault):
        check(CASE)
    fastest.faults[stage].clear()
    check(CASE)
    assert fastest.served[-2:] == ["forward", "backward"]


def exhaust_a_gpu():
    raise torch.cuda.OutOfMemoryError


@pytest.mark.parametrize("exhaust", [exhaust_a_gpu, lambda: torch.empty(1 << 60, dtype=torch.uint8)])
@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_a_pass_that_runs_out_of_memory_tries_with_less_scratch(fastest, stage, exhaust, monkeypatch):
    caps, run, cpu = [], getattr(fastest, stage), torch.device("cpu")

    def needy(*arguments):
        caps.append(scratch.cap(cpu) >> 20)
        if caps[-1] > 20:
            exhaust()
        return run(*arguments)

    monkeypatch.setattr(fastest, stage, needy)
    check(CASE)
    assert caps == [1024, 128, 16] and scratch.cap(cpu) >> 20 == 1024
    with pytest.raises(RuntimeError):
        check(CASE.at(deterministic=True))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dim", [64, 512])
def test_threads_that_share_sequences_get_their_own_results(device, dim):
    seqs = anyattn.Sequences.from_lengths([70, 1, 131])

    def step(seed):
        generator = torch.Generator().manual_seed(seed)
        drawn = torch.randn(4, 202, 1 + seed % 3, dim, generator=generator).to(device, torch.bfloat16)
        q, k, v = (tensor.requires_grad_() for tensor in drawn[:3])
        out = anyattn.attention(q, k, v, causal=True, seqs=seqs, deterministic=True)
        return torch.stack([out, *torch.autograd.grad(out, (q, k, v), drawn[3])])

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(step, range(12)))
    assert all(torch.equal(found, step(seed)) for seed, found in enumerate(together))


@pytest.fixture
def leave_free():
    """Limits this process's allocator, which is kinder to others on the card than filling it."""

    total, fillers = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory, []

    def limit(size):
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_reserved()
        torch.cuda.set_per_process_memory_fraction(reserved / total)
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            while True:  # the gaps that earlier tests left in its segments
                fillers.append(torch.empty(16 << 20, dtype=torch.uint8, device="cuda"))
        torch.cuda.set_per_process_memory_fraction((reserved + size) / total)

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.plain_memory
@pytest.mark.parametrize("backend", ["mma", "triton", "blocked", pytest.param("hopper", marks=pytest.mark.hopper)])
def test_a_nearly_full_card(backend, leave_free):
    """With room for the results and little scratch the step is right. With none it raises, and the next one works."""
    torch.manual_seed(0)
    q, k, v, d_out = (torch.randn(1, 8192, 4, 512, device="cuda", dtype=torch.bfloat16) for _ in range(4))
    leaves = [tensor.requires_grad_() for tensor in (q, k, v)]

    def step():
        out = anyattn.attention(*leaves, causal=True, backend=backend)
        return torch.stack([tensor.detach().cpu() for tensor in (out, *torch.autograd.grad(out, leaves, d_out))])

    roomy = step().float()
    leave_free(0)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        step()
    leave_free(4 * q.nbytes + (256 << 20))
    assert (step() - roomy).norm() < 2**-8 * roomy.norm()
