"""Real process groups against float64. The checks are in group.py."""

import functools
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import anyattn
from anyattn import parallel

SCRIPT = str(Path(__file__).with_name("group.py"))
checks = runpy.run_path(SCRIPT)["checks"]


@functools.cache
def results(ranks, device, backend):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, SCRIPT, str(ranks), device, backend, folder]
        paths = [str(Path(anyattn.__file__).parents[1]), *sys.path]
        done = subprocess.run(command, env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)}, capture_output=True)
        return done, [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))]


def expect(name, *group):
    done, by_rank = results(*group)
    assert done.returncode == 0 and len(by_rank) == group[0], done.stderr.decode()[-4000:]
    for rank, found in enumerate(by_rank):
        assert found[name] is None, f"rank {rank}: {found[name]}"


@pytest.mark.parametrize("name", checks("cpu"))
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_gloo(ranks, name):
    expect(name, ranks, "cpu", "gloo")


@pytest.mark.gpu
@pytest.mark.parametrize("name", checks("cuda"))
@pytest.mark.parametrize(("ranks", "backend"), [(3, "gloo"), (1, "nccl")])
def test_one_gpu(ranks, backend, name):
    expect(name, ranks, "cuda", backend)


def test_without_a_group():
    q = torch.zeros(1, 4, 1, 8)
    with pytest.raises(ValueError, match="init_process_group"):
        parallel.attention(q, q, q, group=None)
