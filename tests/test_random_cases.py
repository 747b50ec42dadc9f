"""Seeded draws of shapes, strides, dtypes and options against float64. The backend is forced, so a refusal fails.

The cases of one kind share their dtype, head dims and options, and so most of their compiled kernels.
"""

import os
import subprocess
import sys

import pytest
import torch

from harness.cases import random_case
from harness.compare import check

HALVES = (torch.float16, torch.bfloat16)
ALIKE = 50


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        kinds = range(*map(int, metafunc.config.getoption("kinds").split(":")))
        metafunc.parametrize("seeds", [range(n * ALIKE, (n + 1) * ALIKE) for n in kinds], ids=map(str, kinds))


def check_all(cases, backend, device):
    failures = []
    for case in cases:
        try:
            check(case, backend, device)
        except AssertionError as failure:
            failures.append(str(failure))
        except Exception as error:
            raise RuntimeError(f"{backend} raised on {case}") from error
    assert not failures, f"{len(failures)} cases failed:\n" + "\n".join(failures[:3])


@pytest.mark.parametrize("first", range(0, 150, 50))
def test_blocked(first):
    drawn = {"dims": (1, 3, 8, 40, 64), "dtypes": (*HALVES, torch.float32, torch.float64), "longest": 130}
    check_all((random_case(seed, **drawn) for seed in range(first, first + 50)), "blocked", "cpu")


def test_blocked_in_small_strips(monkeypatch):
    monkeypatch.setenv("ANYATTN_SCRATCH_MB", "4")
    drawn = {"dims": (8,), "dtypes": (torch.float64,), "longest": 500, "rarity": 0.3}
    check_all((random_case(seed, **drawn) for seed in range(12)), "blocked", "cpu")


@pytest.mark.gpu
def test_blocked_on_gpu(seeds):
    check_all(map(random_case, seeds), "blocked", "cuda")


@pytest.mark.gpu
def test_triton_on_gpu(seeds):
    check_all((random_case(seed, alike=ALIKE) for seed in seeds), "triton", "cuda")


@pytest.mark.hopper
def test_hopper(seeds):
    def without_what_it_lacks(case):
        storage = {"paged": "padded", "packed_paged": "gaps"}.get(case.storage, case.storage)
        return case.at(storage=storage, dim=max(case.dim, 8), value_dim=case.value_dim and max(case.value_dim, 8))

    cases = (random_case(seed, alike=ALIKE, dtypes=HALVES) for seed in seeds)
    check_all(map(without_what_it_lacks, cases), "hopper", "cuda")


def test_triton_interpreted():
    """Triton reads its switch when it is imported, so these cases get a process of their own."""
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") == "1":
        drawn = {"dims": (3, 16, 40, 160), "dtypes": (torch.float16, torch.float32), "longest": 40, "rarity": 0.25}
        check_all((random_case(seed, **drawn) for seed in range(5)), "triton", "cpu")
        return
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::test_triton_interpreted"]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
