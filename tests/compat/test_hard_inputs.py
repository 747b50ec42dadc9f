"""Inputs that broke other libraries, through the drop-ins."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from anyattn import Sequences, _ops
from anyattn._bench.timing import peak_memory
from anyattn.compat.flash_attn import fa3, flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from anyattn.compat.infllm import MultiStageDotProductionAttention
from anyattn.compat.megatron import CoreAttention
from anyattn.compat.sdpa import scaled_dot_product_attention, varlen_attn
from anyattn.compat.transformer_engine import DotProductAttention
from anyattn.compat.transformers import attention_forward
from anyattn.compat.xformers.ops import memory_efficient_attention
from anyattn.compat.xformers.ops.fmha import attn_bias
from harness import reference

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def core_attention(mask_type="causal", **settings):
    """It reads only plain attributes of megatron-core's objects."""
    sizes = {"num_attention_heads": 2, "tensor_model_parallel_size": 1, "context_parallel_size": 1}
    rest = {"window_size": None, "attention_dropout": 0.0, "use_cpu_initialization": True, "params_dtype": None}
    return CoreAttention(SimpleNamespace(**{**sizes, **rest, **settings}), 1, SimpleNamespace(name=mask_type))


def grouped(q, k, v):
    """`[..., heads, dim]` as xformers' groups."""
    kv_heads, size = k.shape[-2], q.shape[-2] // max(k.shape[-2], 1)
    k, v = (tensor.unsqueeze(-2).expand(*tensor.shape[:-1], size, -1) for tensor in (k, v))
    return q.unflatten(-2, (kv_heads, size)), k, v


# Each takes and gives `[batch, len, heads, dim]`, and keeps the `keys` latest keys, aligned bottom-right.


def xformers(q, k, v, keys=999):
    bias = attn_bias.LowerTriangularFromBottomRightLocalAttentionMask(keys)
    return memory_efficient_attention(*grouped(q, k, v), bias).flatten(2, 3)


def transformer_engine(q, k, v, keys=999):
    module = DotProductAttention(2, q.shape[3], qkv_format="bshd", attn_mask_type="causal_bottom_right")
    return module(q, k, v, window_size=(keys - 1, 0)).view(*q.shape[:3], v.shape[3])


def megatron(q, k, v, keys=999):
    out = core_attention("causal_bottom_right", window_size=(keys - 1, 0))(
        *(t.transpose(0, 1) for t in (q, k, v)), None
    )
    return out.transpose(0, 1).view(*q.shape[:3], v.shape[3])


def infllm(q, k, v, keys=999):
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    attention = MultiStageDotProductionAttention(q.shape, q.dtype, q.device)
    attention.append(q, k, v, sliding_window=keys, get_score=True)
    attention.append(q, k[:, :, :0], v[:, :, :0], end=True)
    return attention.get_result()[0].transpose(1, 2)


def flash_attn(q, k, v, keys=999):
    return flash_attn_func(q, k, v, causal=True, window_size=(keys - 1, -1))


def transformers(q, k, v, keys=999):
    return attention_forward(
        None, *(tensor.transpose(1, 2) for tensor in (q, k, v)), is_causal=True, sliding_window=keys
    )[0]


def sdpa(q, k, v, keys=999):
    shift = k.shape[1] - q.shape[1]
    mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).tril(shift).triu(shift + 1 - keys)
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)


DENSE = [xformers, transformer_engine, megatron, infllm, flash_attn, transformers, sdpa]
through_each = pytest.mark.parametrize("attend", DENSE)


# Each takes and gives `[tokens, heads, dim]`, with no mask inside a sequence.


def xformers_packed(q, k, v, cu_q, cu_kv):
    bias = attn_bias.BlockDiagonalMask.from_seqlens(cu_q.diff().tolist(), cu_kv.diff().tolist(), device=q.device)
    return memory_efficient_attention(*grouped(q[None], k[None], v[None]), bias)[0].flatten(1, 2)


def transformer_engine_packed(q, k, v, cu_q, cu_kv, slots=None, longest=None):
    module = DotProductAttention(2, q.shape[2], qkv_format="thd", attn_mask_type="padding")
    return module(q, k, v, None, None, cu_q, cu_kv, slots, slots, longest, longest).view(q.shape)


