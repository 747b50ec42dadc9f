"""Runs every GPU kernel under each tool of NVIDIA's compute-sanitizer, with torch's allocator caching off."""

import argparse
import contextlib
import functools
import os
import shutil
import subprocess
import sys
from unittest import mock

import torch

import anyattn
from anyattn._append import append
from anyattn._backends import faults
from anyattn._backends.cuda import prepare
from anyattn._backends.hopper import forward_pass, fused_pass, selected_pass, slab_pass
from anyattn._device import describe
from anyattn._features.cache import Append, Rotary
from harness.cards import standing_in_for, with_forward_on
from harness.cases import BAD_LENGTHS, CASES, SERVED, cached, many_short, selecting, with_bad_lengths
from harness.compare import run
from harness.drawing import Inputs

TOOLS = ("memcheck", "initcheck", "racecheck", "synccheck")
_NO_API_ERRORS = "--report-api-errors=no"  # the driver is asked for a kernel's parameters until it reports no more
RAGGED = CASES["gaps"].at(q_lens=(9, 0, 290), kv_lens=(140, 3, 270), heads=2, kv_heads=1)
# It has empty tiles and empty rows.
SPARSE = RAGGED.at(masks=("blocks", "predicate"), block_size=(128, 128), deterministic=True, score="table")
CHOOSING = RAGGED.at(q_lens=(2, 0, 1), kv_lens=(3, 3, 800))
WORK = {
    "hopper": [
        *(RAGGED.at(dim=dim) for dim in (128, 512, 64, 256, 72)),
        *(SPARSE.at(dim=dim) for dim in (128, 512)),
        RAGGED.at(dim=192, value_dim=128),
        CASES["plain"].at(q_lens=(590,), kv_lens=(590,), heads=2, kv_heads=1, dim=40, window=(300, 0)),
        many_short("plain", 600, 77, batch=1, dim=64),
        many_short("bool_mask_of_keys", 150, 128, batch=2, dim=72),
        CASES["everything"].at(score="table"),
        selecting(CHOOSING, 1),
        selecting(CHOOSING.at(dim=576, value_dim=512, latent=True), 0),
    ],
    "triton": [
        RAGGED,
        RAGGED.at(dim=512),
        RAGGED.at(dtype=torch.float32),
        CASES["everything"],
        SPARSE,
        CASES["paged_decode"].at(kv_lens=(1, 33, 3000)),
    ],
}
# For `mma`, by the card whose kernels the one at hand runs.
CARDS = {
    "a100": [
        RAGGED.at(dim=128),
        RAGGED.at(dim=320),
        SPARSE.at(dim=320),
        CASES["paged_decode"].at(kv_lens=(1, 33, 3000)),
        CASES["paged_decode"].at(kv_lens=(700, 2000, 9000)),
    ],
    "t4": [RAGGED.at(dim=128, dtype=torch.float16), SPARSE, RAGGED.at(dim=512, dtype=torch.float16)],
    "v100": [RAGGED.at(dim=40, dtype=torch.float16), RAGGED.at(dim=136, dtype=torch.float32)],
}
WORK["mma"] = [CASES["everything"], many_short("bias_over_batch", 19, 13, batch=256, dim=32), cached(RAGGED, 0)]
WORK["mma"] += [many_short("plain", 300, 77, batch=1, dim=40)]
WORK["mma"] += [cached(CASES["paged_decode"].at(dim=512, q_lens=(5,), kv_lens=(300,), heads=4, kv_heads=1), 0)]
# For the forward pass of `hopper` alone.
CACHES = [
    SERVED["window"].at(page_size=16),
    SERVED["ragged"].at(kv_heads=1, q_lens=(1, 1)),
    SERVED["window"].at(dim=512, page_size=16),
    SERVED["window"].at(page_size=3),
    SERVED["window"].at(dim=576, value_dim=512, latent=True),
    SERVED["ragged"].at(dim=288, value_dim=256, latent=True, page_size=1, q_lens=(1, 1)),
    cached(SERVED["window"].at(page_size=3), 0),
    cached(SERVED["window"].at(dim=256), 0),
]


def with_poisoned_sums(job, family, operands, blank, *rest, run=prepare.run):
    """initcheck misses what TMA writes. So the sums of dQ start as NaN, and a stray read shows in dq."""
    prepared = run(job, family, operands, blank, *rest)
    prepared.scratch[:blank] = 0xFF
    return prepared


def hinted(backend):
    """Lengths that the host has not seen: with an understated maximum, and then with each kind of fault."""
    q, k, v, options, *upstream = RAGGED.at(dim=512).draw("cuda")
    queries, keys = options["seqs"]._sides(q.device)
    seqs = anyattn.Sequences.from_offsets(
        queries.starts, keys.starts, q_used=queries.used, kv_used=keys.used, max_q_len=20, max_kv_len=20
    )
    run(functools.partial(anyattn.attention, backend=backend), Inputs(q, k, v, {**options, "seqs": seqs}, *upstream))
    for name in BAD_LENGTHS:
        q, k, seqs = with_bad_lengths(name, "cuda", 64)
        if backend != "hopper" or seqs._pages is None:
            with mock.patch.object(faults, "raise_any"):
                anyattn.attention(q.requires_grad_(), k, k, seqs=seqs, backend=backend).sum().backward()
            torch.cuda.synchronize()
            with contextlib.suppress(ValueError):
                faults.raise_any()


def with_few_processors(device):
    """Persistent blocks then take many tiles each, and reuse every buffer."""
    return describe(device)._replace(processors=2)


@mock.patch.object(prepare, "run", with_poisoned_sums)
@mock.patch.object(forward_pass, "describe", with_few_processors)
@mock.patch.object(fused_pass, "describe", with_few_processors)
@mock.patch.object(selected_pass, "describe", with_few_processors)
@mock.patch.object(slab_pass, "describe", with_few_processors)
def launch(backend):
    def run_all(cases, forced=backend):
        for case in cases:
            found = run(functools.partial(anyattn.attention, backend=forced), case.draw("cuda"))
            assert all(tensor.cpu().isfinite().all() for name, tensor in found.items() if name != "lse"), case
            print(f"{backend}: {case}", flush=True)

    for card in CARDS if backend == "mma" and torch.cuda.get_device_capability() == (9, 0) else ():
        with standing_in_for(card):
            run_all(CARDS[card])
    run_all(WORK[backend])
    with with_forward_on("hopper", backward="mma"):
        run_all(CACHES if backend == "hopper" else (), None)
    if backend == "hopper":
        q, k, v, options, *_ = RAGGED.at(dim=128, kv_lens=(140, 3, 800)).draw("cuda")
        assert anyattn.attention(q, k, v, **options, quantize=True).cpu().isfinite().all()
    hinted(backend)
    if backend == "mma":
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
