"""megatron-core's GPTModel on a CPU, against the same model with its own attention."""

import contextlib
import copy
import importlib.util
import types

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import anyattn
from anyattn.compat.megatron import CoreAttention, replace_core_attention

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core"),
    pytest.mark.filterwarnings("ignore"),  # that Apex and TransformerEngine are absent
]

LENGTH = 16
FUTURE = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    from megatron.core import parallel_state
    from megatron.core.fusions import fused_softmax
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    def outside_window(rows, columns, window):
        ones = torch.ones(rows, columns, dtype=torch.bool)
        return ~ones.triu(columns - rows - window[0]).tril(columns - rows + window[1])

    with pytest.MonkeyPatch.context() as on_cpu:
        on_cpu.setattr(torch.cuda, "current_device", lambda: "cpu")
        on_cpu.setattr(CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext())
        on_cpu.setattr(fused_softmax, "get_sliding_window_causal_mask", outside_window)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        parallel_state.initialize_model_parallel(1, 1)
        yield
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def configure(**options):
    from megatron.core.transformer import TransformerConfig

    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2, "kv_channels": 512}
    fixed = {"use_cpu_initialization": True, "hidden_dropout": 0.0, "attention_dropout": 0.0, "init_method_std": 0.2}
    return TransformerConfig(**{**sizes, **fixed, **options})


def gpt(prepare=lambda spec: spec, **options):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    torch.manual_seed(0)
    spec = prepare(get_gpt_layer_local_spec())
    return GPTModel(configure(**options), spec, 64, LENGTH, position_embedding_type="rope")


def in_slot(spec):
    spec.submodules.self_attention.submodules.core_attention = CoreAttention
    return spec


def tokens(batch):
    return torch.randint(64, (batch, LENGTH), generator=torch.Generator().manual_seed(0))


def train(model, loss_of):
    """The losses of three steps, and the last gradients."""
    losses = []
    for _ in range(3):
        model.zero_grad()
        losses.append(loss_of(model))
        losses[-1].backward()
        for parameter in model.parameters():
            parameter.data -= 0.02 * parameter.grad
    assert losses[2] < losses[0]
    return losses, {name: parameter.grad for name, parameter in model.named_parameters()}


def loss(ids, mask, **options):
    return lambda model: model(ids, None, mask, labels=ids.roll(-1, 1), **options).mean()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window_size": (3, 0), "window_attn_skip_freq": 2},
        {"window_size": (3, 0), "window_attn_skip_freq": [0, 1], "softmax_type": "off-by-one"},
        {"softmax_type": "learnable", "softmax_scale": 0.02, "apply_query_key_layer_scaling": True},
    ],
    ids=["plain", "window", "off-by-one", "learnable"],
)
def test_training_at_head_dim_512(options):
    start = copy.deepcopy(gpt(**options).state_dict())
    right = train(gpt(**options), loss(tokens(2), FUTURE))
    assert_close(train(gpt(replace_core_attention, **options), loss(tokens(2), FUTURE)), right)
    model = gpt(in_slot, **options)
    model.load_state_dict({**start, "decoder.layers.0.self_attention.core_attention._extra_state": None})
    assert_close(train(model, loss(tokens(2), None)), right)
    with anyattn.patch("megatron"):
        model = gpt(**options)
        for layer in model.decoder.layers:
            layer.self_attention.core_attention.scale_mask_softmax.forward = None
        assert_close(train(model, loss(tokens(2), None)), right)


@pytest.mark.parametrize("way", ["slot", "patch"])
@pytest.mark.parametrize("gaps", [False, True])
def test_packed_training_is_each_document_alone(way, gaps):
    from megatron.core.packed_seq_params import PackedSeqParams

    ids, options = tokens(1), {"window_size": (3, 0), "window_attn_skip_freq": 2}
    documents = [slice(0, 5), slice(8, 14)] if gaps else [slice(0, 5), slice(5, 16)]
    cu = torch.tensor([0, 5, 11 if gaps else 16], dtype=torch.int32)
    slots = torch.tensor([0, 8, 16], dtype=torch.int32) if gaps else None
    packed = PackedSeqParams("thd", cu, cu, slots, slots, 11, 11)

    def apart(model):
        parts = [(ids[:, at], FUTURE[..., at, at]) for at in documents]
        return torch.cat([model(part, None, mask, labels=part) for part, mask in parts], 1).mean()

    def together(model):
        losses = model(ids, None, None, labels=ids, packed_seq_params=packed)
        return torch.cat([losses[:, at] for at in documents], 1).mean()

    right = train(gpt(**options), apart)
    with anyattn.patch("megatron") if way == "patch" else contextlib.nullcontext():
        assert_close(train(gpt(**options) if way == "patch" else gpt(in_slot, **options), together), right)


