"""FlashAttention's calls against a float64 oracle written from its documentation."""

import importlib
import importlib.metadata
import math
import random
from functools import partial

import numpy
import pytest
import torch

import anyattn
from anyattn.compat import flash_attn
from anyattn.compat.flash_attn import _rotary, bert_padding, cute, fa3


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


def oracle(q, k, v, causal=False, window_size=(-1, -1), softmax_scale=None, softcap=0.0, alibi_slopes=None, chunk=0):
    """One sequence, `[len, heads, dim]`. Rows with no key give zeros and -inf."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    key = torch.arange(k.shape[1])
    position = torch.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1]
    distance = position - key
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * distance.abs()
    left, right = (math.inf if edge < 0 else edge for edge in window_size)
    keep = (distance <= left) & (distance >= (0 if causal else -right))
    keep &= position // chunk == key // chunk if chunk else True
    weights = (scores.masked_fill(~keep, -1e30)).softmax(-1) * keep
    return (weights @ v).transpose(0, 1), scores.masked_fill(~keep, -math.inf).logsumexp(-1)


def randn(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def same(found, right, inputs=()):
    assert found.is_contiguous() or not inputs
    torch.testing.assert_close(found.double(), right, atol=2e-5, rtol=2e-5)
    if inputs:
        upstream = torch.randn_like(found)
        gradients = torch.autograd.grad(found, inputs, upstream), torch.autograd.grad(right, inputs, upstream.double())
        torch.testing.assert_close(*gradients, atol=5e-5, rtol=5e-5)


OPTIONS = [
    {},
    {"causal": True},
    {"window_size": (2, 1)},
    {"window_size": (3, 5), "causal": True, "softmax_scale": 1.0},
    {"window_size": (-1, 2), "softcap": 1.5},
    {"causal": True, "alibi_slopes": (0.5, 0.25, 0.1, 0.0)},
]


def made(options):
    return {name: torch.tensor(value) if name == "alibi_slopes" else value for name, value in options.items()}


@pytest.mark.parametrize("lengths", [(2, 5), (7, 4)])
@pytest.mark.parametrize("options", OPTIONS)
def test_batches(options, lengths, device):
    q, k, v = inputs = randn((2, lengths[0], 4, 16), (2, lengths[1], 2, 16), (2, lengths[1], 2, 16))
    out, lse, _ = flash_attn.flash_attn_func(q, k, v, return_attn_probs=True, **made(options))
    right, right_lse = map(torch.stack, zip(*(oracle(*row, **made(options)) for row in zip(q, k, v))))
    same(out, right, inputs)
    assert not lse.requires_grad
    same(lse, right_lse.masked_fill(right_lse.isinf(), math.inf))


@pytest.mark.parametrize("options", OPTIONS)
def test_packed_sequences(options, device):
    q, k, v = inputs = randn((9, 4, 16), (12, 1, 16), (12, 1, 16))
    packing = int32(0, 0, 5, 6, 9), int32(0, 2, 5, 12, 12), torch.tensor(5), 7
    out, lse, _ = flash_attn.flash_attn_varlen_func(q, k, v, *packing, return_attn_probs=True, **made(options))
    pieces = zip(q.split([0, 5, 1, 3]), k.split([2, 3, 7, 0]), v.split([2, 3, 7, 0]))
    right, right_lse = zip(*(oracle(*piece, **made(options)) for piece in pieces))
    same(out, torch.cat(right), inputs)
    same(lse, torch.cat(right_lse, 1).nan_to_num(neginf=math.inf))


def test_offsets_that_are_overwritten_in_place_are_read_again(device):
    (x,), offsets = randn((8, 1, 16)), int32(0, 3, 8)
    for middle in (3, 6):
        offsets[1] = middle
        right = torch.cat([oracle(piece, piece, piece)[0] for piece in (x[:middle], x[middle:])])
        same(flash_attn.flash_attn_varlen_func(x, x, x, offsets, offsets, 8, 8), right)


def test_joined_operands_and_positional_options(device):
    (qkv,) = randn((1, 6, 3, 2, 16))
    q, kv, offsets, tail = qkv[:, :, 0], qkv[:, :, 1:], int32(0, 6), (0.0, 0.3, True, (2, 0))
    for out in (
        flash_attn.flash_attn_qkvpacked_func(qkv, *tail)[0],
        flash_attn.flash_attn_kvpacked_func(q, kv, *tail)[0],
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv[0], offsets, 6, *tail),
        flash_attn.flash_attn_varlen_kvpacked_func(q[0], kv[0], offsets, offsets, 6, 6, *tail),
    ):
        same(out, oracle(*qkv[0].unbind(1), True, (2, 0), 0.3)[0], [qkv])


@pytest.mark.parametrize("call", [flash_attn.flash_attn_func, cute.flash_attn_func])
def test_dropout_drops_and_rescales(call, device):
    q, identity = torch.zeros(1, 64, 1, 64), torch.eye(64)[None, :, None]
    weights = call(q, q, identity, dropout_p=0.25)[0]
    assert 0.2 < (weights == 0).float().mean() < 0.3
    torch.testing.assert_close(weights.max(), torch.tensor(1 / 48))


def test_packed_queries_over_pages(device):
    q, k, v = (x.detach() for x in randn((5, 2, 16), (6, 3, 1, 16), (6, 3, 1, 16)))
    table = int32(4, 1, 5, 0, 3, 2).view(2, 3)
    out = flash_attn.flash_attn_varlen_func(q, k, v, int32(0, 2, 5), int32(0, 7, 11), 3, 7, block_table=table)
    keys = [[x[row.long()].flatten(0, 1)[:used] for x in (k, v)] for row, used in zip(table, (7, 4))]
    same(out, torch.cat([oracle(piece, *kv)[0] for piece, kv in zip(q.split([2, 3]), keys)]))


def rotated(x, positions, angles, interleaved):
    x, half = x.double().clone(), angles.shape[1]
    first = torch.arange(half) * (2 if interleaved else 1)
    second = first + (1 if interleaved else half)
    turned = torch.complex(x[..., first], x[..., second]) * (1j * angles[positions, None].double()).exp()
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


@pytest.mark.parametrize("rotary", [None, "interleaved", "halves"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("storage", ["rows", "one length", "chosen rows", "left padding", "pages"])
def test_a_cache_is_appended_to_and_read(storage, causal, rotary, device):
    q, k, v, old_k, old_v = (x.detach() for x in randn((2, 3, 4, 16), *[(2, 3, 2, 16)] * 2, *[(2, 9, 2, 16)] * 2))
    lengths, starts = (5, 5) if storage == "one length" else (2, 9), (1, 4) if storage == "left padding" else (0, 0)
    slots = torch.arange(36).view(3, 12)[[2, 0] if storage == "chosen rows" else [0, 1]]
    options = {"cache_seqlens": 5 if storage == "one length" else int32(*lengths), "causal": causal}
    if storage == "chosen rows":
        options["cache_batch_idx"] = int32(2, 0)
    if storage == "left padding":
        options["cache_leftpad"] = int32(*starts)
    if storage == "pages":
        options["block_table"] = torch.randperm(9)[:6].int().view(2, 3)
        slots = (options["block_table"][:, :, None] * 4 + torch.arange(4)).flatten(1)
    caches = torch.full((2, 36, 2, 16), math.nan)
    for n, (start, length) in enumerate(zip(starts, lengths)):
        caches[:, slots[n, start:length]] = torch.stack((old_k, old_v))[:, n, start:length]
    angles = torch.randn(12, 6)
    if rotary:
        options.update(rotary_cos=angles.cos(), rotary_sin=angles.sin(), rotary_interleaved=rotary == "interleaved")
    k_cache, v_cache = caches.unflatten(1, (9, 4) if storage == "pages" else (3, 12))
    out, lse = flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, return_softmax_lse=True, **options)
    for n, (start, length) in enumerate(zip(starts, lengths)):
        new, query, key = length + torch.arange(3), q[n], k[n].double()
        if rotary:
            query = rotated(query, new if causal else new[:1], angles, rotary == "interleaved")
            key = rotated(key, new, angles, rotary == "interleaved")
        same(caches[:, slots[n, new]], torch.stack((key, v[n])))
        history = torch.cat((old_k[n, start:length], key)), torch.cat((old_v[n, start:length], v[n]))
        right, right_lse = oracle(query, *history, causal)
        same(out[n], right)
        same(lse[n], right_lse)
    assert (~caches.isnan()).all(-1).all(-1).sum() == 2 * (sum(lengths) - sum(starts) + 6)


def test_a_whole_cache_with_nothing_new(device):
    q, k, v = (x.detach() for x in randn((1, 1, 2, 16), (1, 9, 1, 16), (1, 9, 1, 16)))
    for module in (flash_attn, fa3):
        out = module.flash_attn_with_kvcache(q, k, v, window_size=(3, 0))
        same(out[0], oracle(q[0], k[0], v[0], window_size=(3, 0))[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_seqlens": 7}, "room for 8"),
        ({"cache_seqlens": int32(0, 7)}, "room for 8"),
        ({"cache_seqlens": int32(0, 7), "block_table": int32(0, 1, 1, -1).view(2, 2)}, "page -1"),
        ({"cache_seqlens": int32(0, 0), "cache_batch_idx": int32(0, 2)}, "page 2"),
        ({"cache_seqlens": 0, "rotary_cos": torch.ones(8, 2)}, "rotary_sin"),
        ({"cache_seqlens": 0, "rotary_cos": torch.ones(8, 3), "rotary_sin": torch.ones(8, 3)}, "at most 2"),
        ({"cache_seqlens": 7, "block_table": int32(0, 1).view(2, 1), "cache_batch_idx": int32(0, 1)}, "both"),
        ({}, "cache_seqlens"),
        ({"cache_seqlens": int32(0)}, "batch of 2"),
        ({"cache_seqlens": torch.zeros(2)}, "integer tensor"),
        ({"cache_seqlens": 3, "rotary_cos": torch.ones(4, 2), "rotary_sin": torch.ones(4, 2)}, "need 5"),
        ({"cache_seqlens": 0, "softmax_scale": math.nan}, "scale"),
    ],
)
def test_a_bad_append_leaves_the_cache_alone(options, message):
    new, cache = torch.ones(2, 2, 1, 4), torch.zeros(2, 8, 1, 4)
    with pytest.raises(RuntimeError, match=message):
        flash_attn.flash_attn_with_kvcache(new, cache, cache, new, new, **options)
    assert not cache.any()


def test_fa3_has_its_own_order_lse_chunks_and_qv(device):
    q, k, v, qv = inputs = randn((1, 9, 2, 16), (1, 7, 1, 16), (1, 7, 1, 32), (1, 9, 2, 32))
    out, lse = fa3.flash_attn_func(q, k, v, 0.4, True, attention_chunk=3, return_attn_probs=True)
    right, right_lse = oracle(q[0], k[0], v[0], True, softmax_scale=0.4, chunk=3)
    same(out[0], right, inputs[:3])
    same(lse[0], right_lse)
    weights = ((q[0].transpose(0, 1) @ k[0, :, 0].T + qv[0].transpose(0, 1) @ v[0, :, 0].T).double() / 48**0.5).softmax(
        -1
    )
    same(fa3.flash_attn_func(q, k, v, qv=qv)[0], (weights @ v[0, :, 0].double()).transpose(0, 1), inputs)


def test_fa3_used_lengths(device):
    (x,), offsets = randn((9, 2, 16)), int32(0, 5, 9)
    out = fa3.flash_attn_varlen_func(x, x, x, offsets, offsets, 5, 5, int32(3, 4), int32(4, 2))
    right = oracle(x[:3], x[:4], x[:4])[0], torch.zeros(2, 2, 16), oracle(x[5:], x[5:7], x[5:7])[0]
    same(out, torch.cat(right), [x])


NUMBERS = {
    "tensor": torch.tensor,
    "tensor of one": lambda value: torch.tensor([value]),
    "numpy": lambda value: numpy.array(value)[()],
}


@pytest.mark.parametrize("number", NUMBERS.values(), ids=NUMBERS)
def test_every_number_may_be_a_tensor_or_numpys(number, device):
    q, k, v = (x.detach() for x in randn((1, 3, 2, 16), (1, 9, 1, 16), (1, 9, 1, 16)))
    right, _ = oracle(q[0], k[0], v[0], False, (2, 1), 0.5, 2.0)
    packed = q[0], k[0], v[0], int32(0, 3), int32(0, 9), number(3), number(9)
    for window in ((number(2), number(1)), torch.tensor([2, 1]), numpy.array([2, 1])):
        options = {"window_size": window, "softmax_scale": number(0.5), "softcap": number(2.0), "causal": number(False)}
        same(flash_attn.flash_attn_func(q, k, v, number(0.0), **options, deterministic=number(True))[0], right)
        same(flash_attn.flash_attn_varlen_func(*packed, **options), right)
        same(flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=number(9), **options)[0], right)
        same(fa3.flash_attn_func(q, k, v, attention_chunk=number(16), **options)[0], right)
        same(cute.flash_attn_func(q, k, v, **options)[0][0], right)


@pytest.mark.parametrize("module", [flash_attn, fa3])
@pytest.mark.parametrize("appends", [False, True])
@pytest.mark.parametrize("rows", [None, (0, -1)])
def test_a_row_of_length_minus_one_only_pads_the_batch(module, appends, rows, device):
    q, new, k, v = (x.detach() for x in randn((2, 1, 2, 16), (2, 1, 1, 16), *[(2, 6, 1, 16)] * 2))
    before, options = k.clone(), {"cache_seqlens": int32(3, -1), "cache_batch_idx": rows and int32(*rows)}
    if appends:
        options.update(k=new, v=new, rotary_cos=torch.ones(6, 8), rotary_sin=torch.zeros(6, 8))
        before[0, 3] = new[0, 0]
    for _ in range(2):  # a GPU reports bad lengths at the next call
        out = module.flash_attn_with_kvcache(q, k, v, **options)
        same(out[0], oracle(q[0], k[0, : 3 + appends], v[0, : 3 + appends])[0])
        assert not out[1].any() and torch.equal(k, before)


@pytest.mark.parametrize("seed", range(24))
def test_fa3s_cache_arguments_in_any_combination(seed, device):
    """Packed queries and new tokens, `qv`, pages, chosen rows, left padding and rotary positions."""
    packs_q, packs_new, latent, paged, chosen, padded, causal = random.Random(seed).choices((False, True), k=7)
    q_lens, new_lens = (2, 3) if packs_q else (2, 2), (3, 1) if packs_new else (2, 2)
    lengths, starts, turns, rows = (4, 7), (1, 5) if padded else (0, 0), (6, 0), (2, 0) if chosen else (0, 1)
    (q, qv), (k, v) = torch.randn(2, sum(q_lens), 2, 16), torch.randn(2, sum(new_lens), 1, 16)
    caches, angles, table = torch.randn(2, 36, 1, 16), torch.randn(9, 4), torch.randperm(9).int().view(3, 3)
    slots = (table[:, :, None] * 4 + torch.arange(4)).flatten(1) if paged else torch.arange(36).view(3, 12)
    expected, right = caches.double(), []
    for n, (own_q, own_qv, key, value) in enumerate(
        zip(q.split(q_lens), qv.split(q_lens), k.split(new_lens), v.split(new_lens))
    ):
        own, end = slots[rows[n]], lengths[n] + new_lens[n]
        key = rotated(key, turns[n] + torch.arange(len(key)), angles, True)
        own_q = rotated(own_q, turns[n] + torch.arange(len(own_q)) * causal, angles, True)
        expected[:, own[lengths[n] : end]] = torch.stack((key, value))
        keys, values = expected[:, own[starts[n] : end]]
        if latent:
            own_q, keys = torch.cat((own_q, own_qv), -1), torch.cat((keys, values), -1)
        right.append(oracle(own_q, keys, values, causal)[0])
    q, qv = (x if packs_q else x.unflatten(0, (2, 2)) for x in (q, qv))
    out = fa3.flash_attn_with_kvcache(
        q,
        *caches.unflatten(1, (9, 4) if paged else (3, 12)),
        *(x if packs_new else x.unflatten(0, (2, 2)) for x in (k, v)),
        qv if latent else None,
        angles.cos(),
        angles.sin(),
        cache_seqlens=int32(*lengths),
        cache_batch_idx=int32(*rows) if chosen else None,
        cache_leftpad=int32(*starts) if padded else None,
        page_table=table[: 3 if chosen else 2] if paged else None,
        cu_seqlens_q=int32(0, 2, 5) if packs_q else None,
        cu_seqlens_k_new=int32(0, 3, 4) if packs_new else None,
        max_seqlen_q=3 if packs_q else None,
        rotary_seqlens=int32(*turns),
        causal=causal,
        scheduler_metadata=fa3.get_scheduler_metadata(2, 3, 12, 2, 1, 16, int32(*lengths), causal=causal),
    )
    same(caches, expected)
    same(out.flatten(0, -3), torch.cat(right))


@pytest.mark.parametrize("keys_first", [False, True])
def test_a_latent_cache_is_not_copied(keys_first, calls, device):
    q, qv, cache = (x.detach() for x in randn((1, 1, 2, 16), (1, 1, 2, 32), (1, 9, 1, 48)))
    k, v = cache.split([16, 32], -1) if keys_first else cache.split([32, 16], -1)[::-1]
    right, _ = oracle(torch.cat((q, qv), -1)[0], torch.cat((k, v), -1)[0], v[0])
    same(fa3.flash_attn_with_kvcache(q, k, v, qv=qv)[0], right)
    assert calls[0].k.data_ptr() == cache.data_ptr()


def test_fa3s_joined_operand(device):
    (qkv,) = randn((1, 6, 6, 16))
    same(fa3.flash_attn_qkvpacked_func(qkv.unflatten(2, (3, 2)))[0], oracle(*qkv[0].chunk(3, 1))[0], [qkv])
    out = fa3.flash_attn_qkvpacked_func(qkv, 0.3, True, num_heads_q=4)
    same(out[0], oracle(*qkv[0].split([4, 1, 1], 1), True, softmax_scale=0.3)[0], [qkv])


@pytest.mark.parametrize("module", [fa3, cute])
def test_the_stages_of_fa3_and_fa4_combine_and_give_gradients(module, device):
    q, k, v = inputs = randn((1, 5, 2, 16), (1, 8, 1, 16), (1, 8, 1, 16))
    (right, right_lse), d_out = oracle(q[0], k[0], v[0]), torch.randn(1, 5, 2, 16)
    parts = list(zip(k.chunk(2, 1), v.chunk(2, 1)))
    forward = fa3._flash_attn_forward if module is fa3 else partial(cute._flash_attn_fwd, return_lse=True)
    outs, lses = zip(*(forward(q, *part)[:2] for part in parts))
    out, lse = module.flash_attn_combine(torch.stack(outs), torch.stack(lses).mT)
    same(out[0], right)
    same(lse[0].T, right_lse)
    shares = [{"dq": torch.empty_like(q), "dk": torch.empty_like(x), "dv": torch.empty_like(x)} for x, _ in parts]
    for part, share in zip(parts, shares):
        if module is fa3:
            fa3._flash_attn_backward(d_out, q, *part, out, lse.mT, **share)
        else:
            cute._flash_attn_bwd(q, *part, out, d_out, lse.mT, **share)
    dq, dk, dv = zip(*(share.values() for share in shares))
    found = sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)
    torch.testing.assert_close(found, torch.autograd.grad(right, inputs, d_out[0].double()), atol=5e-5, rtol=5e-5)


def test_fa4_gives_a_pair_and_takes_sinks_and_any_layout(device):
    q, k, v, sinks = inputs = randn((2, 3, 2, 16), (9, 1, 16), (9, 1, 16), (2,))
    out, lse = cute.flash_attn_varlen_func(q, k, v, cu_seqlens_k=int32(0, 4, 9), causal=True, learnable_sink=sinks)
    plain, plain_lse = map(torch.stack, zip(*(oracle(*row, True) for row in zip(q, k.split([4, 5]), v.split([4, 5])))))
    right_lse = torch.logaddexp(plain_lse, sinks[:, None].double())
    same(lse, right_lse)
    same(out, plain * (plain_lse - right_lse).exp().mT[..., None], inputs)
    assert cute.flash_attn_func(*[q.detach()] * 3)[1] is None


def test_refusals_name_the_argument():
    x = torch.ones(1, 4, 2, 8)
    with pytest.raises(NotImplementedError, match="k_descale"):
        fa3.flash_attn_func(x, x, x, qv=x, k_descale=torch.ones(1, 2))
    with pytest.raises(NotImplementedError, match="return_attn_probs"):
        flash_attn.flash_attn_func(x, x, x, 0.1, return_attn_probs=True)
    with pytest.raises(RuntimeError, match="window_size"):
        flash_attn.flash_attn_func(x, x, x, window_size=4)
    with pytest.raises(RuntimeError, match="qkv has shape"):
        flash_attn.flash_attn_qkvpacked_func(x)
    with pytest.raises(RuntimeError, match=r"window_size\[0\] is 1.5"):
        flash_attn.flash_attn_func(x, x, x, window_size=(1.5, 0))
    with pytest.raises(NotImplementedError, match="score_mod"):
        cute.flash_attn_func(x, x, x, score_mod=abs)
    with pytest.raises(TypeError, match="casual"):
        cute.flash_attn_func(x, x, x, casual=True)


float8 = pytest.mark.skipif(torch.__version__ < "2.4", reason="older versions have few operations on float8")


def e4m3(*shapes):
    return [(20 * torch.randn(shape)).to(torch.float8_e4m3fn) for shape in shapes]


def descales(batch=2, kv_heads=2):
    return {f"{name}_descale": (0.5 + torch.rand(batch, kv_heads)) / 20 for name in "qkv"}


def meant(scales, row, *qkv):
    """One sequence's values in float64."""
    return [
        x.double() * scale[row].repeat_interleave(x.shape[1] // scale.shape[1])[:, None]
        for x, scale in zip(qkv, scales.values())
    ]


def near(found, sequences):
    """Causal attention, within twice the error of plain attention in bfloat16."""
    right = torch.stack([oracle(*qkv, True)[0] for qkv in sequences])
    plain = torch.stack([oracle(*(x.bfloat16() for x in qkv), True)[0].bfloat16() for qkv in sequences])
    assert found.dtype == torch.bfloat16
    assert (found.double().view_as(right) - right).norm() <= 2 * (plain.double() - right).norm()


@float8
def test_float8_and_descales_in_every_function(device):
    (qkv,), scales, offsets = e4m3((2, 9, 8, 16)), descales(), int32(0, 9, 18)
    q, k, v = qkv.split([4, 2, 2], 2)
    flat, options = [x.flatten(0, 1) for x in (q, k, v)], {"causal": True, **scales}
    for found in (
        fa3.flash_attn_func(q, k, v, **options),
        fa3.flash_attn_varlen_func(*flat, offsets, offsets, 9, 9, **options),
        fa3.flash_attn_qkvpacked_func(qkv, num_heads_q=4, **options),
        fa3.flash_attn_with_kvcache(q, k, v, **options),
        fa3.flash_attn_with_kvcache(flat[0], k, v, cu_seqlens_q=offsets, max_seqlen_q=9, **options),
        fa3._flash_attn_forward(q, k, v, **options)[0],
        cute.flash_attn_func(q, k, v, **options)[0],
        cute.flash_attn_varlen_func(q, *flat[1:], cu_seqlens_k=offsets, **options)[0],
        cute._flash_attn_fwd(q, k, v, **options)[0],
    ):
        near(found, [meant(scales, n, q[n], k[n], v[n]) for n in range(2)])


@pytest.mark.parametrize("name", ["q_descale", "k_descale", "v_descale"])
def test_one_descale_alone_has_gradients(name):
    inputs = q, k, v = randn((1, 5, 4, 8), (1, 7, 2, 8), (1, 7, 2, 8))
    scales = {**dict.fromkeys(descales(), torch.ones(1, 2)), name: torch.tensor([[0.5, 1.5]])}
    right = oracle(*meant(scales, 0, q[0], k[0], v[0]))[0][None]
    same(fa3.flash_attn_func(q, k, v, **{name: scales[name]}), right, inputs)


@float8
@pytest.mark.parametrize("turned", [False, True])
def test_float8_tokens_are_appended_to_a_float8_cache(device, turned):
    q, k, v, *caches = e4m3((2, 3, 4, 16), (2, 3, 2, 16), (2, 3, 2, 16), (6, 4, 2, 16), (6, 4, 2, 16))
    table, lengths, scales = int32(4, 0, 2, 5, 1, 3).view(2, 3), (7, 2), descales()
    # A quarter turn is exact in float8.
    rotary = {"rotary_cos": torch.zeros(12, 8), "rotary_sin": torch.ones(12, 8), "rotary_interleaved": False}
    new = [_rotary.rotate_half(x.double()) if turned else x.double() for x in (q, k)] + [v.double()]
    rows = [cache.double()[table.long()].flatten(1, 2) for cache in caches]
    for n, length in enumerate(lengths):
        rows[0][n, length : length + 3], rows[1][n, length : length + 3] = new[1][n], new[2][n]
    options = {"cache_seqlens": int32(*lengths), "page_table": table, "causal": True, **(rotary if turned else {})}
    found = fa3.flash_attn_with_kvcache(q, *caches, k, v, **options, **scales)
    assert all(torch.equal(cache.double()[table.long()].flatten(1, 2), right) for cache, right in zip(caches, rows))
    near(found, [meant(scales, n, new[0][n], *(x[n, : length + 3] for x in rows)) for n, length in enumerate(lengths)])


@float8
def test_a_turned_float8_key_saturates():
    x, table = torch.full((1, 1, 1, 2), 448.0).to(torch.float8_e4m3fn), torch.full((1, 1), 0.5**0.5)
    k_cache, v_cache = e4m3(x.shape, x.shape)
    fa3.flash_attn_with_kvcache(x, k_cache, v_cache, x, x, None, table, table, 0)
    assert k_cache.float().flatten().tolist() == [0, 448]


@float8
def test_a_bad_float8_call_is_named_before_the_cache_is_written():
    (x,), cache = e4m3((1, 2, 2, 8)), torch.zeros(1, 4, 2, 8).to(torch.float8_e4m3fn)
    for options, message in (
        ({"k": x.bfloat16()}, "k is torch.bfloat16"),
        ({"v_descale": torch.ones(1, 3)}, "v_descale has shape"),
        ({"k_descale": 2.0}, "k_descale is a float"),
        ({"q_descale": torch.ones(1, 4), "k_descale": torch.ones(1, 2)}, "q_descale and k_descale have shapes"),
    ):
        with pytest.raises(RuntimeError, match=message):
            fa3.flash_attn_with_kvcache(x, cache, cache, **{"k": x, "v": x, **options}, cache_seqlens=0)
    assert not cache.float().any()


def test_bert_padding():
    (x,), mask = randn((2, 4, 3)), torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]])
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(x, mask)
    assert (indices.tolist(), offsets.tolist(), longest, used.tolist()) == ([0, 1, 5, 6, 7], [0, 2, 5], 3, [2, 3])
    assert offsets.dtype == used.dtype == torch.int32
    same(bert_padding.pad_input(tokens, indices, 2, 4), (x * mask[..., None]).double(), [x])
    _, _, offsets, longest, used = bert_padding.unpad_input(x, mask, 1 - mask)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 4, 8], 4, [2, 3])
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


