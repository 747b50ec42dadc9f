"""Run by test_transformer_engine.py: TransformerEngine's own Python on a CPU, with a mock for its compiled half.

Its unfused backend is the reference for our class, and for its own class under the patch.
"""

import importlib.util
import itertools
import os
import sys
import types
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import anyattn
from anyattn.compat.transformer_engine import DotProductAttention


class OnCpu(torch.overrides.TorchFunctionMode):
    """Whatever asks for CUDA gets the CPU."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if keywords.get("device") == "cuda":
            keywords["device"] = "cpu"
        if (
            function == torch.Tensor.is_cuda.__get__
            and "transformer_engine/pytorch" in sys._getframe(1).f_code.co_filename
        ):
            return True
        return function(*arguments, **keywords)


def mirror(module, name, prefix=""):
    """A compiled enum that agrees with its Python twin."""
    enum = mock.MagicMock()
    twin = lambda _: getattr(sys.modules[f"transformer_engine.pytorch.{module}"], name)  # noqa: E731
    type(enum).__members__ = property(lambda self: [prefix + member.name for member in twin(self)])
    return enum


@pytest.fixture(scope="module")
def te():
    os.environ.update(NVTE_FUSED_ATTN="0", NVTE_FLASH_ATTN="0", NVTE_TORCH_COMPILE="0")
    common = sys.modules["transformer_engine.common"] = types.ModuleType("transformer_engine.common")
    common.__path__ = [importlib.util.find_spec("transformer_engine").submodule_search_locations[0] + "/common"]
    common.load_framework_extension, common.decode_cudnn_version = mock.Mock(), lambda _: (9, 0, 0)
    for name in ("transformer_engine_torch", "transformer_engine.pytorch.onnx_extensions", "einops"):
        sys.modules[name] = mock.MagicMock()
    compiled = sys.modules["transformer_engine_torch"]
    compiled.get_cudnn_version.return_value = 90000
    compiled.DType = mirror("constants", "DType")
    compiled.NVTE_Fused_Attn_Backend = mirror("cpp_extensions.fused_attn", "FusedAttnBackend", "NVTE_")
    import transformer_engine.pytorch

    transformer_engine.common = common
    transformer_engine.pytorch.cpp_extensions.get_cudnn_version = compiled.get_cudnn_version
    return transformer_engine.pytorch


@pytest.fixture(autouse=True)
def no_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(major=9, minor=0))
    with OnCpu():
        yield


def build(cls, *arguments, **keywords):
    with mock.patch("torch.cuda.is_available", return_value=True):
        return cls(*arguments, **keywords)


def padding(*lengths, size):
    return (torch.arange(size) >= torch.tensor(lengths)[:, None])[:, None, None]


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32)


TERM = torch.randn(1, 6, 5, 5, generator=torch.Generator().manual_seed(1))
CROSS = {"attention_type": "cross"}
# Constructor options, forward options, the number of keys
CALLS = [
    *(
        ({**CROSS, "attn_mask_type": name, "window_size": window, "bottom_right_diagonal": diagonal}, {}, 8)
        for name, window in [
            *itertools.product(("causal", "causal_bottom_right"), (None, (2, 0), (2, 3))),
            *itertools.product(("no_mask",), (None, (-1, 0), (1, 2))),
        ]
        for diagonal in (None, False)
    ),
    ({"window_size": (2, 0)}, {"attn_mask_type": "no_mask", "bottom_right_diagonal": False}, 8),
    ({}, {"attn_mask_type": "no_mask"}, 5),
    ({}, {"window_size": (1, 0), "softcap": 1.5}, 5),
    ({"softcap": 2.0, "softmax_scale": 1.0, "return_max_logit": True}, {}, 5),
    ({"softcap": 2.0}, {"softcap": 0.0}, 5),
    ({"attn_mask_type": "padding"}, {"attention_mask": padding(5, 3, size=5)}, 5),
    ({"attn_mask_type": "padding,causal", "return_max_logit": True}, {"attention_mask": padding(2, 4, size=5)}, 5),
    *(
        ({**CROSS, "attn_mask_type": name}, lengths, 8)
        for name in ("padding", "padding_causal", "padding_causal_bottom_right")
        for lengths in (
            {"attention_mask": (padding(5, 3, size=5), padding(6, 7, size=8))},
            {"cu_seqlens_q": offsets(0, 5, 8), "cu_seqlens_kv": offsets(0, 6, 13)},
        )
    ),
    ({"attn_mask_type": "arbitrary"}, {"attention_mask": TERM[:, :1].triu(1) > 0}, 5),
    ({"attn_mask_type": "arbitrary", "window_size": (1, 3)}, {"attention_mask": TERM.triu(1) > 0}, 5),
    ({}, {"attention_mask": TERM > 0, "attn_mask_type": "no_mask"}, 5),
    ({}, {"core_attention_bias_type": "pre_scale_bias", "core_attention_bias": TERM}, 5),
    (
        {"softcap": 2.0, "return_max_logit": True},
        {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": TERM},
        5,
    ),
    ({}, {"core_attention_bias_type": "alibi"}, 5),
    ({"attn_mask_type": "causal_bottom_right"}, {"core_attention_bias_type": "alibi"}, 8),
    ({"attn_mask_type": "no_mask"}, {"core_attention_bias_type": "alibi", "alibi_slopes": TERM[0, :, 0, 0].abs()}, 5),
    ({"softmax_type": "off-by-one"}, {}, 5),
    ({"softmax_type": "learnable", "return_max_logit": True}, {}, 5),
]


@pytest.mark.filterwarnings("ignore:window_size should be")
@pytest.mark.parametrize("layout", ["sbhd", "bshd"])
@pytest.mark.parametrize(("settings", "options", "keys"), CALLS)
def test_all_three_agree(te, settings, options, keys, layout):
    torch.manual_seed(0)
    shapes = [(5, 2, 6, 16), (keys, 2, 2, 16), (keys, 2, 2, 8)]
    inputs = [torch.randn(shape).movedim(0, int(layout == "bshd")).contiguous().requires_grad_() for shape in shapes]
    theirs = build(te.DotProductAttention, 6, (16, 8), 2, qkv_format=layout, **settings)
    ours = DotProductAttention(6, (16, 8), 2, qkv_format=layout, **settings)
    for parameter in theirs.parameters():
        parameter.data.normal_()
    ours.load_state_dict(theirs.state_dict())

    def step(module):
        found = module(*inputs, **options)
        out, *largest = found if isinstance(found, tuple) else (found,)
        assert out.is_contiguous()
        return out, largest, torch.autograd.grad(out, [*inputs, *module.parameters()], out.detach().cos())

    right = step(theirs)
    assert_close(step(ours), right)
    with anyattn.patch("transformer_engine"), mock.patch.object(type(theirs.unfused_attention), "forward", None):
        assert_close(step(theirs), right)


def test_what_anyattn_lacks_stays_with_the_original(te):
    q, k = torch.randn(5, 2, 2, 8), torch.randn(3, 2, 2, 8)
    module = build(te.DotProductAttention, 2, 8, **CROSS)
    right = module(q, k, k, core_attention_bias_type="alibi")
    with anyattn.patch("transformer_engine"):
        assert torch.equal(module(q, k, k, core_attention_bias_type="alibi"), right)
    with pytest.raises(NotImplementedError, match="alibi"):
        DotProductAttention(2, 8, **CROSS)(q, k, k, core_attention_bias_type="alibi")


def test_fp8_attention_stays_with_the_original(te, monkeypatch):
    state, q = te.quantization.FP8GlobalStateManager, torch.randn(5, 2, 2, 8)
    module = build(te.DotProductAttention, 2, 8)
    monkeypatch.setattr(te.DotProductAttention, "forward", lambda self, query_layer, key_layer, value_layer: "theirs")
    monkeypatch.setattr(state, "is_fp8_enabled", lambda: True)
    with anyattn.patch("transformer_engine"):
        monkeypatch.setattr(state, "get_fp8_recipe", lambda: types.SimpleNamespace(fp8_dpa=True))
        assert module(q, q, q) == "theirs"
        monkeypatch.setattr(state, "get_fp8_recipe", lambda: types.SimpleNamespace(fp8_dpa=False))
        assert module(q, q, q).shape == (5, 2, 16)


@pytest.mark.parametrize(("balancing", "layout"), [("DUAL_CHUNK_SWAP", "zigzag"), ("NO_LOAD_BALANCE", "contiguous")])
def test_the_originals_context_parallel_settings_are_read(te, balancing, layout):
    module, q, group = build(te.DotProductAttention, 2, 8), torch.randn(4, 1, 2, 8), mock.Mock(size=lambda: 2)
    strategy = te.constants.CPLoadBalancingStrategy[balancing]
    module.set_context_parallel_group(group, [0, 1], None, "all_gather", strategy)
    with anyattn.patch("transformer_engine"), mock.patch("anyattn.parallel.attention", return_value=q) as split:
        module(q, q, q)
    assert split.call_args.kwargs.items() >= {"group": group, "layout": layout, "strategy": "all_gather"}.items()


@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")
@pytest.mark.parametrize(("layer_number", "window"), [(1, (3, 0)), (2, None)])
def test_megatrons_subclass_is_served_at_head_dim_512(te, layer_number, window):
    from megatron.core.extensions.transformer_engine import TEDotProductAttention
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.enums import AttnMaskType

    sizes = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "num_query_groups": 1, "kv_channels": 512}
    config = TransformerConfig(**sizes, attention_dropout=0.0, window_size=(3, 0), window_attn_skip_freq=2)
    q, k, v = torch.randn(20, 2, 512), torch.randn(20, 1, 512), torch.randn(20, 1, 512)
    cu = offsets(0, 7, 20)
    packed = PackedSeqParams("thd", cu, cu, max_seqlen_q=torch.tensor(13), max_seqlen_kv=torch.tensor(13))
    right = anyattn.attention(q, k, v, causal=True, window=window, seqs=anyattn.Sequences.from_offsets(cu), scale=0.1)
    with anyattn.patch("megatron"):
        module = build(TEDotProductAttention, config, layer_number, AttnMaskType.causal, "self", softmax_scale=0.1)
        assert_close(module(q, k, v, None, AttnMaskType.causal, packed_seq_params=packed), right.flatten(1))
