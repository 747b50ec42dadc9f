"""Real process groups against float64. The checks are in group.py."""

import contextlib
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch

from anyattn import parallel
from harness.ranks import expect

SCRIPT = str(Path(__file__).with_name("group.py"))
checks = runpy.run_path(SCRIPT)["checks"]


@pytest.mark.parametrize("name", checks("cpu"))
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_gloo(ranks, name):
    expect(name, SCRIPT, ranks, "cpu", "gloo")


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "backend"), [(3, "gloo"), (1, "nccl"), (2, "nccl"), (3, "nccl")])
def test_one_gpu(ranks, backend):
    expect("*", SCRIPT, ranks, "cuda", backend)


@pytest.mark.parametrize("gpu", [0, 3])
def test_ranks_are_polled_from_the_tensors_own_gpu(gpu, monkeypatch):
    entered, like = [], mock.Mock(torch.Tensor, is_cuda=True, device=torch.device("cuda", gpu))
    monkeypatch.setattr(torch.cuda, "device", lambda device: entered.append(device) or contextlib.nullcontext())
    monkeypatch.setattr(torch.distributed, "all_gather_object", lambda *_: entered.append("poll"))
    parallel._link.Link.poll(mock.Mock(ranks=2), "value", like)
    assert entered == [like.device, "poll"]


def test_without_a_group():
    q = torch.zeros(1, 4, 1, 8)
    with pytest.raises(ValueError, match="init_process_group"):
        parallel.attention(q, q, q, group=None)
