"""k and v in float8, and `kv_scale`. The reference reads the same stored values."""

import contextlib
import functools

import pytest
import torch
import torch.fx.experimental.proxy_tensor
from torch.testing import assert_close

import anyattn
from anyattn import Sequences
from harness import compare, emulator, reference
from harness.cards import standing_in_for
from harness.cases import CASES, LATENT, SERVED, SPLIT, cached, random_case, selecting
from harness.hostile import hostile_memory

pytestmark = pytest.mark.skipif(torch.__version__ < "2.4", reason="older versions have few operations on float8")

NAMED = ("plain", "grouped", "packed_window", "padded", "decode", "paged_decode", "paged_odd_size", "paged_prefill")
NAMED += ("everything", "strides_misaligned", "strides_heads_first")


def example(dtype=torch.float32):
    torch.manual_seed(0)
    k, v = (30 * torch.randn(2, 2, 20, 2, 16)).to(torch.float8_e4m3fn)
    return torch.randn(2, 20, 4, 16, dtype=dtype), k, v, (torch.rand(2, 2) / 30, torch.rand(2) / 30)


def test_random_cases():
    for seed in range(60):
        case = cached(random_case(seed, dims=(1, 8, 40), longest=50, rarity=0.25), seed)
        compare.check(case if seed % 4 else selecting(case, seed))


@pytest.mark.parametrize("n", range(4))
@pytest.mark.parametrize("name", ["grouped", "packed_window", "paged_prefill", "everything"])
def test_scales_on_other_dtypes_have_gradients(name, n):
    compare.check(cached(CASES[name].at(dim=16, dtype=torch.float32), n).at(cache=None))


@pytest.mark.parametrize("n", range(len(NAMED)), ids=NAMED)
def test_named_cases(kernels, n):
    kernels.check(cached(CASES[NAMED[n]].at(dtype=torch.float16 if n % 3 == 2 else torch.bfloat16), n))


@pytest.mark.parametrize("name", [*SERVED, *SPLIT])
def test_a_servers_calls(kernels, name):
    kernels.check(cached({**SPLIT, **SERVED}[name], 0))


@pytest.mark.skipif(not emulator.RUNS, reason="needs g++ on Linux")
@pytest.mark.parametrize(("card", "backend"), [("h100", "hopper"), ("a100", "mma"), ("t4", "mma")])
def test_emulated(card, backend):
    with emulator.emulated(card), hostile_memory("cpu"):
        compare.check(cached(SERVED["mixed"], 0), backend)


@pytest.mark.skipif(not emulator.RUNS, reason="needs g++ on Linux")
@pytest.mark.parametrize("case", [SPLIT["ragged"].at(dim=80), LATENT], ids=["ragged", "latent"])
def test_emulated_decoding(case):
    with emulator.emulated("a100"), hostile_memory("cpu"):
        compare.check(cached(case, 0), "mma")


@pytest.mark.gpu
@pytest.mark.parametrize("card", ["a100", "t4", "v100"])
@pytest.mark.parametrize("name", ["paged_decode", "paged_prefill"])
def test_other_cards(card, name):
    with standing_in_for(card):
        compare.check(cached(CASES[name].at(dim=128), 0), "mma", "cuda")


@pytest.mark.gpu
def test_latent_heads():
    compare.check(cached(LATENT, 1), None, "cuda")


@pytest.mark.parametrize("cache", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 70])
def test_every_value_is_widened_exactly(target, rows, dtype, cache):
    """Subnormals, infinities and NaN included. Each sequence has one key, so its output is its value."""
    v = torch.arange(256, dtype=torch.uint8, device=target.device).view(-1, 1, 1, 1).repeat(1, 1, 1, target.dim)
    k, v = torch.zeros_like(v).view(getattr(torch, cache)), v.view(getattr(torch, cache))
    out = target.attention(torch.ones(256, rows, 1, target.dim, dtype=dtype, device=target.device), k, v)
    wanted = v.to(dtype).expand_as(out)
    assert_close(out[wanted.isfinite()], wanted[wanted.isfinite()], atol=0, rtol=0)
    assert not out[~wanted.isfinite()].isfinite().any()