def test_the_local_class_and_its_successors_apply_a_mask():
    document = torch.arange(LENGTH) // 6
    step = loss(tokens(2), FUTURE | (document[:, None] != document))
    right = step(gpt())
    assert not torch.isclose(right, step(gpt(in_slot)))
    assert_close(step(gpt(replace_core_attention)), right)
    with anyattn.patch("megatron"):
        assert_close(step(gpt()), right)


def core(mask_type="causal", layer_number=1, config=None, **options):
    from megatron.core.transformer.enums import AttnMaskType

    return CoreAttention(config or configure(**options), layer_number, AttnMaskType[mask_type], "self")


def rows_first(*tensors):
    return [tensor.transpose(0, 1) for tensor in tensors]


def test_mask_types_and_bias():
    from megatron.core.transformer.enums import AttnMaskType

    q, (k, v), bias = torch.randn(6, 2, 4, 8), torch.randn(2, 6, 2, 2, 8), torch.randn(1, 4, 6, 6)

    def right(q=q, **options):
        return anyattn.attention(*rows_first(q, k, v), **options).flatten(2).transpose(0, 1)

    dropped = (torch.arange(6) >= torch.tensor([[6], [4]]))[:, None, None]
    for mask in (dropped, dropped | dropped.mT):
        assert_close(core("padding")(q, k, v, mask), right(mask=~(dropped | dropped.mT)))
    assert_close(core("arbitrary")(q, k, v, bias > 0), right(mask=bias <= 0))
    assert_close(core()(q, k, v, None, attention_bias=bias), right(causal=True, bias=bias))
    assert_close(core()(q[:2], k, v, None), right(q[:2], mask=anyattn.masks.band(None, 0, align="top_left")))
    decoded = core(window_size=(2, 0))(q[-1:], k, v, None, attn_mask_type=AttnMaskType.no_mask)
    assert_close(decoded, right(causal=True, window=(2, 0))[-1:])


def test_the_largest_logit_of_each_head_is_tracked():
    module, largest = core(log_max_attention_logit=True), []
    for _ in range(2):
        q, k = torch.randn(6, 2, 4, 16) * 9, torch.randn(6, 2, 2, 16)
        module(q, k, k, None)
        scores = torch.einsum("ibhd,jbhd->hbij", q, k.repeat_interleave(2, 2)) / 4
        largest.append(scores.masked_fill(FUTURE[..., :6, :6], -torch.inf).amax((1, 2, 3)))
    assert_close(module.current_max_attn_logits, torch.maximum(*largest))


def test_dropout_is_on_by_default_and_only_in_training():
    q = torch.randn(16, 2, 4, 8)
    module = core(attention_dropout=0.1)
    assert not torch.allclose(module(q, q, q, None), core()(q, q, q, None))
    assert_close(module.eval()(q, q, q, None), core()(q, q, q, None))


@pytest.mark.parametrize("pattern", [(2, 1), ["sliding_attention", "sliding_attention", "full_attention"] * 2])
def test_gemmas_windows_in_megatron_bridge(pattern):
    config = configure()
    config.window_size, config.interleaved_attn_pattern = 1024, pattern
    assert [core("causal", n, config).window_size for n in range(1, 7)] == [(1023, 0), (1023, 0), None] * 2
    config.text_config = types.SimpleNamespace(use_bidirectional_attention="vision")
    with pytest.raises(NotImplementedError, match="use_bidirectional_attention"):
        core(config=config)


@pytest.mark.parametrize("ranks", [(0, 4, 4), (4, 0, 4), (4, 4, 0)])
def test_a_wrong_rank_is_named(ranks):
    with pytest.raises(ValueError, match="a letter for each dim"):
        core()(*(torch.ones((2,) * rank) for rank in ranks), None)


def test_sharded_checkpoints_have_the_originals_entries():
    def entries(model):
        state = model.decoder.layers[0].self_attention.sharded_state_dict(metadata={"dp_cp_group": dist.group.WORLD})
        return {name: (each.key, each.global_shape) for name, each in state.items()}

    for kind in ("vanilla", "learnable"):
        assert entries(gpt(in_slot, softmax_type=kind)) == entries(gpt(softmax_type=kind))


def test_the_helper_takes_block_specs_and_refuses_what_it_would_lose():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    block = replace_core_attention(get_gpt_decoder_block_spec(configure(), use_transformer_engine=False))
    slots = [layer.submodules.self_attention.submodules for layer in replace_core_attention(block).layer_specs]
    assert len(slots) == 2 and all(issubclass(slot.core_attention, CoreAttention) for slot in slots)
    slots[0].core_attention = type("SparseAttention", (), {})
    with pytest.raises(ValueError, match="SparseAttention"):
        replace_core_attention(block)
    with pytest.raises(ValueError, match="no core_attention slot"):
        replace_core_attention(configure())