@pytest.mark.parametrize("packed", [False, True])
def test_the_private_stages_serve_ring_attention(packed, device):
    q, k, v = inputs = randn((6, 2, 16), (8, 1, 16), (8, 1, 16))
    right, _ = oracle(q, k, v, True)
    d_out = torch.randn(6, 2, 16)
    with anyattn.patch("flash_attn"):
        module = importlib.import_module("flash_attn.flash_attn_interface")
    forward, backward = (getattr(module, f"_flash_attn{'_varlen' * packed}_{s}") for s in ("forward", "backward"))
    lead = ... if packed else None
    # Every query sees the first two keys; the rest are causal.
    parts = [(slice(0, 2), False, 2), (slice(2, 8), True, 6)]
    tails = [(*(int32(0, 6), int32(0, n), 6, n) * packed, 0.0, 0.25, causal) for _, causal, n in parts]
    outs, lses, _, _ = zip(*(forward(q[lead], k[at][lead], v[at][lead], *t) for (at, *_), t in zip(parts, tails)))
    out, lse = anyattn.merge(outs, lses)
    dq, dk, dv = torch.empty(2, 6, 2, 16), torch.empty_like(k), torch.empty_like(v)
    for (at, *_), tail, own in zip(parts, tails, dq):
        backward(d_out[lead], q[lead], k[at][lead], v[at][lead], out, lse, own[lead], dk[at][lead], dv[at][lead], *tail)
    torch.testing.assert_close((dq.sum(0), dk, dv), torch.autograd.grad(right, inputs, d_out.double()))


