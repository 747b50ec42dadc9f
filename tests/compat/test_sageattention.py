"""SageAttention's calls against plain attention in float64, and the patch that supplies them."""

import importlib
import importlib.metadata
import importlib.util
import math
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

import anyattn
from anyattn.compat import _following, sageattention
from anyattn.compat._installed import Installed
from anyattn.compat.sageattention import sageattn, sageattn_varlen

DENSE = [name for name in sageattention.__all__ if name != "sageattn_varlen"]
absent = pytest.mark.skipif(Installed.find("sageattention") is not None, reason="SageAttention is installed")


def operands(kv_heads=2, q_len=5, kv_len=9):
    torch.manual_seed(0)
    return [torch.randn(2, *shape, 16) for shape in ((4, q_len), (kv_heads, kv_len), (kv_heads, kv_len))]


def plain(q, k, v, causal=False, scale=0.25, bias=0):
    """The output and LSE, with heads first."""
    k, v = (x.double().repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.double() @ k.mT * scale + bias
    scores = scores + torch.full(scores.shape[-2:], -math.inf if causal else 0).triu(1)
    return (scores.softmax(-1) @ v).float(), scores.logsumexp(-1).float()


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize(("kv_heads", "q_len", "causal"), [(4, 5, True), (2, 12, True), (1, 5, False)])
def test_layouts_groups_and_top_left_alignment(calls, name, layout, kv_heads, q_len, causal):
    qkv, function = operands(kv_heads, q_len), getattr(sageattention, name)
    given = [x.transpose(1, 2) for x in qkv] if layout == "NHD" else qkv
    out, lse = function(*given, layout, is_causal=causal, sm_scale=0.3, return_lse=True, smooth_k=False)
    assert out.is_contiguous() and torch.equal(out, function(*given, layout, is_causal=causal, scale=0.3))
    assert_close((out.transpose(1, 2) if layout == "NHD" else out, lse), plain(*qkv, causal, 0.3))
    assert [call.quantize for call in calls] == [True, True]


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize("causal", [False, True])
def test_masks_are_honoured(name, causal):
    qkv, bias, keep = operands(4), torch.randn(2, 4, 5, 9), torch.rand(2, 1, 5, 9) < 0.6
    keep[..., 0] = True
    for mask, added in ((keep, keep.log()), (bias, bias)):
        found = getattr(sageattention, name)(*qkv, attn_mask=mask, is_causal=causal, return_lse=True)
        assert_close(found, plain(*qkv, causal, bias=added))


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences(calls, causal):
    q, k, v = (x[0] for x in operands())
    offsets = torch.tensor([0, 3, 5]), torch.tensor([0, 2, 9])
    out, lse = sageattn_varlen(*(x.transpose(0, 1) for x in (q, k, v)), *offsets, 3, 7, causal, 0.3, return_lse=True)
    parts = [plain(*qkv, causal, 0.3) for qkv in zip(q.split([3, 2], 1), k.split([2, 7], 1), v.split([2, 7], 1))]
    assert_close([out.transpose(0, 1), lse], [torch.cat(each, 1) for each in zip(*parts)])
    assert calls[0].quantize


def test_gradients_and_dropout(calls):
    leaves = [x.requires_grad_() for x in operands(4)]
    outs = sageattn(*leaves, is_causal=True), plain(*leaves, True)[0]
    assert_close(*(torch.autograd.grad(out.square().sum(), leaves) for out in outs))
    sageattn(*leaves, dropout_p=0.25)
    assert [(call.quantize, call.dropout) for call in calls] == [(False, 0), (False, 0.25)]


def test_what_is_refused_or_wrong_is_named():
    q, k, v = operands()
    for error, options, message in (
        (ValueError, {"tensor_layout": "BHSD"}, "tensor_layout is 'BHSD'"),
        (ValueError, {"scale": 1, "sm_scale": 2}, "sm_scale is 2.0 and scale is 1.0"),
        (ValueError, {"k": k[0]}, "k has shape"),
        (TypeError, {"attn_mask": [True]}, "attn_mask is a list"),
        (NotImplementedError, {"window_size": (1, 1)}, "window_size"),
    ):
        with pytest.raises(error, match=message):
            sageattn(**{"q": q, "k": k, "v": v, **options})
    with pytest.raises(NotImplementedError, match="attn_mask"):
        sageattn_varlen(q[0], q[0], q[0], *[torch.tensor([0, 4])] * 2, 4, 4, attn_mask=torch.ones(4, 4))


@absent
def test_an_absent_package_is_supplied_only_if_named():
    with anyattn.patch():
        assert importlib.util.find_spec("sageattention") is None
    with anyattn.patch("sageattention"):
        package = importlib.import_module("sageattention")
        for name in sageattention.__all__:
            assert getattr(package, name) is getattr(package.core, name) is getattr(sageattention, name)
        assert importlib.metadata.version("sageattention") == package.__version__
    assert importlib.util.find_spec("sageattention") is None


VERSION_1 = """
def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, smooth_k=True, **kwargs):
    return "run by the original"
"""


@absent
@pytest.mark.parametrize("early", [False, True])
def test_an_installed_package_is_patched_by_default_in_its_own_convention(install, monkeypatch, early):
    monkeypatch.setattr(_following, "left", Counter())
    install({"sageattention/__init__.py": "from .core import sageattn", "sageattention/core.py": VERSION_1})
    if early:
        importlib.import_module("sageattention")
    qkv = operands()
    with anyattn.patch():
        patched = importlib.import_module("sageattention").sageattn
        assert_close(patched(*qkv, "HND", True, 0.3, True), plain(*qkv, True, 0.3)[0])
        assert patched(*qkv, novelty=1) == "run by the original"
    assert importlib.import_module("sageattention").sageattn(*qkv) == "run by the original"


@pytest.mark.parametrize("backend", ["sage", "sage_varlen", *(name.replace("sageattn", "_sage") for name in DENSE[1:])])
def test_diffusers_backends(calls, backend):
    dispatch = pytest.importorskip("diffusers.models.attention_dispatch")
    qkv, keep = operands(4), torch.arange(9) < torch.tensor([9, 4 if backend == "sage_varlen" else 9])[:, None]
    with anyattn.patch("sageattention"), dispatch.attention_backend(backend):
        mask = keep if backend == "sage_varlen" else None
        out = dispatch.dispatch_attention_fn(*(x.transpose(1, 2) for x in qkv), attn_mask=mask, scale=0.3)
    assert_close(out.transpose(1, 2), plain(*qkv, scale=0.3, bias=keep.log()[:, None, None])[0])
    assert [call.quantize for call in calls] == [True]


@pytest.mark.skipif(Installed.find("diffusers") is None, reason="needs diffusers")
def test_diffusers_own_version_check_passes():
    program = (
        "import anyattn; anyattn.patch('sageattention')\n"
        "from diffusers.utils import is_sageattention_version\n"
        "assert is_sageattention_version('>=', '2.1.1')"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
