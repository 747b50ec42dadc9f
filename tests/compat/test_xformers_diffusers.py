"""diffusers' two ways to xformers, unedited. It is imported before the patch, as in a notebook, and finds none."""

import pytest
import torch
from torch.testing import assert_close

import anyattn

pytest.importorskip("diffusers")
from diffusers.models import attention_dispatch, attention_processor
from diffusers.models.transformers.transformer_flux import FluxAttention


@pytest.fixture(autouse=True)
def patched():
    torch.manual_seed(0)
    with anyattn.patch("xformers"):
        yield


def heads(calls):
    return [(call.q.shape[2], call.k.shape[2]) for call in calls]


@pytest.fixture
def switch_allowed(monkeypatch):
    """diffusers' switch insists on CUDA, where it makes one small call."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch, "randn", lambda *size, device=None, randn=torch.randn, **rest: randn(*size, **rest))


def step(function, x):
    out = function(x)
    return out, torch.autograd.grad(out.square().sum(), x)


def test_the_switch_of_a_processor(calls, switch_allowed):
    from xformers.ops import MemoryEfficientAttentionCutlassOp

    layer = attention_processor.Attention(80, 24, heads=2, dim_head=40, processor=attention_processor.AttnProcessor())
    x, text = torch.randn(2, 33, 80, requires_grad=True), torch.randn(2, 7, 24)
    padding = -10000.0 * (torch.arange(7) >= torch.tensor([7, 3])[:, None, None])
    right = step(lambda x: layer(x, text, padding), x)
    layer.set_use_memory_efficient_attention_xformers(True, MemoryEfficientAttentionCutlassOp)
    assert_close(step(lambda x: layer(x, text, padding), x), right)
    assert len(calls) == 2


def test_the_switch_of_a_dispatching_layer(calls, switch_allowed):
    layer, x = FluxAttention(32, heads=2, dim_head=16), torch.randn(2, 9, 32, requires_grad=True)
    right = step(layer, x)
    layer.set_use_memory_efficient_attention_xformers(True)
    assert_close(step(layer, x), right)
    assert heads(calls) == [(1, 1), (2, 2)]


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.arange(9) < torch.tensor([[9], [5]])}])
def test_the_backend_with_grouped_heads(calls, options):
    def attend(x, backend="xformers"):
        k, v = x[:, :, :2], x[:, :, 2:4]
        return attention_dispatch.dispatch_attention_fn(x, k, v, enable_gqa=True, backend=backend, **options)

    x = torch.randn(2, 9, 6, 8, requires_grad=True)
    with attention_dispatch.attention_backend("xformers"):  # it checks that xformers is usable
        assert_close(step(attend, x), step(lambda x: attend(x, "native"), x))
    assert heads(calls) == [(6, 2)]
