"""`masks.selected`: each query lists its own keys."""

import copy
import functools
import pickle

import pytest
import torch
from torch.testing import assert_close

import anyattn
from anyattn import Sequences, masks
from anyattn._backends import blocked
from anyattn._bench.timing import peak_memory
from harness import compare, reference
from harness.cases import CASES, LATENT, random_case, selecting

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def example(tokens=12, count=4):
    torch.manual_seed(0)
    return torch.randn(2, tokens, 2, 8, dtype=torch.float64), torch.randint(-1, tokens, (2, 2, tokens, count))


def attend(x, indices, **options):
    return anyattn.attention(x, x, x, mask=masks.selected(indices), **options)


def as_bool(indices, length):
    return (indices[..., None] == torch.arange(length)).any(3)


@pytest.mark.parametrize("first", range(0, 90, 30))
@on_each_device
def test_random_cases(device, first):
    for seed in range(first, first + 30):
        case = random_case(seed, dims=(1, 8, 40), dtypes=DTYPES, longest=50, rarity=0.25)
        compare.check(selecting(case, seed), None, device)


@pytest.mark.parametrize("n", range(2))
def test_blocks_of_few_queries(n, monkeypatch):
    monkeypatch.setenv("ANYATTN_SCRATCH_MB", "4")
    compare.check(selecting(CASES["everything"].at(dtype=torch.float64, score="table"), n))


@on_each_device
def test_latent_heads(device):
    compare.check(selecting(LATENT.at(kv_lens=(200, 70), causal=True, sinks=True, lse_grad=True), 0), None, device)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


def test_v_counts_as_latent_only_where_its_gradient_ends_in_k():
    x, indices = example()
    x, mask = x.requires_grad_() * 1, masks.selected(indices)
    watched = x[..., :4]
    watched.retain_grad()
    turned = x.view_as(x)
    turned.register_hook(torch.neg)
    for k, v, latent in (
        (x, x, True),
        (x, x[..., :4], True),
        (x, x.split(4, -1)[0], True),
        (turned, x[..., :4], False),
        (x, x[..., 4:], False),
        (x, Reversal.apply(x)[..., :4], False),
        (Reversal.apply(x), x[..., :4], False),
        (x, x.detach().requires_grad_(), False),
        (x, watched, False),
    ):
        assert anyattn._normalise.normalise(x, k, v, mask=mask).latent == latent
        found, wanted = (
            torch.autograd.grad(attend(x, k, v, mask=mask).square().sum(), x)
            for attend in (anyattn.attention, reference.attention)
        )
        assert_close(found, wanted)


def test_products_in_16_bits_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(blocked, "configure", lambda problem, stage: blocked.Config(problem.dtype, None))
    compare.check(selecting(CASES["grouped"].at(dim=24), 1))


@pytest.mark.parametrize("sizes", [(5, 0), (0, 3)])
def test_no_indices_or_no_keys(sizes):
    (keys, count), sinks = sizes, torch.tensor([1.0, 2.0])
    q, k = torch.randn(1, 3, 2, 4), torch.randn(1, keys, 2, 4)
    mask = masks.selected(torch.full((1, 1, 3, count), -1))
    out, lse = anyattn.attention(q, k, k, mask=mask, sinks=sinks, return_lse=True)
    assert not out.any() and torch.equal(lse, sinks[None, :, None].expand(1, 2, 3))
    _, tangent = torch.func.jvp(lambda x: anyattn.attention(x, k, k, mask=mask), (q,), (q,))
    assert not tangent.any()


def test_keys_that_nobody_chose_are_never_read():
    x, indices = example()
    k = x.clone().index_fill_(1, torch.tensor([0, 5]), torch.nan).requires_grad_()
    indices[(indices == 0) | (indices == 5)], indices[0, 1, 3] = -1, -1
    out = anyattn.attention(x, k, k, mask=masks.selected(indices))
    assert_close(out, reference.attention(x, x, x, mask=as_bool(indices, 12)))
    assert torch.autograd.grad(out.sum(), k)[0].isfinite().all()


