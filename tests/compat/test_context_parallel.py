"""The drop-ins split over real process groups give the results and gradients of one rank."""

import importlib.util
from pathlib import Path

import pytest

from harness.ranks import expect

needs_megatron = pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")
SCRIPT = str(Path(__file__).with_name("context_ranks.py"))


@pytest.mark.parametrize("kind", ["transformer_engine", "refusals", pytest.param("megatron", marks=needs_megatron)])
def test_over_gloo(kind):
    expect(f"{kind}*", SCRIPT, 4, "cpu", "gloo")


@pytest.mark.gpu
@needs_megatron
def test_over_nccl():
    expect("*", SCRIPT, 4, "cuda", "nccl")
