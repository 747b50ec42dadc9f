"""The drop-ins split over real gloo groups give the results and gradients of one rank."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import anyattn

needs_megatron = pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {**os.environ, "PYTHONPATH": str(Path(anyattn.__file__).parents[1]), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, Path(__file__).with_name("context_ranks.py"), folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]


@pytest.mark.parametrize("kind", ["transformer_engine", "refusals", pytest.param("megatron", marks=needs_megatron)])
def test_on_every_rank(results, kind):
    found = {name: failure for rank in results for name, failure in rank.items() if name.startswith(kind)}
    failures = {name: failure for rank in results for name, failure in rank.items() if name in found and failure}
    assert found and not failures, "\n".join(f"{name}: {failure}" for name, failure in failures.items())