def test_documents_number_their_own_keys():
    x, indices = example()
    positions = torch.stack((torch.arange(12) % 4, torch.arange(12) % 6))
    indices, starts = indices.clamp(max=3), (torch.arange(12) - positions)[:, None, :, None]
    stored = as_bool(torch.where(indices < 0, -1, indices + starts), 12)
    seqs = Sequences.from_positions(positions)
    assert_close(attend(x, indices, seqs=seqs, causal=True), reference.attention(x, x, x, mask=stored, causal=True))
    indices[0, 0, 5, 0] = 4
    with pytest.raises(ValueError, match="key 4 for query 5 of batch row 0, whose sequence has 4 keys"):
        attend(x, indices, seqs=seqs)


@pytest.mark.parametrize("keys_only", [False, True])
def test_a_padding_mask(keys_only):
    x, indices = example()
    keep, indices = torch.arange(12) >= torch.tensor([[0], [3]]), indices.clamp(max=8)
    first = torch.tensor([0, 0 if keys_only else 3]).view(2, 1, 1, 1)
    shown = as_bool(torch.where(indices < 0, -1, indices + first), 12) & keep[:, None, None]
    shown = shown if keys_only else shown & keep[:, None, :, None]
    found = attend(x, indices, seqs=Sequences.from_mask(keep, keys_only=keys_only))
    assert_close(found, reference.attention(x, x, x, mask=shown))


@on_each_device
def test_an_index_past_the_end_raises_at_the_call(device, monkeypatch):
    monkeypatch.setenv("ANYATTN_CHECK", str(int(device == "cuda")))  # or a GPU reports it later
    x, pages = torch.randn(1, 4, 1, 8, device=device), torch.tensor([[0, 0]])
    for k, seqs, index, length in (
        (x, None, 4, 4),
        (x, None, (1 << 32) + 1, 4),
        (x, Sequences.from_padding(kv_used=[2]), 2, 2),
        (x, Sequences.from_padding(kv_used=[6], pages=pages), 6, 6),
        (x[:, :0], None, 0, 0),
    ):
        mask = masks.selected(torch.tensor([-1, index, -1, -1], device=device).view(1, 1, 4, 1))
        with pytest.raises(ValueError, match=f"key {index} for query 1 of batch row 0, whose sequence has {length} "):
            anyattn.attention(x, k, k, seqs=seqs, mask=mask, causal=True)


