"""`masks.selected` on the kernels: on a GPU, and on the emulator with fewer cases."""

import pytest
import torch

import anyattn
from anyattn import Sequences, masks
from anyattn._backends import faults
from harness import compare, emulator, reference
from harness.cases import CASES, LATENT, Case, cached, random_case, selecting
from harness.hostile import hostile_memory

_WIDE = Case("", (3, 2), (400, 70), "packed", heads=72, kv_heads=1, dim=576, value_dim=512, causal=True)
KINDS = {
    "grouped": CASES["grouped"].at(q_lens=(5, 5), kv_lens=(300, 300)),
    "gaps": CASES["sinks_without_keys"].at(q_lens=(6, 2, 4), kv_lens=(4, 0, 250)),
    "paged": CASES["paged_odd_size"].at(kv_lens=(900, 20), heads=4),
    "masks": Case("", (6, 4), (60, 300), "padded", window=(200, 3), masks=("chunks",), bool_mask="b1qk", softcap=3.0),
    "offset_keys": Case("", (3,), (500,), data="offset", strides="heads_first"),
    "large_logits": Case("", (3,), (300,), data="logits_2500", dtype=torch.float16),
    "in_order": Case("", (2, 3), (200, 90), "packed", heads=4, deterministic=True, sinks=True),
    "narrow": Case("", (4,), (200,), dim=40, value_dim=72, strides="misaligned"),
    "latent": _WIDE.at(latent=True),
    "wide": _WIDE.at(lse_grad=True),
    "latent_pages": LATENT.at(sinks=True),
    "latent_512": _WIDE.at(dim=512, heads=128, latent=True, dtype=torch.float16),
    "grouped_128": Case("", (200,), heads=32, kv_heads=2, dim=128, causal=True),
    "grouped_256": Case("", (150,), heads=16, kv_heads=2, dim=256, causal=True),
}
EMULATED = [("hopper", name) for name in ("grouped", "gaps", "paged", "offset_keys", "latent", "wide")]
EMULATED += [("mma", "gaps"), ("mma", "masks")]
on_gpu = [pytest.param("hopper", marks=pytest.mark.hopper)]
on_gpu += [pytest.param(name, marks=pytest.mark.gpu) for name in ("mma", "triton")]
on_each_backend = pytest.mark.parametrize("backend", on_gpu)


@pytest.fixture
def emulated():
    if not emulator.RUNS:
        pytest.skip("needs g++ on Linux")
    with emulator.emulated(), hostile_memory("cpu"):
        yield


@pytest.mark.parametrize(("backend", "name"), EMULATED)
def test_emulated(emulated, backend, name):
    compare.check(selecting(KINDS[name], list(KINDS).index(name) % 2), backend)


def test_emulated_shares_of_a_list(emulated):
    compare.check(selecting(Case("", (1,), (1200,), heads=2, kv_heads=1, sinks=True), 1), "hopper")


def one_gradient_serves_latent_heads(device, backend):
    for dtype in (torch.bfloat16, torch.float16)[: 1 + (device == "cuda")]:
        q, k, _, options, d_out, _ = selecting(KINDS["latent"].at(dtype=dtype), 0).draw(device)

        def gradients(attend, dtype, q=q, k=k, d_out=d_out, options=options):
            q, k = (x.detach().to(dtype).requires_grad_() for x in (q, k))
            return torch.autograd.grad(attend(q, k, k[..., :512], backend=backend, **options), (q, k), d_out.to(dtype))

        ours, plain = gradients(anyattn.attention, dtype), gradients(reference.attention, dtype)
        for found, yardstick, exact in zip(ours, plain, gradients(reference.attention, torch.float64)):
            assert (found - exact).norm() <= 2 * (yardstick - exact).norm()


