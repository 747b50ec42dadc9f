"""The torchrun example, on loopback."""

import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import anyattn

pytest.importorskip("transformers")
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "long_sequence.py")


def losses(text):
    return [float(line.split()[-1]) for line in text.splitlines() if line.startswith("step ")]


def test_two_ranks_train_as_one_does(capsys, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path(anyattn.__file__).parents[1])}
    command = [sys.executable, *launcher, EXAMPLE, "--tokens", "101", "--steps", "6"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        runpy.run_path(EXAMPLE)["train"](101, 6, torch.device("cpu"))
    finally:
        dist.destroy_process_group()
    alone = losses(capsys.readouterr().out)
    assert len(alone) == 6 and alone[-1] < alone[0] - 0.5
    assert losses(done.stdout) == pytest.approx(alone, abs=2e-4)