def test_bad_arguments_are_named():
    x, indices = example()
    mask = masks.selected(indices)
    for call, message in (
        (lambda: masks.selected(indices.float()), "indices is torch.float32"),
        (lambda: masks.selected(indices[0]), "its rank must be 4"),
        (lambda: attend(x, indices[:, :, :1]), r"indices has shape \(2, 2, 1, 4\)"),
        (lambda: attend(x[:, :, :1], indices), "1 KV heads"),
        (lambda: attend(x[:1], indices), "a batch of 1"),
        (lambda: anyattn.attention(x, x, x, mask=mask | masks.band(1, 1)), "selected combines by & only"),
        (lambda: anyattn.attention(x, x, x, mask=~(mask & masks.chunks(2))), "selected combines by & only"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    tensors, spec = anyattn._call.split(anyattn._normalise.normalise(x, x, x, mask=mask))
    with pytest.raises(NotImplementedError, match="selected cannot be exported to ONNX"):
        anyattn._ops.onnx.attend(spec, tensors)


def test_the_plan_says_why_it_runs_on_blocked():
    x = torch.empty(1, 64, 2, 64, dtype=torch.bfloat16, device="meta")
    mask = masks.selected(torch.zeros(1, 1, 64, 8, dtype=torch.int32))
    assert "does not fuse" not in str(anyattn.explain(x, x, x, mask=mask & masks.chunks(8), device="h100"))
    plan = anyattn.explain(x, x, x, mask=mask, dropout=0.1, device="h100")
    assert plan.forward == plan.backward == "blocked"
    for name in ("hopper", "mma", "triton"):
        assert f"not {name}: does not fuse: selected keys with a bias, ALiBi, dropout" in str(plan)


@on_each_device
def test_deterministic_bits(device):
    inputs = selecting(CASES["deterministic"].at(dtype=torch.float32, bias="b11k"), 1).draw(device)
    first, second = (compare.run(anyattn.attention, inputs) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
    q, k, indices = torch.randn(3, 2, 4, 32), torch.randn(3, 90, 2, 32), torch.randint(90, (3, 1, 2, 70))
    indices[1, ..., 21:] = -1

    def decode(rows):
        own = k[rows].to(device)
        return anyattn.attention(q[rows].to(device), own, own, mask=masks.selected(indices[rows]), deterministic=True)

    assert torch.equal(decode(slice(3))[1:2], decode(slice(1, 2)))


def test_the_backward_pass_uses_the_indices_of_the_forward_pass():
    x, indices = example()
    (expected,) = torch.autograd.grad(attend(x.requires_grad_(), indices).sum(), x)
    out = attend(x, indices)
    indices.zero_()
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], expected)


@pytest.mark.plain_memory
@pytest.mark.parametrize("lines", [1, 2])
@pytest.mark.parametrize("dims", [(0, 0), (0, None), (None, 0)])
def test_vmap_is_a_loop(dims, lines):
    x, indices = example()
    pairs = [torch.stack((each, each.flip(2))) for each in (x, indices[:lines])]
    found = torch.func.vmap(attend, dims)(*(pair[0] if dim is None else pair for pair, dim in zip(pairs, dims)))
    each = [attend(*(pair[0 if dim is None else n] for pair, dim in zip(pairs, dims))) for n in range(2)]
    assert_close(found, torch.stack(each))


@pytest.mark.plain_memory
@pytest.mark.skipif(torch.__version__ < "2.4", reason="custom operators came with torch 2.4")
def test_compiled():
    compiled = torch.compile(functools.partial(attend, causal=True), backend="aot_eager", fullgraph=True, dynamic=True)
    x, indices = example()
    outputs = compiled(x.requires_grad_(), indices), attend(x, indices, causal=True)
    assert_close(*[(out, *torch.autograd.grad(out.sum(), x)) for out in outputs], atol=0, rtol=0)
    with pytest.raises(ValueError, match="names key 12"):
        compiled(x, indices.clamp(min=12))


@pytest.mark.plain_memory
def test_flops_follow_the_keys_chosen():
    counter = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode(display=False)
    with counter:
        attend(*example())
    assert counter.get_total_flops() == 2 * (2 * 12 * 2 * 4) * (8 + 8)


def test_copies_and_pickles():
    x, indices = example()
    mask = masks.selected(indices)
    for twin in (copy.deepcopy(mask), pickle.loads(pickle.dumps(mask))):
        assert torch.equal(anyattn.attention(x, x, x, mask=twin), attend(x, indices))


@pytest.mark.parametrize(
    "seqs",
    [None, Sequences.from_padding(q_used=[12, 9], kv_starts=[0, 2]), Sequences.from_positions(torch.arange(12) % 6)],
)
def test_picture(seqs):
    mask = masks.selected(example()[1] // 2)
    q, v = torch.zeros(2, 12, 2, 1), torch.eye(12)[None, :, None].expand(2, 12, 2, 12)
    seen = anyattn.attention(q, q, v, mask=mask, causal=True, seqs=seqs)[1, :, 1] > 0
    lines = masks.picture(mask, 12, causal=True, seqs=seqs, batch=1, head=1).splitlines()[:-3]
    assert [[cell == "#" for cell in line.split()] for line in lines] == seen.tolist()


@pytest.mark.plain_memory
def test_memory_is_linear(monkeypatch):
    """One bit for each pair of tokens would take 128 MiB, and all the chosen keys and values 32."""
    monkeypatch.setenv("ANYATTN_SCRATCH_MB", "4")

    def peak(tokens):
        x = torch.randn(1, tokens, 1, 8, requires_grad=True)
        indices = torch.randint(tokens, (1, 1, tokens, 16), dtype=torch.int32)
        return peak_memory(lambda: torch.autograd.grad(attend(x, indices, causal=True).sum(), x), x.device)

    short, long = peak(1 << 13), peak(1 << 15)
    assert long < 4 * short and long < 20 << 20