def long_lists_are_right(device, backend):
    """They span three windows of the bitmap, and each document numbers its own keys."""
    torch.manual_seed(0)
    q, k = (torch.randn(1, tokens, 1, 64, device=device).bfloat16() for tokens in (2, 300_000))
    indices = torch.tensor([[299_999, 5, 131_072, 5, -1, 131_071], [262_144, -7, 0, 1, 2, 262_144]], device=device)
    short = torch.arange(300, device=device).view(1, 1, 300, 1) % 7
    documents = Sequences.from_positions(torch.arange(300, device=device) % 100)
    for queries, keys, chosen, seqs in ((q, k, indices[None, None], None), (k[:, :300], k[:, :300], short, documents)):
        found, wanted = (
            anyattn.attention(queries, keys, keys, mask=masks.selected(chosen), seqs=seqs, backend=name)
            for name in (backend, "blocked")
        )
        torch.testing.assert_close(found, wanted, atol=0.02, rtol=0.02)


def past_the_end_is_reported(device, backend):
    x = torch.randn(2, 4, 1, 64, device=device).bfloat16()
    for index in (3, 4, (1 << 32) + 1):
        indices = torch.tensor([0, 1, 2, 3, 0, index, 0, 0], device=device).view(2, 1, 4, 1)
        seqs = Sequences.from_padding(kv_used=[4, 3])
        out = anyattn.attention(x, x, x, seqs=seqs, mask=masks.selected(indices), backend=backend)
        assert torch.equal(out[0], x[0]) and not out[1, 1].any()
        with pytest.raises(ValueError, match=r"masks.selected of an earlier call .* sequence 1, a query names a key"):
            faults.raise_any()


CHECKS = one_gradient_serves_latent_heads, long_lists_are_right, past_the_end_is_reported


@pytest.mark.parametrize("check", CHECKS)
def test_emulated_lists(emulated, check):
    check("cpu", "hopper")


@on_each_backend
@pytest.mark.parametrize("check", CHECKS)
def test_lists(backend, check):
    check("cuda", backend)


@on_each_backend
@pytest.mark.parametrize("name", KINDS)
def test_named_cases(backend, name):
    for n in range(2):
        compare.check(selecting(KINDS[name], n), backend, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(0, 60, 10))
def test_random_cases(first):
    for seed in range(first, first + 10):
        case = random_case(seed, dims=(64, 128), dtypes=(torch.bfloat16,), rarity=0.08, alike=5)
        compare.check(selecting(case, seed % 2), None, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["paged", "latent_pages"])
def test_a_float8_cache(name):
    compare.check(selecting(cached(KINDS[name], 0), 1), None, "cuda")


@on_each_backend
def test_deterministic_bits(backend, monkeypatch):
    monkeypatch.setenv("ANYATTN_SCRATCH_MB", "16")
    inputs = selecting(KINDS["grouped_128"].at(deterministic=True), 1).draw("cuda")
    first, second = (compare.run(lambda *x, **o: anyattn.attention(*x, **o, backend=backend), inputs) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@on_each_backend
@pytest.mark.plain_memory
def test_a_cuda_graph_follows_the_indices(backend):
    q, k = (torch.randn(2, tokens, heads, 64, device="cuda").bfloat16() for tokens, heads in ((1, 8), (3000, 1)))
    indices, graph = torch.randint(3000, (2, 1, 1, 600), device="cuda"), torch.cuda.CUDAGraph()

    def decode():
        return anyattn.attention(q, k, k, mask=masks.selected(indices), backend=backend)

    decode()
    with torch.cuda.graph(graph):
        out = decode()
    indices.random_(-3000, 3000)
    graph.replay()
    assert torch.equal(out, decode())


@pytest.mark.hopper
@pytest.mark.plain_memory
def test_a_step_of_128k_tokens_takes_linear_memory():
    def extra(tokens):
        q, k = (torch.randn(1, tokens, heads, 576, device="cuda").bfloat16().requires_grad_() for heads in (4, 1))
        indices = torch.randint(tokens, (1, 1, tokens, 256), device="cuda", dtype=torch.int32)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = anyattn.attention(q, k, k[..., :512], mask=masks.selected(indices), causal=True)
        assert all(x.isfinite().all() for x in torch.autograd.grad(out, (q, k), out))
        return torch.cuda.max_memory_allocated() - before

    assert extra(1 << 17) < 4.2 * extra(1 << 15)
