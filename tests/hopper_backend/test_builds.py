"""The CUDA kernels compile without a GPU, with no spill and with their products left asynchronous."""

import re

import pytest
import torch

from anyattn._backends.hopper import config
from anyattn._backends.hopper.compiler import compile_kernel
from anyattn._device import CARDS
from anyattn._problem import Feature, Problem

pytest.importorskip("cuda.bindings.nvrtc")


def problem(dim, value_dim, variant):
    dtype = torch.float16 if "float16" in variant.split() else torch.bfloat16
    return Problem(CARDS["h100"], dtype, dim, value_dim, frozenset([Feature.SOFTCAP] if "softcap" in variant else []))


def assert_clean(build):
    code, report = compile_kernel(build)
    assert code.startswith(b"\x7fELF")
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
    assert not re.search(r"Performance Loss|warning", report), report


@pytest.mark.parametrize("variant", ["bfloat16", "float16 softcap"])
@pytest.mark.parametrize(
    ("dim", "value_dim"), [(8, 8), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512), (576, 512)]
)
def test_forward(dim, value_dim, variant):
    assert_clean(config.forward(problem(dim, value_dim, variant)).kernel)


@pytest.mark.parametrize("variant", ["bfloat16", "float16 softcap"])
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (72, 40), (128, 128), (256, 256), (512, 512)])
def test_backward(dim, value_dim, variant):
    assert_clean(config.backward(problem(dim, value_dim, variant)).kernel)


@pytest.mark.parametrize(
    ("dim", "value_dim", "variant"), [(256, 256, "float16"), (256, 64, "bfloat16"), (192, 128, "float16 softcap")]
)
def test_slab_scores_where_registers_are_shortest(dim, value_dim, variant):
    assert_clean(config.backward(problem(dim, value_dim, variant)).kernel)


@pytest.mark.parametrize(("name", "dim"), [("prepare", 512), ("finish", 128)])
def test_small_kernels(name, dim):
    assert_clean(getattr(config.backward(problem(dim, dim, "float16")), name))