def test_the_patch_supplies_what_clients_import():
    with anyattn.patch("flash_attn", "flash_attn_3"):
        package = importlib.import_module("flash_attn")
        assert package.flash_attn_interface.flash_attn_func is package.flash_attn_func is flash_attn.flash_attn_func
        assert package.bert_padding.pad_input is bert_padding.pad_input
        assert importlib.import_module("flash_attn_interface").flash_attn_func is fa3.flash_attn_func
        assert importlib.metadata.version("flash_attn") == package.__version__
        with pytest.raises(importlib.metadata.PackageNotFoundError):
            importlib.metadata.version("flash-attn-3")
        with pytest.raises(NotImplementedError, match="varlen_bwd"):
            importlib.import_module("flash_attn_2_cuda").varlen_bwd()


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotary_embeddings_that_models_import(interleaved, device):
    with anyattn.patch("flash_attn"):
        layers, kernels = (importlib.import_module(f"flash_attn.{name}.rotary") for name in ("layers", "ops.triton"))
    (qkv,), steps = randn((2, 5, 3, 2, 16)), torch.arange(5)
    angles = torch.arange(9.0)[:, None] * 100 ** (-torch.arange(6) / 6)
    right = torch.stack([rotated(row.flatten(1, 2), steps + n, angles, interleaved) for row, n in zip(qkv, (4, 0))])
    right = torch.cat((right.view(qkv.shape)[:, :, :2], qkv[:, :, 2:]), 2)
    module = layers.RotaryEmbedding(12, 100, interleaved)
    same(module(qkv.clone(), seqlen_offset=int32(4, 0)), right, [qkv])
    q, kv = module(qkv[:1, :, 0].clone(), qkv[:1, :, 1:].clone(), 4)
    same(torch.cat((q[:, :, None], kv), 2), right[:1])
    tokens, tables = qkv.detach()[:, :, 0].flatten(0, 1).clone(), (angles.cos(), angles.sin())
    kernels.apply_rotary(tokens, *tables, int32(4, 0), int32(0, 5, 10), 5, interleaved, inplace=True)
    same(tokens, right[:, :, 0].flatten(0, 1))
    undone = kernels.apply_rotary(tokens[None, 5:], *tables, interleaved=interleaved, conjugate=True)
    same(undone, qkv[1:, :, 0].double())


