"""Runs a script's checks in a real process group on loopback: `python ranks.py SCRIPT RANKS DEVICE BACKEND FOLDER`.

The script has `checks(device)`, which gives functions by name. Each rank calls them all, and writes
`{name: failure or null}` to FOLDER/RANK.json. The ranks are forked, so torch is imported once.
"""

import datetime
import fnmatch
import functools
import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import anyattn


def expect(pattern, script, ranks, device, backend):
    """The checks whose names match have passed on every rank. A group runs once, however many tests ask about it."""
    done, by_rank = _results(script, ranks, device, backend)
    assert len(by_rank) == ranks, done.stderr.decode()[:6000]
    names = fnmatch.filter(by_rank[0], pattern)
    failures = [f"{name}, rank {n}: {found[name]}" for name in names for n, found in enumerate(by_rank) if found[name]]
    assert names and not failures, "\n".join(failures[:8])


@functools.cache
def _results(script, ranks, device, backend):
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(anyattn.__file__).parents[1]), *sys.path])}
    if device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __name__, script, str(ranks), device, backend, folder]
        done = subprocess.run(command, env=variables, capture_output=True, timeout=900)
        return done, [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))]


def _run_rank(checks, rank, ranks, backend, folder):
    os.environ["NCCL_HOSTID"] = f"rank{rank}"  # NCCL lets ranks share a GPU only if it takes them for different hosts
    torch.set_num_threads(1)
    store, timeout = dist.FileStore(str(folder / "store"), ranks), datetime.timedelta(seconds=120)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    results = {}
    for name, check in checks.items():
        try:
            results[name] = check()
        except (Exception, pytest.fail.Exception):
            results[name] = traceback.format_exc()
            print(f"rank {rank}, {name}: {results[name]}", file=sys.stderr, flush=True)
    (folder / f"{rank}.json").write_text(json.dumps(results))
    deadline = time.monotonic() + 60  # NCCL's transfers run in the background, and would die with this process
    while backend == "nccl" and len(list(folder.glob("*.json"))) < ranks and time.monotonic() < deadline:
        time.sleep(0.05)
    os._exit(0)


def _main(script, ranks, device, backend, folder):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NCCL_NET="Socket")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import that asks for a GPU would spoil it for the ranks
    checks, fork = runpy.run_path(script)["checks"](device), multiprocessing.get_context("fork")
    processes = [
        fork.Process(target=_run_rank, args=(checks, rank, int(ranks), backend, Path(folder)))
        for rank in range(int(ranks))
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


if __name__ == "__main__":
    _main(*sys.argv[1:])
