"""The CUDA kernels against float64, on a CPU. ANYATTN_TEST_ALL_EMULATED=1 runs every named case on every kernel."""

import os

import pytest
import torch

from anyattn._backends.hopper import slabs
from harness import emulator
from harness.cards import with_forward_on
from harness.cases import CASES, CROWD, SERVED, Case, many_short
from harness.compare import check
from harness.hostile import hostile_memory

pytestmark = pytest.mark.skipif(not emulator.RUNS, reason="needs g++ on Linux")

# These share their builds.
_PLAIN = ("packed_window", "padded_unequal", "sinks_without_keys", "deterministic", "large_logits")
_FEW = [*((name, dim) for name in _PLAIN for dim in (64, 320)), ("everything", 128), ("softcap", 128)]
_ALL = [(name, dim) for dim in (64, 128, 256, 512) for name, case in CASES.items() if "paged" not in case.storage]
SPARSE = Case("", (700, 130), storage="packed", masks=("blocks",), block_size=(128, 128), heads=4, deterministic=True)


@pytest.fixture(autouse=True)
def emulated():
    with emulator.emulated(), hostile_memory("cpu"):
        yield


@pytest.mark.parametrize(("name", "dim"), _ALL if os.environ.get("ANYATTN_TEST_ALL_EMULATED") == "1" else _FEW)
def test_named_cases(name, dim):
    check(CASES[name].at(dim=dim, dtype=torch.float16 if dim == 128 else torch.bfloat16), "hopper")


@pytest.mark.parametrize("dim", [64, 320])
@pytest.mark.parametrize(
    "changes", [{}, {"causal": True, "kv_heads": 4, "deterministic": False}, {"block_size": (300, 90)}]
)
def test_empty_tiles_and_many_slabs(changes, dim, monkeypatch):
    monkeypatch.setenv("ANYATTN_SCRATCH_MB", "4")
    check(SPARSE.at(dim=dim, **changes), "hopper")


@pytest.mark.parametrize("width", [2, 5])
def test_a_guess_of_the_masks_width_only_costs_time(width, monkeypatch):
    monkeypatch.setattr(slabs, "_likely_width", lambda term: width)
    check(SPARSE.at(dim=320, block_size=(300, 200), heads=1, kv_heads=1, q_lens=(900,)), "hopper")


def test_a_map_that_does_not_fit_has_larger_cells(monkeypatch):
    monkeypatch.setattr(emulator.cells, "_SHARE_OF_SCRATCH", 1 << 24)
    check(SPARSE.at(dim=64), "hopper")


@pytest.fixture
def served(monkeypatch, request):
    factor = getattr(request, "param", 8)  # as many tasks as a real card would get

    def split(call, tiles, height, workers, *rest, split=emulator.shares.split):
        return split(call, tiles, height, factor * workers, *rest)

    monkeypatch.setattr(emulator.shares, "split", split)
    monkeypatch.setattr("anyattn._backends.blocked.fused.takes", lambda *_: False)  # it would plan for a GPU's kernels
    with with_forward_on("hopper", backward="blocked"):
        yield


@pytest.mark.parametrize(
    ("name", "dim", "page_size"),
    [
        *(("mixed", 64, 48), ("window", 64, 8), ("empty_shares", 64, 64), ("window", 320, 64), ("window", 320, 24)),
        *(("ragged", 72, 1), ("window", 72, 7)),
    ],
)
def test_serving(name, dim, page_size, served):
    check(SERVED[name].at(dim=dim, page_size=page_size))


def test_tasks_sorted_by_size(served):
    check(CROWD)


@pytest.mark.parametrize(("name", "page_size"), [("ragged", 16), ("window", 3), ("padded_chunk", 1)])
def test_a_latent_cache(name, page_size, served):
    check(SERVED[name].at(dim=288, value_dim=256, latent=True, page_size=page_size))


def test_values_that_only_have_the_strides_of_the_keys(served):
    check(SERVED["window"].at(dim=288, value_dim=256, page_size=16, strides="like_keys"))


@pytest.mark.parametrize("values", [{"latent": True}, {"strides": "like_keys"}], ids=["latent", "only_strides_of_k"])
def test_slots_in_two_pieces(values, served):
    check(SERVED["window"].at(dim=456, value_dim=400, page_size=16, **values))


@pytest.mark.parametrize("served", [50], indirect=True)
@pytest.mark.parametrize(("keys", "dim"), [(1100, 320), (3000, 320), (8000, 72), (19000, 72)])
def test_any_number_of_shares(keys, dim, served):
    check(Case("", (1,), (keys,), heads=2, kv_heads=1, dim=dim, sinks=True))


@pytest.mark.parametrize("name", ["packed_window", "offset_keys", "deterministic"])
def test_three_panels_of_keys(name):
    check(CASES[name].at(dim=184, value_dim=72), "hopper")


@pytest.mark.parametrize(
    ("name", "keys", "dim"), [("plain", 77, 64), ("window_both", 77, 64), ("off_diagonal", 5, 80), ("grouped", 128, 40)]
)
def test_few_keys_as_one_block(name, keys, dim):
    check(many_short(name, 400, keys, batch=1, dim=dim), "hopper")


def test_one_key_more_than_a_tile_holds():
    check(many_short("plain", 100, 129, batch=1, dim=64), "hopper")


def test_queries_that_the_only_tile_of_keys_skips():
    check(SPARSE.at(q_lens=(700, 700), kv_lens=(128, 128), storage="dense", heads=2, kv_heads=1, dim=64), "hopper")


@pytest.mark.parametrize("dim", [24, 88])
def test_the_sums_of_dq_leave_out_the_padding(dim):
    check(CASES["packed_window"].at(q_lens=(300, 37), dim=dim), "hopper")


@pytest.mark.parametrize(("dim", "window"), [(40, (300, 0)), (64, (70, 9)), (128, (70, 0))])
def test_warpgroups_skip_the_blocks_that_they_do_not_see(dim, window):
    check(Case("", (590,), heads=1, kv_heads=1, dim=dim, window=window), "hopper")