@pytest.mark.parametrize("kind", ["leaf", "unbound", "slice"])
def test_rotation_in_place(kind, device):
    (leaf,), angles = randn((1, 5, 2, 2, 16)), torch.randn(5, 8)
    leaf = leaf[:, :, 1].detach().requires_grad_() if kind == "leaf" else leaf
    whole = leaf.clone()
    x = leaf if kind == "leaf" else whole.unbind(2)[1] if kind == "unbound" else whole[:, :, 1]
    right = rotated((leaf if kind == "leaf" else leaf[:, :, 1])[0].clone(), torch.arange(5), angles, False)
    out = _rotary.apply_rotary_emb(x, angles.cos(), angles.sin(), inplace=True)
    same(x[0], right)
    same((whole[:, :, 1] if kind == "slice" else out)[0].contiguous(), right, [leaf])


def test_rotary_frequencies_may_be_replaced_and_heads_grouped(device):
    (qkv,), module = randn((1, 5, 6, 16)), _rotary.RotaryEmbedding(8, 100)
    same(module.inv_freq, 100 ** (-torch.arange(4).double() / 4))
    module.inv_freq = module.inv_freq / 2
    turned = rotated(qkv[0, :, :5], torch.arange(5), torch.arange(5)[:, None] * module.inv_freq, False)
    same(module(qkv.clone(), num_heads_q=4)[0], torch.cat((turned, qkv[0, :, 5:]), 1), [qkv])


