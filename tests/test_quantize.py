"""`quantize=True`: on a GPU, and on the emulator with fewer cases."""

import contextlib

import pytest
import torch

import anyattn
from anyattn import Sequences, _problem, masks
from harness import emulator, reference
from harness.cases import Case
from harness.hostile import hostile_memory

LIMIT = 0.045  # relative L2

CASES = {
    "causal": Case("", (700,), causal=True, heads=2, kv_heads=1),
    "window": Case("", (200, 1, 0, 300), (900, 600, 9, 300), "gaps", window=(600, 20), heads=1, kv_heads=1, sinks=True),
    "full": Case("", (130, 130), (600, 600), scale=-0.1, strides="heads_first"),
    "padded": Case("", (300, 70), (520, 800), "padded", causal=True, heads=1, kv_heads=1),
    "top_left": Case("", (600,), (900,), masks=("top_left",), heads=1, kv_heads=1),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def device(request, monkeypatch):
    monkeypatch.setattr(_problem, "_LARGE", 1)
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack, torch.no_grad():
        if request.param == "cpu":
            if not emulator.RUNS:
                pytest.skip("needs g++ on Linux")
            stack.enter_context(emulator.emulated())
            stack.enter_context(hostile_memory("cpu"))
        yield request.param


def normal(tokens, device, dim=64):
    return torch.randn(3, 1, tokens, 1, dim, device=device).bfloat16()


def error(q, k, v, **options):
    """Of the output. It must show that something was rounded."""
    out, lse = anyattn.attention(q, k, v, quantize=True, return_lse=True, **options)
    wanted, wanted_lse = reference.attention(q.double(), k.double(), v.double(), return_lse=True, **options)
    torch.testing.assert_close(lse.double(), wanted_lse, atol=0.05, rtol=0.01)
    assert not torch.equal(out, anyattn.attention(q, k, v, **options))
    return float((out - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dim", "dtype"), [(64, torch.bfloat16), (128, torch.float16)])
def test_named_cases(device, name, dim, dtype):
    if device == "cpu" and dim == 128 and name != "causal":
        pytest.skip("only on a GPU")
    q, k, v, options, *_ = CASES[name].at(dim=dim, dtype=dtype).draw(device)
    assert error(q, k, v, **options) < LIMIT


@pytest.mark.parametrize("causal", [False, True])
def test_keys_with_channel_offsets(device, causal):
    q, k, v = normal(600, device)
    assert error(q, k + 8 * torch.randn(64, device=device).bfloat16(), v, causal=causal) < LIMIT


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_values_of_any_size(device, size):
    q, k, v = normal(768, device)
    v[:, :256] = 0
    assert error(q[:, :128] * size**0.5, k / size**0.5, v * size) < LIMIT


def test_small_weights_beside_a_dominant_key(device):
    """As with a sink token, whose value is nothing. One scale for a whole row would round the others to zero."""
    q, k, v = normal(768, device)
    q[..., 0], k[..., 0], k[:, 767, :, 0], v[:, 512:] = 3, 0, 48, 0
    out, lse = anyattn.attention(q[:, :128], k, v, quantize=True, return_lse=True)
    wanted, wanted_lse = reference.attention(q[:, :128].double(), k.double(), v.double(), return_lse=True)
    summed = out * (lse - wanted_lse).exp().mT[..., None]  # the dominant score's own error is not the subject
    assert (summed - wanted).norm() < LIMIT * wanted.norm()


@pytest.mark.parametrize("first", [130, 300, 515])
def test_no_later_token_changes_an_earlier_output(device, first):
    x = normal(650, device)
    before = anyattn.attention(*x, causal=True, quantize=True)[:, :first]
    x[:, :, first:] = 50 * x[:, :, first:] + 100
    assert torch.equal(anyattn.attention(*x, causal=True, quantize=True)[:, :first], before)
    assert torch.equal(anyattn.attention(*x[:, :, :first], causal=True, quantize=True), before)


def test_no_sequence_changes_another(device):
    x = normal(900, device)[:, 0]
    alone = anyattn.attention(*x[:, 300:], seqs=Sequences.from_lengths([600]), quantize=True)
    x[:, :300] = torch.nan
    assert torch.equal(anyattn.attention(*x, seqs=Sequences.from_lengths([300, 600]), quantize=True)[300:], alone)


@pytest.mark.parametrize("operand", range(3))
def test_nan_is_not_hidden(device, operand):
    x = normal(256, device)
    x[operand, 0, 7, 0, 3] = torch.nan
    assert anyattn.attention(*x, quantize=True)[0, 7, 0, 3].isnan()


@pytest.mark.hopper
@pytest.mark.parametrize("dim", [64, 128])
def test_200k_keys(dim):
    q, k, v = normal(200_000, "cuda", dim)
    for values in (v, v + 1):  # a sum that is kept in too few bits stops growing
        assert error(q[:, :256], k, values, seqs=Sequences.from_padding(q_used=[256])) < LIMIT


def test_the_plan_says_why_a_call_keeps_full_precision():
    def plan(tokens=8192, dim=128, device="h100", learns=False, **options):
        x = torch.empty(1, tokens, 2, dim, dtype=torch.bfloat16, device="meta", requires_grad=learns)
        return str(anyattn.explain(x, x, x, device=device, **{"quantize": True, **options}))

    if "forward:  hopper" not in plan():
        pytest.skip("needs NVRTC 12.1")
    assert "forward_eight" in plan() and "full precision" not in plan()
    assert "forward_eight" not in plan(quantize=False) and "full precision" not in plan(quantize=False)
    for options, reason in (
        ({"tokens": 512}, "more time than it saves"),
        ({"window": (128, 0)}, "more time than it saves"),
        ({"dim": 256}, "head dims 64 and 128"),
        ({"mask": masks.chunks(64)}, "does not fuse: prefix, chunk"),
        ({"learns": True}, "a gradient is needed"),
        ({"device": "a100"}, "only hopper"),
    ):
        assert "forward_eight" not in plan(**options) and reason in plan(**options).split("in full precision")[1]


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients_are_those_of_the_unrounded_inputs(where, monkeypatch):
    monkeypatch.setattr(_problem, "_LARGE", 1)
    x = normal(300, where).requires_grad_()
    outputs = [anyattn.attention(*x, quantize=allowed, deterministic=True) for allowed in (False, True)]
    assert torch.equal(*(torch.autograd.grad(out.sum(), x)[0] for out in outputs))
    with pytest.raises(TypeError, match="quantize is 'int8'"):
        anyattn.attention(*x, quantize="int8")
