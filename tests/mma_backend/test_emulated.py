"""The `mma` kernels against float64, on a CPU."""

import pytest
import torch

import anyattn
from anyattn import _problem
from harness import emulator
from harness.cases import CASES, SPLIT, many_short
from harness.compare import check
from harness.hostile import hostile_memory
from harness.magnitudes import check_magnitudes

pytestmark = pytest.mark.skipif(not emulator.RUNS, reason="needs g++ on Linux")

# These share their builds.
_PLAIN = ("packed_window", "padded_unequal", "sinks_without_keys", "large_logits")


@pytest.fixture(autouse=True)
def hostile():
    with hostile_memory("cpu"):
        yield


@pytest.mark.parametrize(
    ("card", "dtype", "dim"), [("a100", torch.bfloat16, 40), ("v100", torch.float16, 24), ("t4", torch.float32, 16)]
)
def test_each_instruction_set(card, dtype, dim):
    with emulator.emulated(card):
        for name in _PLAIN:
            check(CASES[name].at(dim=dim, dtype=dtype), "mma")
        if dtype == torch.float32:
            check_magnitudes("uneven_values", dtype, dim, "cpu")


def test_split_keys():
    with emulator.emulated("a100"):
        for case in SPLIT.values():
            check(case.at(dim=40), "mma")


def test_a_mask_over_many_slabs(monkeypatch):
    monkeypatch.setattr(emulator.mma.slab_pass.scratch, "cap", lambda device: 1 << 18)
    with emulator.emulated("l4"):
        check(CASES["blocks"].at(q_lens=(300, 130), storage="packed", block_size=(128, 128), dim=168), "mma")


def test_short_sequences_that_share_a_bias(monkeypatch):
    monkeypatch.setattr(_problem, "_MANY", 0)
    with emulator.emulated("a100"):
        check(many_short("bias_over_batch", 40, 33, batch=21, dim=16, window=(9, 2), sinks=True, lse_grad=True), "mma")


def test_a_plan_for_short_sequences_is_not_used_for_longer_ones(monkeypatch):
    """Misaligned operands are copied, so these passes have a plan and no tape."""
    monkeypatch.setattr(_problem, "_MANY", 0)
    with emulator.emulated("a100"), torch.no_grad():
        for columns in (32, 40):
            q, k, v, *_ = many_short("strides_misaligned", 12, columns, batch=2, dim=16).draw()
            wanted = anyattn.attention(q.double(), k.double(), v.double())
            assert (anyattn.attention(q, k, v, backend="mma") - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize(("rows", "columns", "kv_heads"), [(300, 77, 2), (259, 65, 1)])
def test_many_queries_stream_past_few_keys(rows, columns, kv_heads):
    case = many_short("lse_gradient", rows, columns, batch=1, dim=40, causal=False, heads=2, kv_heads=kv_heads)
    with emulator.emulated("a100"):
        check(case, "mma")
