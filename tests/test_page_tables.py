"""Kernels check every page that a sequence uses, and no other entry of its table."""

import pytest
import torch

import anyattn
from anyattn import Sequences
from anyattn._backends import faults
from harness import emulator


def only_used_pages_are_checked(device, backend, sequences, used, entries):
    cache = torch.randn(3, 8, 1, 64, device=device).bfloat16()
    q, lengths = cache[:1, :1].repeat(sequences, 1, 1, 1), torch.ones(sequences, dtype=torch.int32)
    lengths[-1] = 8 * used - 3

    def attend(entry, page):
        pages = torch.zeros(sequences, used + 1, dtype=torch.int32)
        pages[-1, entry], pages[:-1, 1:] = page, -1
        seqs = Sequences.from_padding(kv_used=lengths.to(device), pages=pages.to(device))
        anyattn.attention(q, cache, cache, seqs=seqs, window=(9, 0), backend=backend).cpu()
        faults.raise_any()

    attend(used, -1)
    for entry in entries:
        with pytest.raises(ValueError, match=f"sequence {sequences - 1}, it uses a page that k does not have"):
            attend(entry, 3 if entry % 2 else -1)


@pytest.mark.skipif(not emulator.RUNS, reason="needs g++ on Linux")
def test_emulated(monkeypatch):
    monkeypatch.setattr(anyattn._features.sequences, "_is_readable", lambda *_: False)
    with emulator.emulated("a100"):
        only_used_pages_are_checked("cpu", "mma", 2, 300, (0, 31, 32, 161, 299))


@pytest.mark.gpu
@pytest.mark.parametrize("sequences", [1, 5, 5000])
@pytest.mark.parametrize("backend", ["mma", "triton", pytest.param("hopper", marks=pytest.mark.hopper)])
def test_on_a_gpu(backend, sequences):
    used = 40000 // sequences
    only_used_pages_are_checked("cuda", backend, sequences, used, (*range(0, used, used // 7 + 1), used - 1))