def megatron_packed(q, k, v, cu_q, cu_kv, slots=None, longest=None):
    packed = SimpleNamespace(qkv_format="thd", cu_seqlens_q=cu_q, cu_seqlens_kv=cu_kv)
    vars(packed).update(
        cu_seqlens_q_padded=slots, cu_seqlens_kv_padded=slots, max_seqlen_q=longest, max_seqlen_kv=longest
    )
    return core_attention()(q, k, v, None, SimpleNamespace(name="no_mask"), packed_seq_params=packed).view(q.shape)


def flash_attn_packed(q, k, v, cu_q, cu_kv):
    return flash_attn_varlen_func(q, k, v, cu_q, cu_kv, len(q), len(k))


def fa3_packed(q, k, v, cu_q, cu_kv, slots=None, longest=None):
    layout = (cu_q, cu_kv, longest, longest, None, None)
    if slots is not None:
        layout = (slots, slots, longest, longest, cu_q.diff(), cu_kv.diff())
    return fa3.flash_attn_varlen_func(q, k, v, *layout)


def sdpa_packed(q, k, v, cu_q, cu_kv):
    return varlen_attn(q, k, v, cu_q, cu_kv, len(q), len(k))


def transformers_packed(q, k, v, cu_q, cu_kv):
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
    return attention_forward(None, q, k, v, is_causal=False, cu_seq_lens_q=cu_q, cu_seq_lens_k=cu_kv)[0][0]


WITH_SLOTS = [transformer_engine_packed, megatron_packed, fa3_packed]


def draw(*shapes, device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(shape).to(device) for shape in shapes]


