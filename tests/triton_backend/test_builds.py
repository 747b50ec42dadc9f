"""What the backend asks Triton to compile. No kernel runs, so these need no GPU."""

import functools
import random
import subprocess
import sys

import pytest
import torch

import anyattn
from anyattn import _dispatch
from anyattn._device import CARDS, Device
from anyattn._plan import select
from harness import compare
from harness.cases import CASES

pytest.importorskip("triton")

attention = functools.partial(anyattn.attention, backend="triton")


@pytest.fixture
def builds(monkeypatch):
    """`builds(device)` plans for that device, and returns the list that collects each new kernel's description."""
    from anyattn._backends.triton import launch

    def collect(device):
        found = []

        def load(kernel, _, facts, arguments):
            found.append((kernel, facts, arguments))
            return lambda *_: None

        monkeypatch.setattr(_dispatch, "describe", lambda _: device)
        monkeypatch.setattr(launch, "load", load)
        monkeypatch.setattr(launch, "_loaded", {})
        return found

    return collect


@pytest.mark.parametrize("dim", [128, 512])
@pytest.mark.parametrize("packed", [False, True])
def test_200_shapes_need_only_the_kernels_of_the_first(builds, dim, packed):
    found, draw, counts = builds(CARDS["a100"]), random.Random(0), set()
    for _ in range(200):
        lengths = torch.tensor([draw.randint(17, 300), *(draw.randint(0, 99) for _ in range(draw.choice((0, 1, 15))))])
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        seqs = anyattn.Sequences.from_offsets(offsets, max_q_len=lengths.max()) if packed else None
        shape = (int(offsets[-1]),) if packed else (len(lengths), int(lengths[0]))
        q, k = (
            torch.empty(*shape, heads, dim, dtype=torch.bfloat16, requires_grad=True)
            for heads in draw.choice(((4, 2), (2, 1), (7, 7), (1, 1)))
        )
        torch.autograd.grad(attention(q, k, k, causal=True, seqs=seqs), (q, k), q)
        counts.add(len(found))
    assert len(counts) == 1 and 0 < len(found) < 10


def test_a_kernel_has_one_key_in_the_cache_whichever_were_compiled_before_it():
    program = """
import importlib, pkgutil, sys, triton
from anyattn._backends.triton import kernels, launch
modules = [importlib.import_module("." + x.name, kernels.__name__) for x in pkgutil.iter_modules(kernels.__path__)]
found = [each for module in modules for each in vars(module).values() if isinstance(each, triton.JITFunction)]
print(*sorted(launch.settle_hash(each) for each in found[:: int(sys.argv[1])]))
"""
    forwards, backwards = (subprocess.check_output([sys.executable, "-c", program, step]) for step in ("1", "-1"))
    assert len(forwards.split()) > 20 and forwards == backwards


def test_head_dim_512_fits_the_64_kib_of_an_amd_card(builds):
    from triton.backends.compiler import GPUTarget

    from anyattn._backends.triton import launch

    found = builds(Device("MI300X", "rocm", (9, 4), 64 << 10, 304))
    compare.run(attention, CASES["causal"].at(dim=512, dtype=torch.float16).draw())
    tiled = [build for build in found if hasattr(build[1][0], "block_kv")]  # the others hold next to nothing
    used = [launch.build(*build, GPUTarget("hip", "gfx942", 64), 64 << 10).metadata.shared for build in tiled]
    assert 0 < max(used) <= 64 << 10


@pytest.mark.parametrize(("capability", "remedy"), [((10, 3), "TRITON_PTXAS_PATH"), ((12, 9), "a newer torch")])
def test_a_card_that_triton_does_not_know_gets_its_own_remedy(capability, remedy, monkeypatch, tmp_path):
    """The first is unknown to the assembler that Triton 3.5 has for all cards, and the second to its LLVM too."""
    import triton

    from anyattn._backends.triton import launch

    if not triton.__version__.startswith("3.6"):
        pytest.skip("other versions bring other assemblers")
    future = CARDS["b200"]._replace(capability=capability)
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", triton.knobs.nvidia.ptxas.path)
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_dispatch, "describe", lambda _: future)
    monkeypatch.setattr(launch, "describe", lambda _: future)
    monkeypatch.setattr(launch, "_loaded", {})
    monkeypatch.setattr(select, "_failures", {})
    with pytest.raises(ValueError, match=f"does not know .*{remedy}"):
        attention(*torch.zeros(3, 1, 20, 1, 16, dtype=torch.float16))
