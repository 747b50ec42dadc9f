"""The layers that stand in for flash_attn's own, against torch's."""

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.testing import assert_close

from anyattn.compat.flash_attn import _distributed, _losses, _mha, _mlp, _norms, _patterns


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_same_step(found, right, inputs):
    upstream = torch.randn_like(right)
    assert_close(found, right)
    expected = torch.autograd.grad(right, inputs, upstream)
    assert_close(torch.autograd.grad(found, inputs, upstream), expected)


@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("cross", [False, True])
def test_mha_is_torchs(flash, cross):
    layer = _mha.MHA(16, 2, cross_attn=cross, use_flash_attn=flash).double()
    peer = torch.nn.MultiheadAttention(16, 2, batch_first=True).double()
    parts = (layer.Wq, layer.Wkv) if cross else (layer.Wqkv,)
    joined = {f"in_proj_{name}": torch.cat([getattr(part, name) for part in parts]) for name in ("weight", "bias")}
    peer.load_state_dict({**joined, **layer.out_proj.state_dict(prefix="out_proj.")})
    x, other = leaves((2, 5, 16), (2, 5, 16))
    source, keep = other if cross else x, None if flash else torch.arange(5) < torch.tensor([[5], [3]])
    right, _ = peer(x, source, source, key_padding_mask=None if flash else ~keep)
    assert_same_step(layer(x, other if cross else None, keep), right, [x, source])


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_mha_packed_or_decoding_equals_its_plain_call(kv_heads):
    (x,), options = leaves((2, 5, 32)), {"causal": True, "use_flash_attn": True, "use_alibi": True, "layer_idx": 0}
    layer = _mha.MHA(32, 4, kv_heads, **options).double()
    packed = layer(x.flatten(0, 1), cu_seqlens=torch.tensor([0, 5, 10], dtype=torch.int32), max_seqlen=5)
    assert_close(packed, layer(x).flatten(0, 1))
    layer, state = _mha.MHA(32, 4, kv_heads, rotary_emb_dim=4, **options).double(), _mha.InferenceParams(8, 2)
    prompt = layer(x[:, :4], inference_params=state)
    state.seqlen_offset = 4
    assert_close(torch.cat((prompt, layer(x[:, 4:], inference_params=state)), 1), layer(x))


def test_alibi_slopes():
    assert _mha.get_alibi_slopes(6) == [2**-power for power in (2, 4, 6, 8, 1, 3)]


def test_mlps():
    (x,) = leaves((3, 12))
    gated, fused = _mlp.GatedMlp(12, activation=functional.silu, multiple_of=5).double(), _mlp.FusedMLP(12).double()
    value, gate = gated.fc1(x).split(35, -1)
    assert_close(gated(x), gated.fc2(value * functional.silu(gate)))
    assert_close(fused(x), fused.fc2(functional.gelu(fused.fc1(x), approximate="tanh")))


def test_norms():
    x, residual, weight, bias = inputs = leaves((2, 3, 8), (2, 3, 8), (8,), (8,))
    out, total = _norms.layer_norm_fn(x, weight, bias, residual, eps=0.1, prenorm=True)
    assert_close(total, x + residual)
    assert_same_step(out, functional.layer_norm(x + residual, (8,), weight, bias, 0.1), inputs)
    unit = x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt()
    assert_close(_norms.rms_norm(x, weight, 0.1), unit * weight)
    for layer in (_norms.RMSNorm(8, 0.1, 0.5, True), _norms.DropoutAddRMSNorm(8, p=0.5, eps=0.1)):
        assert_close(layer.eval()(x), unit)
    out, mask = _norms.dropout_add_layer_norm(x, residual, weight, bias, 0.5, 0.1, return_dropout_mask=True)
    assert 0 < mask.sum() < mask.numel()
    assert_close(out, functional.layer_norm(2 * x * mask + residual, (8,), weight, bias, 0.1))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy(smoothing, inplace, monkeypatch):
    monkeypatch.setattr(_losses, "_PIECE", 20)
    (logits,), labels = leaves((5, 9)), torch.tensor([3, -100, 0, 8, 8])
    loss = _losses.CrossEntropyLoss(-100, "mean", smoothing, 0.7, 0.01, inplace)(logits.clone(), labels)
    z_loss = 0.01 * (0.7 * logits).logsumexp(1)[labels >= 0].square().mean()
    assert_same_step(loss, functional.cross_entropy(0.7 * logits, labels, label_smoothing=smoothing) + z_loss, [logits])


@pytest.mark.parametrize("name", ["all_gather", "reduce_scatter", "all_reduce"])
def test_collectives_have_gradients(name, monkeypatch):
    """Two ranks that hold the same values."""
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    for spelling in ("all_gather_single", "all_gather_into_tensor"):
        monkeypatch.setattr(dist, spelling, lambda out, x, **_: out.copy_(x.repeat(2, 1)), raising=False)
    for spelling in ("reduce_scatter_single", "reduce_scatter_tensor"):
        monkeypatch.setattr(dist, spelling, lambda out, x, **_: out.copy_(2 * x[: len(out)]), raising=False)
    monkeypatch.setattr(dist, "all_reduce", lambda x, **_: x.mul_(2))
    (x,) = leaves((4, 3))
    out = getattr(_distributed, name)(x.clone(), None)
    right, gradient = {"all_gather": (x.repeat(2, 1), 2), "reduce_scatter": (2 * x[:2], 1), "all_reduce": (2 * x, 1)}[
        name
    ]
    assert_close(out, right)
    assert_close(torch.autograd.grad(out.sum(), x)[0], torch.full_like(x, gradient))


def test_patterns_without_einops():
    x = torch.arange(24).view(2, 3, 4)
    assert_close(_patterns.rearrange(x.unsqueeze(-1), "b s ... -> (b s) ..."), x.view(6, 4, 1))
    assert_close(_patterns.rearrange(x, "c b s -> (b s) 1 c"), x.flatten(1).T[:, None])
    assert_close(_patterns.rearrange(x, "b s (h d) -> b h s d", h=2), x.view(2, 3, 2, 2).transpose(1, 2))
    assert_close(_patterns.repeat(x, "b h d -> b (h g) d", g=2), x.repeat_interleave(2, 1))
    with pytest.raises(ValueError, match="does not fit"):
        _patterns.rearrange(x, "b s (h d) -> b s h d", h=3)