def offsets(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def step(function, inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*inputs)
    upstream = torch.arange(out.numel(), device=out.device).cos().to(out.dtype).view(out.shape)
    return [out, *torch.autograd.grad(out, inputs, upstream)]


def assert_right(function, right, inputs):
    """The output and gradients in float32 against those of `right` in float64."""
    exact = step(right, [tensor.double() for tensor in inputs])
    assert_close(step(function, inputs), [tensor.float() for tensor in exact])


def causal(q, k, v):
    return reference.attention(q, k, v, causal=True)


@through_each
@pytest.mark.parametrize(("dim", "value_dim"), [(1, 1), (3, 3), (72, 72), (257, 257), (576, 512)])
def test_any_head_dim_misaligned_and_beside_nan(attend, dim, value_dim):
    inputs = draw((2, 37, 4, dim), (2, 37, 2, dim), (2, 37, 2, value_dim))
    inputs = [torch.nn.functional.pad(t, (n, 2), value=torch.nan)[..., n:-2] for n, t in enumerate(inputs, 1)]
    assert_right(attend, causal, inputs)


@through_each
@pytest.mark.parametrize("empty", ["batch", "heads", "q_len", "kv_len"])
def test_empty_tensors(attend, empty):
    batch, heads, q_len, kv_len = {"batch": 2, "heads": 2, "q_len": 3, "kv_len": 4, empty: 0}.values()
    q, k = draw((batch, q_len, heads, 8), (batch, kv_len, heads, 8))
    assert_close(step(attend, (q, k, k)), [torch.zeros_like(tensor) for tensor in (q, q, k, k)])


@through_each
def test_upstream_gradient_with_no_strides(attend):
    inputs = [tensor.requires_grad_() for tensor in draw(*[(2, 32, 4, 16)] * 3)]
    assert_close(*(torch.autograd.grad(function(*inputs).sum(), inputs) for function in (attend, causal)))


@on_each_device
@through_each
@pytest.mark.parametrize("keys", [1, 4])
def test_a_window_keeps_exactly_its_keys(attend, keys, device):
    q, v = torch.zeros(1, 12, 1, 64, device=device), torch.eye(12, 64, device=device)[None, :, None]
    visible = torch.ones(12, 64, device=device).tril().triu(1 - keys)
    assert_close(attend(q, q, v, keys)[0, :, 0], visible / visible.sum(1, keepdim=True))


def test_each_api_has_its_own_causal_alignment():
    q, k, v = torch.zeros(1, 2, 1, 5), torch.zeros(1, 5, 1, 5), torch.eye(5)[None, :, None]
    top_left = [
        memory_efficient_attention(q, k, v, attn_bias.LowerTriangularMask()),
        memory_efficient_attention(q, k, v, attn_bias.BlockDiagonalCausalMask.from_seqlens([2], [5], device="cpu")),
        DotProductAttention(1, 5, qkv_format="bshd")(q, k, v),
        core_attention()(*(tensor.transpose(0, 1) for tensor in (q, k, v)), None),
        scaled_dot_product_attention(q[:, :, 0], k[:, :, 0], v[:, :, 0], is_causal=True),
    ]
    bottom_right = [attend(q, k, v) for attend in DENSE]
    assert [int(out.flatten()[:5].count_nonzero()) for out in top_left + bottom_right] == [1] * 5 + [4] * len(DENSE)


@through_each
def test_nan_in_a_query_is_not_hidden(attend):
    q, k, v = draw(*[(1, 8, 2, 8)] * 3)
    q[0, 3, 1, 0] = torch.nan
    assert torch.equal(attend(q, k, v).isnan(), q.isnan().any(-1, keepdim=True).expand_as(q))


@through_each
def test_huge_equal_logits(attend):
    q = torch.full((1, 1, 2, 64), 133120.0, dtype=torch.bfloat16)
    assert torch.equal(attend(q, q, q), q)


def test_key_scores_at_large_logits_sum_to_one_a_query():
    q, k = (tensor * 20 for tensor in draw((1, 2, 8, 16), (1, 1, 64, 16)))
    attention = MultiStageDotProductionAttention(q.shape, q.dtype, q.device)
    attention.append(q, k, k, end=True, get_score=True)
    right = (q.double() @ k.double().mT / 4).softmax(-1).sum(2)
    # A float32 LSE near 1000 is known to 6e-5, and so is each probability.
    assert_close(attention.get_result()[1][0].double(), right, rtol=3e-4, atol=1e-6)


@through_each
def test_grouped_heads_at_512_take_linear_memory(attend):
    def held(length):
        q, k = draw((1, length, 4, 512), (1, length, 1, 512))
        return peak_memory(lambda: step(lambda q, k: attend(q, k, k, 32), (q, k)), q.device)

    assert held(1024) < 2.2 * held(512)


@on_each_device
@pytest.mark.parametrize("attend", [xformers_packed, flash_attn_packed, sdpa_packed, transformers_packed, *WITH_SLOTS])
@pytest.mark.parametrize(("cu_q", "cu_kv"), [((0, 0, 5, 9), (0, 7, 12, 12)), ((0, 4, 7), (0, 4, 10))])
def test_empty_sequences_and_tokens_past_the_last(attend, cu_q, cu_kv, device):
    inputs = draw((9, 4, 64), (12, 1, 64), (12, 1, 64), device=device)
    for tensor, end in zip(inputs, (cu_q[-1], cu_kv[-1], cu_kv[-1])):
        tensor[end:] = torch.nan
    seqs, edges = Sequences.from_offsets(cu_q, cu_kv), (offsets(*cu_q, device=device), offsets(*cu_kv, device=device))
    assert_right(lambda *qkv: attend(*qkv, *edges), lambda *qkv: reference.attention(*qkv, seqs=seqs), inputs)


@on_each_device
@pytest.mark.parametrize("attend", WITH_SLOTS)
def test_nan_in_gaps_with_the_maximum_as_a_tensor(attend, device):
    inputs = draw((20, 4, 64), (20, 1, 64), (20, 1, 64), device=device)
    for tensor in inputs:
        tensor[9:12] = tensor[17:] = torch.nan
    cu, slots = offsets(0, 9, 14, device=device), offsets(0, 12, 20, device=device)
    seqs = Sequences.from_offsets([0, 12, 20], q_used=[9, 5])
    assert_right(
        lambda *qkv: attend(*qkv, cu, cu, slots, cu[1]), lambda *qkv: reference.attention(*qkv, seqs=seqs), inputs
    )


@pytest.mark.parametrize("attend", WITH_SLOTS)
@pytest.mark.parametrize(
    ("cu", "options", "words"),
    [
        (offsets(0, 8, 4), {}, "must not decrease"),
        (offsets(0, 4, 13), {}, "reaches token 13"),
        (offsets(0, 7, 12), {"slots": offsets(0, 6, 12)}, "room for 6"),
    ],
)
def test_bad_lengths_are_named(attend, cu, options, words):
    with pytest.raises(RuntimeError if attend is fa3_packed else ValueError, match=words):
        attend(*draw(*[(12, 2, 8)] * 3), cu, cu, **options)


def xformers_biased(q, k, v, bias):
    return memory_efficient_attention(q, k, v, bias.expand(len(q), q.shape[2], q.shape[1], k.shape[1]))


def transformer_engine_biased(q, k, v, bias):
    module = DotProductAttention(2, q.shape[3], qkv_format="bshd", attn_mask_type="no_mask")
    return module(q, k, v, core_attention_bias_type="post_scale_bias", core_attention_bias=bias).view(q.shape)


def megatron_biased(q, k, v, bias):
    out = core_attention("no_mask")(*(tensor.transpose(0, 1) for tensor in (q, k, v)), None, attention_bias=bias)
    return out.transpose(0, 1).view(q.shape)


def sdpa_biased(q, k, v, bias):
    return scaled_dot_product_attention(*(tensor.transpose(1, 2) for tensor in (q, k, v)), bias).transpose(1, 2)


def transformers_biased(q, k, v, bias):
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return attention_forward(None, q, k, v, is_causal=False, position_bias=bias)[0]


def biased(q, k, v, bias):
    return reference.attention(q, k, v, bias=bias)


with_each_bias = pytest.mark.parametrize(
    "attend", [xformers_biased, transformer_engine_biased, megatron_biased, sdpa_biased, transformers_biased]
)


@with_each_bias
@pytest.mark.parametrize("shape", [(1, 2, 43, 43), (3, 1, 1, 43), (1, 1, 43, 43)])
def test_an_unaligned_broadcast_bias_is_learned_under_offloading(attend, shape):
    with torch.autograd.graph.save_on_cpu():
        assert_right(attend, biased, draw(*[(3, 43, 2, 8)] * 3, shape))


@with_each_bias
@pytest.mark.parametrize("value", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_row_of_minus_infinity_is_empty_and_a_finite_one_is_not(attend, value):
    q, k, v, bias = draw(*[(1, 8, 2, 16)] * 3, (1, 2, 8, 8))
    bias[:, :, 0] = value
    assert_right(attend, biased, (q, k, v, bias))
    assert_close(attend(q, k, v, bias)[:, 0], v.mean(1) * (value > -torch.inf))


def test_rows_that_an_arbitrary_mask_hides_are_zero():
    dropped = torch.ones(1, 1, 8, 8, dtype=torch.bool)
    dropped[..., :4, :4] = False
    module = DotProductAttention(2, 8, qkv_format="bshd", attn_mask_type="arbitrary")
    assert_right(
        lambda *qkv: module(*qkv, dropped),
        lambda *qkv: reference.attention(*qkv, mask=~dropped).flatten(2),
        draw(*[(1, 8, 2, 8)] * 3),
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_drops_the_same_weights(reentrant):
    module = DotProductAttention(2, 8, attention_dropout=0.2)
    for attend in (
        module,
        lambda *qkv: memory_efficient_attention(*qkv, attn_bias.LowerTriangularMask(), 0.2),
        lambda *qkv: flash_attn_func(*qkv, 0.2, causal=True),
        lambda *qkv: scaled_dot_product_attention(*qkv, dropout_p=0.2),
    ):
        gradients = []
        for run in (attend, lambda *qkv, attend=attend: checkpoint(attend, *qkv, use_reentrant=reentrant)):
            inputs = [tensor.requires_grad_() for tensor in draw(*[(65, 65, 2, 8)] * 3)]
            run(*inputs).square().sum().backward()
            gradients.append([tensor.grad for tensor in inputs])
        assert_close(*gradients, rtol=0, atol=0)


def test_determinism_and_the_soft_cap_are_passed_on(monkeypatch):
    calls, attend = [], _ops.attend
    monkeypatch.setattr(_ops, "attend", lambda call, *rest: calls.append(call) or attend(call, *rest))
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    (q,) = draw((4, 1, 2, 8))
    DotProductAttention(2, 8, softcap=5.0)(q, q, q)
    core_attention(deterministic_mode=True, attn_logit_softcapping=5.0)(q, q, q, None)
    flash_attn_func(q, q, q, softcap=5.0, deterministic=True)
    fa3.flash_attn_func(q, q, q, softcap=5.0, deterministic=True)
    attention_forward(None, q, q, q, softcap=5.0, deterministic=True)
    assert [(call.deterministic, call.softcap) for call in calls] == [(True, 5.0)] * 5


def packed_layers(device):
    """Functions of q, k and v `[24, 2, 64]`, and the tensor that says where their second sequence starts."""
    bias = attn_bias.BlockDiagonalCausalMask.from_seqlens([12, 8], device=device)
    cu, slots = bias.q_seqinfo.seqstart, offsets(0, 12, 24, device=device)
    module = DotProductAttention(2, 64, qkv_format="thd", attn_mask_type="padding_causal")
    return cu, [
        lambda q, k, v: memory_efficient_attention(q[None], k[None], v[None], bias),
        lambda q, k, v: module(q, k, v, None, None, cu, cu, None, None, 12, 12),
        lambda q, k, v: module(q, k, v, None, None, cu, cu, slots, slots, 12, 12),
        lambda q, k, v: flash_attn_varlen_func(q, k, v, cu, cu, 12, 12, causal=True),
        lambda q, k, v: varlen_attn(q, k, v, cu, cu, 12, 12),
    ]


@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs torch 2.4")
def test_whole_graph_compilation():
    dense, core = DotProductAttention(2, 64), core_attention(window_size=(3, 0))
    local = attn_bias.LowerTriangularFromBottomRightLocalAttentionMask(4)
    inputs = [tensor.transpose(0, 1) for tensor in draw(*[(2, 24, 2, 64)] * 3)]

    def everything(q, k, v):
        outs = [dense(q, k, v), core(q, k, v, None), memory_efficient_attention(q, k, v, local)]
        outs += [attend(q, k, v, 4).contiguous() for attend in (flash_attn, transformers, sdpa)]
        return torch.cat([out.view(-1) for out in (*outs, *(layer(q[:, 0], k[:, 0], v[:, 0]) for layer in layers))])

    _, layers = packed_layers("cpu")
    assert_close(step(torch.compile(everything, fullgraph=True, backend="aot_eager"), inputs), step(everything, inputs))


@pytest.mark.gpu
@pytest.mark.plain_memory
def test_a_cuda_graph_sees_new_lengths():
    cu, layers = packed_layers("cuda")
    inputs = [tensor.half() for tensor in draw(*[(24, 2, 64)] * 3, device="cuda")]
    for layer in layers:
        cu[1] = 12
        layer(*inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = layer(*inputs)
        cu[1] = 9
        graph.replay()
        assert torch.equal(out, layer(*inputs))


@pytest.mark.gpu
@pytest.mark.plain_memory
def test_a_cuda_graph_appends_to_a_cache_that_holds_nan():
    keys, values, queries = (tensor.half() for tensor in draw(*[(2, 4, 2, 64)] * 3, device="cuda"))
    caches, lengths = keys.new_full((2, 2, 128, 2, 64), torch.nan), offsets(0, 0, device="cuda")
    q, k, v = (tensor[:, :1].clone() for tensor in (queries, keys, values))
    flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths)
        lengths += 1
    for token in range(4):
        for slot, source in ((q, queries), (k, keys), (v, values)):
            slot.copy_(source[:, token, None])
        graph.replay()
    assert_close(out.double(), causal(q.double(), keys.double(), values.double()), atol=2e-3, rtol=1e-3)
