"""Each card's kernels against float64, on a Hopper card, which runs the instructions of all of them."""

import functools
import itertools

import pytest
import torch

import anyattn
from harness.cards import standing_in_for
from harness.cases import CASES, HEAD_DIMS, LATENT, SPLIT, random_case
from harness.compare import check, run
from harness.magnitudes import MAGNITUDES, check_magnitudes

pytestmark = pytest.mark.hopper

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
# Between them they have every instruction set, number format, team size and way to copy a tile.
BUILDS = [
    ("a100", "bfloat16", 128),
    ("t4", "bfloat16", 64),
    ("l4", "float16", 256),
    ("v100", "float16", 64),
    ("a100", "float32", 128),
    ("t4", "float16", 128),
    ("l4", "bfloat16", 512),
    ("v100", "float32", 40),
]


def has_own_kernels(case):
    return case.masks or case.bool_mask or case.bias or case.softcap or case.alibi or case.score or case.dropout


_TURNS = itertools.cycle(BUILDS)
NAMED = [
    (name, *build)
    for name, case in CASES.items()
    for build in ([next(_TURNS), next(_TURNS)] if has_own_kernels(case) else BUILDS)
]


@pytest.mark.parametrize(("name", "card", "dtype", "dim"), NAMED)
def test_named_cases(name, card, dtype, dim):
    with standing_in_for(card):
        check(CASES[name].at(dtype=DTYPES[dtype], dim=dim), "mma", "cuda")


@pytest.mark.parametrize(("card", "dtype"), [("a100", "bfloat16"), ("t4", "float16")])
@pytest.mark.parametrize(("dim", "value_dim"), [pair for pair in HEAD_DIMS if 8 <= pair[0] <= 576])
def test_head_dims(dim, value_dim, card, dtype):
    with standing_in_for(card):
        check(CASES["strides_wider"].at(dim=dim, value_dim=value_dim, dtype=DTYPES[dtype]), "mma", "cuda")


@pytest.mark.parametrize("name", SPLIT)
@pytest.mark.parametrize(("card", "dtype", "dim"), BUILDS)
def test_split_keys(name, card, dtype, dim):
    with standing_in_for(card):
        check(SPLIT[name].at(dtype=DTYPES[dtype], dim=dim), "mma", "cuda")


@pytest.mark.parametrize("card", ["a100", "h100"])
@pytest.mark.parametrize("changes", [{}, {"latent": False}, {"storage": "padded", "causal": True}, {"heads": 40}])
def test_latent_decoding(changes, card):
    with standing_in_for(card):
        check(LATENT.at(**changes), "mma", "cuda")


@pytest.mark.parametrize(("card", "dtype", "dim"), [BUILDS[2], ("t4", "float32", 512)])
@pytest.mark.parametrize("changes", [{}, {"window": (300, 0)}, {"masks": ("blocks",), "block_size": (300, 90)}])
def test_many_slabs(changes, card, dtype, dim, monkeypatch):
    monkeypatch.setenv("ANYATTN_SCRATCH_MB", "4")
    case = CASES["packed_full"].at(q_lens=(1500, 0, 130, 700), heads=4, kv_heads=2, **changes)
    with standing_in_for(card):
        check(case.at(dtype=DTYPES[dtype], dim=dim), "mma", "cuda")


@pytest.mark.parametrize("name", MAGNITUDES)
@pytest.mark.parametrize(("card", "dtype", "dim"), [BUILDS[n] for n in (1, 4, 7)])
def test_converted_formats_keep_their_range(name, card, dtype, dim):
    with standing_in_for(card):
        check_magnitudes(name, DTYPES[dtype], dim, "cuda")


@pytest.mark.parametrize(("card", "dtype", "dim"), BUILDS)
def test_repeats_give_the_same_bits(card, dtype, dim):
    case = CASES["packed"].at(q_lens=(1500, 3, 700), dtype=DTYPES[dtype], dim=dim, heads=8, deterministic=True)
    attention, inputs = functools.partial(anyattn.attention, backend="mma"), case.draw("cuda")
    with standing_in_for(card):
        first, *later = [run(attention, inputs) for _ in range(20)]
    assert all(torch.equal(first[name], each[name]) for each in later for name in first)


@pytest.mark.parametrize("kind", range(8))
def test_random_cases(kind):
    with standing_in_for(("a100", "t4", "l4", "v100")[kind % 4]):
        for seed in range(30 * kind, 30 * kind + 30):
            check(random_case(seed, alike=30, dims=(8, 16, 40, 64, 72, 96, 128, 160, 256)), "mma", "cuda")
