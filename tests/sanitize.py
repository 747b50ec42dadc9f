"""Runs every GPU kernel under each tool of NVIDIA's compute-sanitizer, with torch's allocator caching off."""

import argparse
import functools
import os
import shutil
import subprocess
import sys
from unittest import mock

import torch

import anyattn
from anyattn._append import append
from anyattn._backends.hopper import forward_pass, fused_pass, prepare, slab_pass
from anyattn._device import describe
from anyattn._features.cache import Append, Rotary
from harness.cases import CASES
from harness.compare import run

TOOLS = ("memcheck", "initcheck", "racecheck", "synccheck")
_NO_API_ERRORS = "--report-api-errors=no"  # the driver is asked for a kernel's parameters until it reports no more
RAGGED = CASES["gaps"].at(q_lens=(9, 0, 290), kv_lens=(140, 3, 270), heads=2, kv_heads=1)
WORK = {
    "hopper": [RAGGED.at(dim=dim) for dim in (128, 512, 64, 256)],
    "triton": [
        RAGGED,
        RAGGED.at(dim=512),
        RAGGED.at(dtype=torch.float32),
        CASES["everything"],
        CASES["paged_decode"].at(kv_lens=(1, 33, 3000)),
    ],
}


def with_poisoned_sums(call, result, upstream, config, recorder, blank, zeros, run=prepare.run):
    """initcheck misses what the copy engine writes. So the sums of dQ start as NaN, and a stray read shows in dq."""
    prepared = run(call, result, upstream, config, recorder, blank, zeros)
    if config.kernel.name == "backward":
        prepared.scratch[:blank] = 0xFF
    return prepared


def with_few_processors(device):
    """Persistent blocks then take many tiles each, and reuse every buffer."""
    return describe(device)._replace(processors=2)


@mock.patch.object(prepare, "run", with_poisoned_sums)
@mock.patch.object(forward_pass, "describe", with_few_processors)
@mock.patch.object(fused_pass, "describe", with_few_processors)
@mock.patch.object(slab_pass, "describe", with_few_processors)
def launch(backend):
    for case in WORK[backend]:
        found = run(functools.partial(anyattn.attention, backend=backend), case.draw("cuda"))
        assert all(tensor.cpu().isfinite().all() for name, tensor in found.items() if name != "lse"), case
        print(f"{backend}: {case}", flush=True)
    if backend == "triton":
        new, caches, table = (torch.ones(shape).cuda() for shape in ((1, 2, 1, 8), (2, 1, 5, 1, 8), (5, 4)))
        lengths = torch.tensor([3], dtype=torch.int32).cuda()
        append(Append(new, new, new, *caches, lengths, None, None, Rotary(table, table, True, True)))[0].cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tool", action="append", choices=TOOLS, help="default: all")
    parser.add_argument("--backend", action="append", choices=list(WORK), help="default: all that the card runs")
    parser.add_argument("--bare", action="store_true", help="only launch the kernels, as the sanitizer's child does")
    options = parser.parse_args()
    if not torch.cuda.is_available() or not (options.bare or shutil.which("compute-sanitizer")):
        parser.error("this needs a CUDA device, and the CUDA toolkit's compute-sanitizer on the PATH")
    backends = options.backend or list(WORK)[torch.cuda.get_device_capability() != (9, 0) :]
    if options.bare:
        for backend in backends:
            launch(backend)
        return 0
    child = [sys.executable, __file__, "--bare", *(f"--backend={name}" for name in backends)]
    variables, failed = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, []
    for tool in options.tool or TOOLS:
        command = [
            "compute-sanitizer",
            f"--tool={tool}",
            "--error-exitcode=1",
            "--print-limit=60",
            _NO_API_ERRORS,
            *child,
        ]
        if subprocess.run(command, env=variables).returncode:
            failed.append(tool)
    print(f"failed: {', '.join(failed)}" if failed else "clean")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
