"""What only larger calls reach: many tiles to a block, split groups, many slabs, and races between blocks."""

import functools

import pytest
import torch

import anyattn
from harness.cases import CASES, Case
from harness.compare import check, run

pytestmark = pytest.mark.hopper

DOCUMENTS = (1300, 1, 0, 700, 129, 2000)
LARGE = [
    Case("split_group", (1500, 1500), causal=True, heads=8, kv_heads=2),
    Case("whole_group", (520,) * 8, causal=True, heads=28, kv_heads=14),
    Case("window", DOCUMENTS, storage="packed", window=(300, 0), heads=12, kv_heads=6),
    Case("full", (900,), (2100,), heads=20, kv_heads=20),
    Case("more_sequences_than_lanes", (3, 140, 0, 64) * 25, storage="gaps", causal=True, heads=4, kv_heads=2),
    Case("offset_keys", (1100,), causal=True, data="offset"),
]
VALUE_DIMS = {192: 128, 576: 512}
large = pytest.mark.parametrize("case", LARGE, ids=lambda case: case.name)


@large
@pytest.mark.parametrize("dim", [64, 128, 192, 256, 512, 576])
def test_many_tiles(case, dim):
    check(case.at(dim=dim, value_dim=VALUE_DIMS.get(dim, dim)), "hopper", "cuda")


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "paged" not in case.storage])
def test_three_panels_of_keys(name):
    """The named cases, since this kernel sums dS to centre the keys."""
    check(CASES[name].at(dim=192, value_dim=128), "hopper", "cuda")


@large
@pytest.mark.parametrize(("dim", "value_dim"), [(136, 8), (160, 96)])
def test_three_panels_in_float16(case, dim, value_dim):
    check(case.at(dim=dim, value_dim=value_dim, dtype=torch.float16), "hopper", "cuda")


@large
@pytest.mark.parametrize(("dim", "value_dim", "megabytes"), [(256, 256, 4), (328, 64, 16)])
def test_many_slabs(case, dim, value_dim, megabytes, monkeypatch):
    monkeypatch.setenv("ANYATTN_SCRATCH_MB", str(megabytes))
    check(case.at(dim=dim, value_dim=value_dim), "hopper", "cuda")


@pytest.mark.plain_memory
@pytest.mark.parametrize("dim", [64, 128, 192, 256, 512])
def test_1000_repeats_give_identical_bits(dim, monkeypatch):
    monkeypatch.setenv("ANYATTN_SCRATCH_MB", "32")
    case = Case("", DOCUMENTS, storage="packed", causal=True, heads=4, deterministic=True)
    inputs = case.at(dim=dim, value_dim=VALUE_DIMS.get(dim, dim)).draw("cuda")
    attend = functools.partial(anyattn.attention, backend="hopper")
    first = run(attend, inputs)
    operands = [tensor.requires_grad_() for tensor in inputs[:3]]
    differing = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(1000):
        out = attend(*operands, **inputs.options)
        found = (out, *torch.autograd.grad(out, operands, inputs.d_out))
        for name, tensor in zip(("out", "dq", "dk", "dv"), found):
            differing += (tensor != first[name]).any()
    assert differing == 0
