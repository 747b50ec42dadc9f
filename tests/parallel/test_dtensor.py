"""Attention on DTensors equals attention on the whole tensors. The checks are in dtensor_ranks.py."""

from pathlib import Path

import pytest
import torch

from harness.ranks import expect


@pytest.mark.skipif(torch.__version__ < "2.5", reason="DTensor is not public")
@pytest.mark.parametrize(("device", "backend"), [("cpu", "gloo"), pytest.param("cuda", "nccl", marks=pytest.mark.gpu)])
def test_on_a_mesh_of_four_ranks(device, backend):
    expect("*", str(Path(__file__).with_name("dtensor_ranks.py")), 4, device, backend)
