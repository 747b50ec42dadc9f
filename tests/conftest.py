"""Markers that skip without their device, and hostile memory on a GPU."""

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--random-cases", type=int, default=0, help="how many cases the GPU property test draws")


def pytest_collection_modifyitems(items):
    cuda = torch.cuda.is_available()
    present = {"gpu": cuda, "hopper": cuda and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)}
    for item in items:
        for name, there in present.items():
            if not there and item.get_closest_marker(name):
                item.add_marker(pytest.mark.skip(reason=f"needs a device of the kind '{name}'"))


@pytest.fixture(autouse=True)
def hostile_memory(request, monkeypatch):
    """In GPU tests, memory that nobody has written reads as NaN in every float type, and as -1 in integers."""
    if not (request.node.get_closest_marker("gpu") or request.node.get_closest_marker("hopper")):
        return

    def poisoned(allocate):
        def wrapper(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if type(tensor) is torch.Tensor and tensor.is_cuda and not torch.compiler.is_compiling():
                torch.tensor((), dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).fill_(0xFF)
            return tensor

        return wrapper

    if request.node.get_closest_marker("plain_memory"):
        return
    for name in ("empty", "empty_like", "empty_strided"):
        monkeypatch.setattr(torch, name, poisoned(getattr(torch, name)))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))


def pytest_configure(config):
    config.addinivalue_line("markers", "plain_memory: leave torch's allocation functions alone, as torch.compile needs")
