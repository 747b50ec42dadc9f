"""Markers that skip without their device, hostile memory, and the backends as a fixture."""

import collections
import os
from typing import NamedTuple, Optional

import pytest
import torch

import anyattn
from anyattn import _dispatch
from harness import compare
from harness.hostile import hostile_memory


def pytest_addoption(parser):
    parser.addoption("--kinds", default="0:40", metavar="START:STOP", help="of the random cases on a GPU, 50 to a kind")


def pytest_configure(config):
    config.addinivalue_line("markers", "plain_memory: leave torch's allocation functions alone")
    if os.environ.get("TRITON_INTERPRET") == "1":
        from harness import interpreter

        interpreter.install()


def every_third_case(items):
    seen = collections.Counter()
    for item in items:
        if seen[item.function] % 3 == 0:
            yield item
        seen[item.function] += 1


def pytest_collection_modifyitems(items):
    if os.environ.get("TRITON_INTERPRET") == "1" and os.environ.get("ANYATTN_TEST_ALL_EMULATED") != "1":
        items[:] = every_third_case(items)  # the interpreter is slow, and a GPU runs them all
    cuda = torch.cuda.is_available()
    present = {"gpu": cuda, "hopper": cuda and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)}
    for item in items:
        for name, there in present.items():
            if not there and item.get_closest_marker(name):
                item.add_marker(pytest.mark.skip(reason=f"needs a device of the kind '{name}'"))


@pytest.fixture(autouse=True)
def hostile_gpu_memory(request):
    """On for every GPU test but those that trace, count bytes or run under a sanitizer with allocator caching off."""
    marked = request.node.get_closest_marker
    if (marked("gpu") or marked("hopper")) and not (
        marked("plain_memory") or os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING")
    ):
        with hostile_memory("cuda"):
            yield
    else:
        yield


@pytest.fixture(autouse=True)
def room_for_other_workers():
    """Test processes share the card, and torch would keep the gigabytes that a large case took."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def no_plans_from_other_tests(monkeypatch):
    """A plan or a tape would repeat what a test's patches did to a pass, also on autograd's threads."""
    monkeypatch.setattr(_dispatch, "_cache", _dispatch.Cache())


class Target(NamedTuple):
    """A backend on a device, with a head dim. Narrow and wide heads have different kernels."""

    backend: Optional[str]  # None is the plan's choice, which on sm90 pairs hopper with the others
    device: str
    dim: int

    def attention(self, *operands, **options):
        return anyattn.attention(*operands, backend=self.backend, **options)

    def normal(self, *shape, dtype=torch.bfloat16):
        """A leaf with the head dim after `shape`."""
        return torch.randn(*shape, self.dim, dtype=dtype, device=self.device).requires_grad_()

    def check(self, case):
        compare.check(case.at(dim=self.dim), self.backend, self.device)

    def check_inputs(self, inputs, attention=None):
        found = compare.errors(attention or self.attention, inputs)
        failed = {name: error for name, error in found.items() if not error.passed}
        assert not failed, str(failed)


GPU_TARGETS = [
    pytest.param(Target("blocked", "cuda", 64), id="blocked_gpu", marks=pytest.mark.gpu),
    pytest.param(Target("triton", "cuda", 64), id="triton_64", marks=pytest.mark.gpu),
    pytest.param(Target("triton", "cuda", 512), id="triton_512", marks=pytest.mark.gpu),
    pytest.param(Target("mma", "cuda", 64), id="mma_64", marks=pytest.mark.gpu),
    pytest.param(Target(None, "cuda", 128), id="hopper_128", marks=pytest.mark.hopper),
    pytest.param(Target(None, "cuda", 512), id="hopper_512", marks=pytest.mark.hopper),
]


@pytest.fixture(params=[pytest.param(Target("blocked", "cpu", 64), id="blocked_cpu"), *GPU_TARGETS])
def target(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=GPU_TARGETS[1:])
def kernels(request):
    """The targets that promise no host synchronisation."""
    torch.manual_seed(0)
    return request.param
