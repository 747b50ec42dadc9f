"""A repeated call is checked once. Nothing that differs between two calls may be taken from the first."""

import gc
import weakref

import pytest
import torch

import anyattn
from anyattn import Sequences
from anyattn._backends import tape as replay
from anyattn.compat import _translation, sdpa
from anyattn.compat._translation import Translation, as_given, unchanged

SHAPE = (2, 6, 2, 8)


def translate(q, k, v, options, form):
    return Translation(as_given, options, unchanged)


def attend(q, k, v, **options):
    return _translation.attend(translate, q, k, v, options, None)


@pytest.fixture(autouse=True)
def checks(monkeypatch):
    seen, normalise = [], _translation.normalise
    monkeypatch.setattr(_translation, "normalise", lambda *args, **kwargs: seen.append(1) or normalise(*args, **kwargs))
    torch.manual_seed(0)
    return seen


OPTIONS = {
    "causal": lambda: {"causal": True, "scale": 0.3, "softcap": 2.0},
    "mask": lambda: {"mask": torch.rand(2, 1, 6, 6) < 0.7},
    "bias": lambda: {"bias": torch.randn(1, 2, 6, 6), "mask": None},
    "dropout": lambda: {"dropout": 0.5},
    "bias of rank 2": lambda: {"bias": torch.randn(6, 6)},
    "sinks": lambda: {"sinks": torch.randn(2)},
    "window as a list": lambda: {"window": [2, 0]},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_each_repeat_uses_its_own_tensors(name, checks):
    for step in range(3):
        inputs, options, results = [torch.randn(SHAPE, requires_grad=step > 0) for _ in "qkv"], OPTIONS[name](), []
        learned = inputs + [options[key].requires_grad_() for key in ("bias", "sinks") if key in options and step]
        for function in (attend, anyattn.attention):
            torch.manual_seed(step)
            out = function(*inputs, **options)
            results.append([out, *(torch.autograd.grad(out.square().sum(), learned) if step else ())])
        torch.testing.assert_close(*results, atol=0, rtol=0)
    if name in ("causal", "mask", "bias", "dropout"):
        assert len(checks) == 1


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"k": torch.zeros(SHAPE).double()}, "dtypes"),
        ({"v": torch.zeros(SHAPE, device="meta")}, "v is on meta"),
        ({"v": torch.zeros(2, 5, 2, 8)}, "only their last dims"),
        ({"q": torch.zeros(SHAPE).to_sparse()}, "sparse"),
        ({"window": (1.0, 0)}, "must be an integer"),
        ({"scale": True}, "scale is True"),
        ({"bias": torch.zeros(1, 1, 6, 5)}, "must broadcast"),
    ],
)
@pytest.mark.parametrize("function", [attend, anyattn.attention])
@pytest.mark.parametrize("bias", [None, torch.zeros(1, 1, 6, 6)])
def test_bad_input_raises_after_a_good_call(change, error, function, bias):
    good = dict(zip("qkv", torch.randn(3, *SHAPE)), scale=1.0, window=(1, 0), bias=bias)
    function(**good)
    with pytest.raises((TypeError, ValueError), match=error):
        function(**{**good, **change})


LEAVES = {
    "transposed": lambda out: out.transpose(1, 2),
    "merged": lambda out: out.flatten(2),
    "copied": lambda out: out.transpose(1, 2).contiguous(),
    "cut short": lambda out: out[..., :3],
    "cut at the start": lambda out: out[..., 3:],
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("first", [torch.no_grad, torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", LEAVES)
def test_a_repeat_has_the_layout_and_gradient_of_a_first_call(name, first, device):
    def translate(q, k, v, options, form):
        return Translation(as_given, options, LEAVES[name])

    for mode in (first, *[torch.no_grad, torch.inference_mode, torch.enable_grad] * 2):
        x = torch.randn(SHAPE, device=device, requires_grad=True)
        with mode():
            found, right = _translation.attend(translate, x, x, x, {}, None), LEAVES[name](anyattn.attention(x, x, x))
        torch.testing.assert_close(found, right, check_stride=True)
        assert (found.requires_grad, found.is_inference()) == (right.requires_grad, right.is_inference())
        if found.requires_grad:
            torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in (found, right)))


def test_torchs_switches_reach_a_repeat(calls):
    x = torch.randn(SHAPE)
    attend(x, x, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert [attend(x, x, x).dtype for _ in range(2)] == [torch.bfloat16] * 2
    torch.use_deterministic_algorithms(True)
    try:
        attend(x, x, x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [call.deterministic for call in calls] == [False, False, False, True]


def test_checking_mode_reads_the_lengths_at_each_call(monkeypatch):
    x, used = torch.randn(SHAPE), torch.tensor([3, 6], dtype=torch.int32)
    seqs = Sequences.from_padding(kv_used=used)
    attend(x, x, x, seqs=seqs)
    monkeypatch.setenv("ANYATTN_CHECK", "1")
    attend(x, x, x, seqs=seqs)
    used[0] = 7
    with pytest.raises(ValueError, match="has room for 6"):
        attend(x, x, x, seqs=seqs)


@pytest.mark.parametrize("lead", [(2, 2), (2,), (1, 2, 2)])
def test_no_operand_or_mask_is_kept_alive(lead):
    x, mask = torch.randn(*lead, 6, 8), torch.zeros(1, 1, 6, 6)[(0,) * (len(lead) == 1)].clone()
    sdpa.scaled_dot_product_attention(x, x, x, mask)
    references = weakref.ref(x), weakref.ref(mask)
    del x, mask
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_the_memory_of_signatures_is_bounded():
    for length in range(1, 300):
        x = torch.zeros(1, length, 1, 1)
        attend(x, x, x)
    assert 0 < replay.shelf.cache_info().currsize < 299