@pytest.mark.parametrize("backend", ["flash", "flash_varlen", "_flash_varlen_3"])
def test_diffusers_finds_it_after_being_imported(backend):
    dispatch = pytest.importorskip("diffusers.models.attention_dispatch")
    q, k, v = inputs = randn((1, 6, 2, 16), (1, 9, 2, 16), (1, 9, 2, 16))
    with anyattn.patch("flash_attn_3" if backend.endswith("3") else "flash_attn"):
        dispatch._check_attention_backend_requirements(dispatch.AttentionBackendName(backend))
        out = dispatch.dispatch_attention_fn(q, k, v, backend=backend)
    same(out[0], oracle(q[0], k[0], v[0])[0], inputs)
    assert dispatch.flash_attn_func is not flash_attn.flash_attn_func


@pytest.mark.parametrize("implementation", ["flash_attention_2", "flash_attention_3"])
def test_transformers_runs_on_it(implementation, device, monkeypatch):
    transformers = pytest.importorskip("transformers", minversion="5")
    models = []
    with anyattn.patch("flash_attn_3" if implementation.endswith("3") else "flash_attn"):
        for name in (implementation, "eager"):
            sizes = dict(hidden_size=64, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4)
            config = transformers.MistralConfig(
                vocab_size=64, num_key_value_heads=2, sliding_window=4, initializer_range=0.2, **sizes
            )
            torch.manual_seed(0)
            with monkeypatch.context() as scope:
                # transformers will not pick FlashAttention without a GPU.
                scope.setattr(torch.cuda, "is_available", lambda: True)
                scope.setattr("transformers.utils.import_utils.is_torch_cuda_available", lambda: True)
                scope.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
                models.append(transformers.AutoModel.from_config(config, attn_implementation=name))
        ids, mask = torch.randint(64, (2, 9)), torch.arange(9) >= torch.tensor([[0], [3]])
        found, right = (model(ids, attention_mask=mask).last_hidden_state[mask] for model in models)
    torch.testing.assert_close(found, right, atol=1e-4, rtol=1e-4)