def check_mma(case, device):
    if device == "cpu" and not emulator.RUNS:
        pytest.skip("needs g++ on Linux")
    with emulator.emulated("h100") if device == "cpu" else contextlib.nullcontext():
        compare.check(case, "mma", device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["decode", "paged_decode"])
@pytest.mark.parametrize(("dim", "queries"), [(128, 1), (128, 5), (512, 1), (512, 5), (208, 12)])
def test_the_tiles_of_decoding(device, name, dim, queries):
    case = cached(CASES[name].at(dim=dim, q_lens=(queries,), kv_lens=(300,), heads=4, kv_heads=1), 0)
    check_mma(case, device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["bias", "dropout", "window_both", "either", "large_logits"])
def test_warps_that_share_the_keys_of_a_block(device, name):
    lengths = {"q_lens": (6,), "kv_lens": (203,), "storage": "dense", "deterministic": False}
    case = cached(CASES[name].at(dim=256, heads=4, kv_heads=1, **lengths), 0)
    check_mma(case, device)


def test_queries_get_gradients():
    q, k, v, scales = example()
    found, wanted = (
        torch.autograd.grad(attend(q.requires_grad_(), k, v, kv_scale=scales, causal=True).square().sum(), q)
        for attend in (anyattn.attention, reference.attention)
    )
    assert_close(found, wanted)


def test_the_scales_of_marked_rows_go_by_row():
    q, k, v, scales = example()
    seqs = Sequences.from_positions(torch.arange(20) % 7)
    wide = k.float() * scales[0][:, None, :, None], v.float() * scales[1][:, None]
    assert_close(anyattn.attention(q, k, v, seqs=seqs, kv_scale=scales), anyattn.attention(q, *wide, seqs=seqs))


def test_autocast_leaves_the_cache_alone():
    q, k, v, scales = example()
    with torch.autocast("cpu", torch.bfloat16):
        out = anyattn.attention(q, k, v, kv_scale=scales)
    assert torch.equal(out, anyattn.attention(q.bfloat16(), k, v, kv_scale=scales))


@pytest.mark.plain_memory
@pytest.mark.parametrize("learns", [False, True])
def test_compiled_and_mapped(learns):
    q, k, v, scales = example()
    attend = functools.partial(anyattn.attention, k=k, v=v, kv_scale=(scales[0], 0.5))
    wanted = attend(q.requires_grad_(learns))
    assert_close(torch.compile(attend, backend="aot_eager", fullgraph=True)(q), wanted)
    assert_close(torch.func.vmap(attend)(torch.stack((q, q)))[1], wanted)


@pytest.mark.plain_memory
def test_a_graph_traced_without_gradients_refuses_them():
    q, k, v, _ = example()
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda q: anyattn.attention(q, k, v, kv_scale=(1, 2)))(q)
    with pytest.raises(RuntimeError, match="traced with gradients on"):
        graph(q.requires_grad_()).sum().backward()


def test_bad_arguments_are_named():
    q, k, v, _ = example()
    for operands, scales, message in (
        ((q, k, v.float()), None, "unless k and v have the same float8"),
        ((q, k, v.float().to(torch.float8_e5m2)), None, "unless k and v have the same float8"),
        ((q.to(k.dtype), k, v), None, "q has dtype torch.float8_e4m3fn"),
        ((q, k, v), 0.5, "it must be a pair"),
        ((q, k, v), (1, torch.nan), "kv_scale of v is nan"),
        ((q, k, v), (torch.ones(4), 1), r"kv_scale of k has shape \(4,\); .* \(2, 2\)"),
        ((q, k, v), (1, torch.ones(2, requires_grad=True)), "scales get none"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            anyattn.attention(*operands, kv_scale=scales)
