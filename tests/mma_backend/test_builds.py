"""The kernels compile for the real cards, fit their shared memory, and spill few registers.

A few builds stand for the rest. ANYATTN_TEST_ALL_CARDS=1 compiles each kind of head for each card.
"""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from anyattn._backends import mma
from anyattn._backends.cuda import nvrtc, shares
from anyattn._backends.cuda.compiler import compile_kernel
from anyattn._backends.errors import Unavailable
from anyattn._backends.mma import builds, config
from anyattn._device import CARDS
from anyattn._normalise import normalise
from anyattn._problem import Problem, Stage, problem_of
from anyattn._score.lowering import lower
from harness.cases import CASES

NVIDIA = [name for name, card in CARDS.items() if card.kind == "cuda"]
OLD_NVRTC = Path(sys.prefix, "old-compiler", "nvidia", "cuda_nvrtc", "lib")
# In bytes a thread. The fastest tiles use every register, and keep a few addresses in local memory.
MOST_SPILLED = {"float16": 64, "bfloat16": 128, "float32": 128}

if os.environ.get("ANYATTN_TEST_ALL_CARDS") == "1":
    BUILDS = list(
        itertools.product(("v100", "t4", "a100", "a10", "l4", "b200", "rtx5090"), MOST_SPILLED, (64, 128, 256, 512))
    )
else:
    BUILDS = [("t4", "float16", 128), ("a100", "bfloat16", 128), ("a10", "float32", 32), ("l4", "float16", 64)]
    BUILDS += [("b200", "bfloat16", 32), ("rtx5090", "float16", 32), ("v100", "float16", 32)]


@pytest.mark.parametrize(("card", "dtype", "dim"), BUILDS)
def test_real_targets(card, dtype, dim, request):
    """The compiler itself checks that a kernel needs no more shared memory than it is given."""
    try:
        nvrtc.version()
    except Unavailable as reason:
        pytest.skip(str(reason))
    if card == "v100" and nvrtc.version() >= (13, 0):
        if not OLD_NVRTC.exists():
            pytest.skip("needs the NVRTC of tests/requirements/old-compiler.txt")
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", request.node.nodeid]
        variables = {**os.environ, "ANYATTN_NVRTC_DIR": str(OLD_NVRTC)}
        done = subprocess.run(command, cwd=request.config.rootpath, env=variables, capture_output=True, text=True)
        assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout[-4000:]
        return
    call = normalise(*CASES["plain"].at(dim=dim, dtype=getattr(torch, dtype)).draw()[:3])
    chosen = config.forward(problem_of(call, CARDS[card], False))
    with mock.patch.object(builds, "describe", return_value=CARDS[card]):
        family = builds.family(chosen, call.q.device)
    assert family.architecture == "sm_{}{}".format(*CARDS[card].capability)
    step = builds.of_step(family, call, chosen, lower(call, ()))
    for build in (
        (*step, shares.build(family, chosen.operands)) if card == "v100" else step[: len(chosen.backward.kernels) + 1]
    ):
        code, report = compile_kernel(build)
        assert code.startswith(b"\x7fELF") and "warning" not in report, report
        assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= MOST_SPILLED[dtype], report


@pytest.mark.parametrize(("card", "length", "dim"), [("a100", 16, 64), ("l4", 49, 32)])
def test_short_sequences_for_real_targets(card, length, dim):
    pytest.importorskip("nvidia")
    q = torch.empty(512, length, 1, dim, dtype=torch.bfloat16)
    call = normalise(q, q, q)
    chosen = config.forward(problem_of(call, CARDS[card], False))
    with mock.patch.object(builds, "describe", return_value=CARDS[card]):
        step = builds.of_step(builds.family(chosen, q.device), call, chosen, lower(call, ()))
    assert [build.name for build in step] == ["short_backward", "short_forward"]
    assert all(" 0 bytes spill stores" in compile_kernel(build)[1] for build in step)


@pytest.mark.skipif(not hasattr(torch, "float8_e4m3fn"), reason="needs a torch with float8")
@pytest.mark.parametrize(("card", "dim"), [("t4", 64), ("a100", 128), ("l4", 512)])
def test_float8_decoding_for_real_targets(card, dim):
    pytest.importorskip("nvidia")
    q, cache = torch.empty(1, 1, 4, dim, dtype=torch.float16), torch.empty(1, 2048, 1, dim, dtype=torch.float8_e4m3fn)
    call = normalise(q, cache, cache)
    chosen = config.forward(problem_of(call, CARDS[card], False))
    with mock.patch.object(builds, "describe", return_value=CARDS[card]):
        build = builds.main(builds.family(chosen, q.device), chosen, chosen.kernels[0], lower(call, ()).code)
    report = compile_kernel(build)[1]
    assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= MOST_SPILLED["float16"], report


@pytest.mark.parametrize("card", NVIDIA)
def test_every_head_has_tiles_that_fit(card):
    dims = [*((dim, dim) for dim in range(8, 513, 24)), (576, 512), (8, 512), (512, 8)]
    for dtype, pair, decoding, stage in itertools.product(mma.SUPPORT.dtypes, dims, (False, True), Stage):
        kernels = mma.configure(Problem(CARDS[card], dtype, *pair, few_queries=decoding), stage).kernels
        assert kernels, (dtype, pair, stage)
        assert all(0 < kernel.occupancy * kernel.shared <= CARDS[card].shared_memory for kernel in kernels)
