"""FlashMLA's calls against plain attention in float64, and the patch that supplies them."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import math
import sys
from collections import Counter
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import anyattn
from anyattn.compat import _following, flash_mla
from anyattn.compat._installed import Installed
from anyattn.compat.flash_mla import _quantised, flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from harness.graphs import captured

DIM, WIDTH, HEADS, PAGE = 576, 512, 4, 16
SINK = [0.5, 30.0, math.inf, -math.inf]
dtypes = pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def token(q, k, v, scale, sink=None):
    """The output, largest score and LSE of one query `[heads, dim]` over the keys `[n, kv_heads, dim]`."""
    k, v = (x.repeat_interleave(len(q) // x.shape[1], 1).transpose(0, 1) for x in (k, v))
    wide = torch.promote_types(q.dtype, torch.float32)
    if k.shape[1] == 0:
        infinite = q.new_full((len(q),), math.inf, dtype=wide)
        return q.new_zeros(len(q), v.shape[2]), -infinite, infinite
    scores = (k @ q[..., None])[..., 0].to(wide) * scale
    lse = scores.logsumexp(1)
    out = (scores.softmax(1).to(q.dtype)[:, None] @ v)[:, 0]
    return out if sink is None else (out / (1 + (sink - lse).exp())[:, None]).to(q.dtype), scores.amax(1), lse


def stacked(rows):
    return [torch.stack(column) for column in zip(*rows)]


def decoded(q, keys_of, scale=DIM**-0.5, sink=None):
    batch, q_len = q.shape[:2]
    seen = [(q[b, i], keys_of(b, i)) for b in range(batch) for i in range(q_len)]
    out, _, lse = stacked(token(query, k, k[..., :WIDTH], scale, sink) for query, k in seen)
    return out.unflatten(0, (batch, q_len)), lse.unflatten(0, (batch, q_len)).mT


def check(found, reference, *operands):
    """The accuracy rule: twice the error of plain attention in the same dtype, plus one rounding."""
    exact, plain = reference(*(x.double() for x in operands)), reference(*operands)
    dtype = operands[0].dtype
    assert len(found) == len(exact)
    for ours, right, rough in zip(found, exact, plain):
        assert (ours.shape, ours.dtype) == (right.shape, rough.dtype)
        finite = right.isfinite()
        assert torch.equal(ours[~finite].double(), right[~finite]) and not ours[right == 0].any()
        error, yardstick, size = (
            (x.double() - y)[finite].norm() for x, y in ((ours, right), (rough, right), (right, 0))
        )
        floor = {torch.float32: 5e-6, torch.float64: 1e-10}.get(dtype, 0)
        assert error <= max(2 * yardstick + torch.finfo(dtype).eps / 2 * size, floor * size)


def paged(dtype=torch.float32, device="cpu", q_len=3, kv_heads=1):
    """q, a cache with NaN in every unused slot, its table, and lengths of which one is 0 and one below q_len."""
    lengths, table = [37, 0, 2, 48], torch.randperm(12).view(4, 3)
    q, cache = torch.randn(4, q_len, HEADS, DIM), torch.randn(12, PAGE, kv_heads, DIM)
    for pages, length in zip(table, lengths):
        cache.flatten(0, 1)[(pages[:, None] * PAGE + torch.arange(PAGE)).flatten()[length:]] = math.nan
    return q.to(device, dtype), cache.to(device, dtype), table.to(device, torch.int32), ints(lengths, device)


def dense(q, cache, table, lengths, causal=False, scale=DIM**-0.5):
    def keys_of(b, i):
        return cache[table[b].long()].flatten(0, 1)[: max(0, lengths[b] - causal * (q.shape[1] - 1 - i))]

    return decoded(q, keys_of, scale)


def picks(*shape, keys, k=9, device="cpu"):
    """Distinct indices, some of them negative or past the end. The second query has no other kind."""
    indices = torch.rand(*shape, keys + 6).topk(k).indices - 3
    indices.flatten(0, -2)[1] = torch.tensor([-1, keys, 2**31 - 1]).repeat(k)[:k]
    return indices.to(device, torch.int32)


def gathered(keys, indices, length=None):
    indices = indices[:length].long()
    return keys[indices[(indices >= 0) & (indices < len(keys))]]


def sparse(q, kv, indices, scale, sink=None, lengths=None):
    def group(i, h, size):
        k = gathered(kv[:, h : h + 1], indices[i, h], None if lengths is None else lengths[i])
        heads = slice(h * size, (h + 1) * size)
        return token(q[i, heads], k, k[..., :WIDTH], scale, None if sink is None else sink[heads])

    groups = range(kv.shape[1])
    return stacked(map(torch.cat, zip(*(group(i, h, HEADS // len(groups)) for h in groups))) for i in range(len(q)))


@dtypes
@pytest.mark.parametrize(("q_len", "kv_heads", "causal"), [(1, 1, False), (3, 1, True), (2, 2, False)])
def test_dense_decoding(device, calls, dtype, q_len, kv_heads, causal):
    q, cache, table, lengths = paged(dtype, device, q_len, kv_heads)
    found = flash_mla_with_kvcache(q, cache, table, lengths, WIDTH, *get_mla_metadata(), causal=causal)
    check(found, partial(dense, table=table, lengths=lengths, causal=causal), q, cache)
    (call,) = calls
    assert call.k.data_ptr() == call.v.data_ptr() == cache.data_ptr() and call.v.stride() == cache.stride()
    assert found[0].is_contiguous() and found[1].is_contiguous()


def test_the_old_signatures_give_a_schedule_that_fits_a_servers_buffers():
    q, cache, table, lengths = paged()
    schedule, splits = get_mla_metadata(lengths, 3 * HEADS, 1)
    assert (schedule.shape[1], schedule.dtype, splits.shape, splits.dtype) == (8, torch.int32, (5,), torch.int32)
    assert_close(flash_mla.get_mla_decoding_metadata(lengths, 3 * HEADS, 1, use_legacy=True), (schedule, splits))
    assert get_mla_metadata() == (flash_mla.FlashMLASchedMeta(), None)
    found = flash_mla_with_kvcache(q, cache, table, lengths, WIDTH, schedule, splits, 0.1, True)
    check(found, partial(dense, table=table, lengths=lengths, causal=True, scale=0.1), q, cache)


@dtypes
@pytest.mark.parametrize(("kv_heads", "with_options"), [(1, False), (1, True), (2, True)])
def test_sparse_prefill(device, dtype, kv_heads, with_options):
    q, kv = torch.randn(6, HEADS, DIM).to(device, dtype), torch.randn(20, kv_heads, DIM).to(device, dtype)
    indices = picks(6, kv_heads, keys=20, device=device)
    options = (torch.tensor(SINK, device=device), ints([9, 4, 0, 1, 5, 99], device)) if with_options else (None, None)
    found = flash_mla_sparse_fwd(q, kv, indices, 0.07, WIDTH, *options)
    check(found, lambda q, kv: sparse(q, kv, indices, 0.07, *options), q, kv)
    assert all(x.is_contiguous() for x in found)


def test_sparse_statistics_come_in_base_2_or_not_at_all(calls):
    arguments = torch.randn(6, HEADS, DIM), torch.randn(20, 1, DIM), picks(6, 1, keys=20), 0.07
    out, *none = flash_mla_sparse_fwd(*arguments, return_log2_lse=False)
    assert none == [None, None] and len(calls) == 1
    natural, binary = flash_mla_sparse_fwd(*arguments), flash_mla_sparse_fwd(*arguments, return_log2_lse=True)
    assert_close((out, *(x * math.log2(math.e) for x in natural[1:])), binary)


def test_a_repeated_index_counts_once():
    attend = partial(flash_mla_sparse_fwd, torch.randn(1, HEADS, DIM), torch.randn(5, 1, DIM), sm_scale=0.07)
    assert_close(attend(ints([[[3, 1, 3]]])), attend(ints([[[3, 1]]])))


def test_sparse_prefill_has_gradients_with_a_sink():
    leaves = [
        torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((6, 4, DIM), (20, 1, DIM), (4,))
    ]
    (q, kv, sink), indices, d_out = leaves, picks(6, 1, keys=20), torch.randn(6, HEADS, WIDTH, dtype=torch.float64)
    outs = flash_mla_sparse_fwd(q, kv, indices, 0.07, attn_sink=sink)[0], sparse(q, kv, indices, 0.07, sink)[0]
    assert_close(*(torch.autograd.grad(out, leaves, d_out) for out in outs))


@dtypes
@pytest.mark.parametrize("form", ["plain", "pages apart", "extra cache"])
def test_sparse_decoding_reads_slots_of_the_whole_cache(device, calls, dtype, form):
    q, extra = torch.randn(3, 2, HEADS, DIM).to(device, dtype), torch.randn(5, 2, 1, DIM).to(device, dtype)
    cache = torch.randn(4, PAGE + (form == "pages apart"), 1, DIM).to(device, dtype)[:, :PAGE]
    indices, more = picks(3, 2, keys=4 * PAGE, device=device), picks(3, 2, keys=10, k=4, device=device)
    for slot in set(range(4 * PAGE)) - set(indices.flatten().tolist()):
        cache[slot // PAGE, slot % PAGE] = math.nan
    sink, lengths, more_lengths = torch.tensor(SINK, device=device), ints([9, 0, 5], device), ints([0, 4, 2], device)
    options = {"indices": indices, "attn_sink": sink, "topk_length": lengths}
    if form == "extra cache":
        options.update(extra_k_cache=extra, extra_indices_in_kvcache=more, extra_topk_length=more_lengths)

    def reference(q, cache, extra):
        def keys_of(b, i):
            second = gathered(extra.flatten(0, 1), more[b, i], more_lengths[b] * (form == "extra cache"))
            return torch.cat([gathered(cache.flatten(0, 1), indices[b, i], lengths[b]), second])

        return decoded(q, keys_of, sink=sink)

    found = flash_mla_with_kvcache(q, cache, None, None, WIDTH, *get_mla_metadata(), **options)
    check(found, reference, q, cache, extra)
    assert calls[0].k.data_ptr() == calls[0].v.data_ptr() == cache.data_ptr()
    assert found[0].is_contiguous() and found[1].is_contiguous()


float8 = pytest.mark.skipif(torch.__version__ < "2.4", reason="older versions have few operations on float8")


@float8
@pytest.mark.parametrize("as_bytes", [False, True])
def test_dense_decoding_over_float8(device, calls, as_bytes):
    q, cache, table, lengths = paged(device=device)
    q, cache = (4 * q).to(torch.float8_e4m3fn), (16 * cache).to(torch.float8_e4m3fn)
    scales = {"descale_q": torch.tensor([1 / 4], device=device), "descale_k": torch.tensor([1 / 16], device=device)}
    stored = cache.view(torch.uint8) if as_bytes else cache
    found = flash_mla_with_kvcache(q, stored, table, lengths, WIDTH, None, causal=True, is_fp8_kvcache=True, **scales)
    check(found, partial(dense, table=table, lengths=lengths, causal=True), q.bfloat16() / 4, cache.bfloat16() / 16)
    assert calls[0].k.data_ptr() == calls[0].v.data_ptr() == cache.data_ptr()


def quantised(form, *shape):
    """A cache's bytes, and the values that they mean."""
    values = (50 * torch.randn(*shape, 1, 512)).to(torch.float8_e4m3fn)
    if form == "V41_FP4":
        codes, scales = torch.randint(16, values.shape), (0.1 + torch.rand(*shape, 1, 32) / 2).to(values.dtype)
        parts = [(codes[..., ::2] + 16 * codes[..., 1::2]).byte(), scales]
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
    elif form == "V41":
        powers = torch.randint(-8, -4, (*shape, 1, 16))
        parts, scales = [values, (powers + 127).byte()], 2.0**powers
    else:
        parts = [values, scales := torch.rand(*shape, 1, 4) / 30]
    rotary = [torch.randn(*shape, 1, 64).bfloat16()] if form == "V32" else []
    meant = values.float() * scales.float().repeat_interleave(512 // scales.shape[-1], -1)
    return torch.cat([x.view(torch.uint8) for x in parts + rotary], -1), torch.cat([meant, *rotary], -1)


@float8
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("form", "extra_form", "kv_format"),
    [("V32", "V32", None), ("V32_NO_ROPE", "V32_NO_ROPE", "V32_NO_ROPE"), ("V41", "V41_FP4", None)],
)
def test_sparse_decoding_over_rows_with_their_own_scales(
    device, calls, monkeypatch, dtype, form, extra_form, kv_format
):
    monkeypatch.setattr(_quantised, "_ROWS", 40)
    (stored, cache), (more_stored, extra) = quantised(form, 4, PAGE + 1), quantised(extra_form, 5, 2)
    q, sink = torch.randn(3, 2, HEADS, cache.shape[-1]).to(device, dtype), torch.tensor(SINK, device=device)
    indices, more = picks(3, 2, keys=4 * PAGE, device=device), picks(3, 2, keys=10, k=4, device=device)
    indices[indices == 0], indices[2, 0, :2], lengths = -1, 7, ints([9, 0, 5], device)  # a repeat counts twice
    stored[0, 0] = 255  # NaN, in a row that nobody chooses

    def reference(q, cache, extra):
        def keys_of(b, i):
            first = gathered(cache.flatten(0, 1), indices[b, i], lengths[b])
            return torch.cat([first, gathered(extra.flatten(0, 1), more[b, i])])

        return decoded(q, keys_of, q.shape[-1] ** -0.5, sink)

    options = {"indices": indices, "attn_sink": sink, "topk_length": lengths, "kv_format": kv_format}
    options.update(extra_k_cache=more_stored.view(torch.float8_e4m3fn).to(device), extra_indices_in_kvcache=more)
    found = flash_mla_with_kvcache(q, stored.to(device)[:, :PAGE], None, None, WIDTH, None, **options)
    check(found, reference, q, cache[:, :PAGE].to(device, dtype), extra.to(device, dtype))
    assert found[0].is_contiguous() and found[1].is_contiguous()
    assert max(call.k.shape[0] * call.k.shape[1] for call in calls) <= 40


@float8
def test_the_host_reads_no_quantised_cache():
    q, stored, indices = torch.randn(3, 2, HEADS, DIM), quantised("V32", 4, PAGE)[0], picks(3, 2, keys=4 * PAGE)
    out, lse = flash_mla_with_kvcache(
        q.to("meta"), stored.to("meta"), None, None, WIDTH, None, indices=indices.to("meta")
    )
    assert (out.shape, lse.shape) == ((3, 2, HEADS, WIDTH), (3, HEADS, 2))


@pytest.mark.parametrize("form", ["dense", "sparse", pytest.param("quantised", marks=float8)])
def test_batch_invariance_is_determinism_on_short_sequences(device, calls, form):
    q, cache, table, lengths = paged(device=device)
    cache = quantised("V32", 12, PAGE)[0].to(device) if form == "quantised" else cache.nan_to_num()
    indices = None if form == "dense" else picks(4, 3, keys=12 * PAGE, device=device)
    decode = partial(flash_mla_with_kvcache, q, cache, table, lengths, WIDTH, None, indices=indices)
    assert_close(decode(enable_batch_invariant=True), decode())
    assert [call.deterministic for call in calls] == [True, False] and calls[0].q.shape[1] <= 3


def test_no_index_past_the_end_reaches_attention(calls):
    q, cache, _, _ = paged()
    flash_mla_with_kvcache(q, cache, None, None, WIDTH, None, indices=picks(4, 3, keys=12 * PAGE))
    flash_mla_sparse_fwd(q[0], cache.flatten(0, 1), picks(3, 1, keys=12 * PAGE), 0.07)
    assert [int(call.terms[0].tensors[0].max()) < 12 * PAGE for call in calls] == [True] * 3


def serving_step(q, cache, table, lengths, indices, sink):
    decode = partial(flash_mla_with_kvcache, q, cache, table, lengths, WIDTH, *get_mla_metadata(lengths, HEADS, 1))
    return (
        *decode(causal=True),
        *decode(indices=indices, attn_sink=sink, topk_length=lengths),
        *flash_mla_sparse_fwd(q[:, 0], cache.flatten(0, 1), indices[:, :1], 0.07, WIDTH, sink, lengths),
    )


def test_the_host_reads_no_tensor():
    tensors = *paged(), picks(4, 3, keys=12 * PAGE), torch.tensor(SINK)
    assert [x.shape for x in serving_step(*(x.to("meta") for x in tensors))] == [
        x.shape for x in serving_step(*tensors)
    ]


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_lengths_and_indices():
    q, cache, table, lengths = paged(torch.bfloat16, "cuda")
    indices, sink = picks(4, 3, keys=12 * PAGE, device="cuda"), torch.tensor(SINK, device="cuda")
    step = partial(serving_step, q, cache.nan_to_num(), table, lengths, indices, sink)
    graph, results = captured(step)
    lengths.copy_(ints([5, 20, 48, 0]))
    indices.copy_(picks(4, 3, keys=12 * PAGE))
    graph.replay()
    assert_close(results, step())


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("is_varlen", [False, True])
def test_dense_prefill_and_its_gradients(device, causal, is_varlen):
    q_starts, kv_starts = ([0, 1, 6], [0, 3, 10]) if is_varlen else ([0, 3, 6], [0, 5, 10])
    q, k, v, d_out = (torch.randn(*s, device=device) for s in ((6, 4, 192), (10, 2, 192), (10, 2, 128), (6, 4, 128)))

    def reference(q, k, v):
        spans = [(i, n) for n in range(2) for i in range(q_starts[n], q_starts[n + 1])]
        seen = [(i, slice(kv_starts[n], kv_starts[n + 1] - causal * (q_starts[n + 1] - 1 - i))) for i, n in spans]
        return stacked(token(q[i], k[keys], v[keys], 0.1) for i, keys in seen)[::2]

    def with_gradients(function, *operands):
        leaves = [x.detach().requires_grad_() for x in operands]
        out, lse = function(*leaves)
        return out.detach(), lse.detach(), *torch.autograd.grad(out, leaves, d_out.to(out.dtype))

    rest = ints([0, 1, 6], device), ints([0, 3, 10], device), 5, 7, 0.0, 0.1, causal, False, is_varlen
    found = with_gradients(lambda *qkv: flash_mla.flash_attn_varlen_func(*qkv, *rest), q, k, v)
    check(found, partial(with_gradients, reference), q, k, v)
    assert found[1].stride() == (1, 6)


def test_the_packed_forms_split_the_last_dim_and_pass_on_their_options(calls):
    qkv, offsets = torch.randn(7, 2, 24 + 24 + 16), ints([0, 3, 7])
    q, k, v = qkv.split([24, 24, 16], 2)
    options = {"softmax_scale": 0.3, "causal": True, "deterministic": True}
    expected = flash_mla.flash_attn_varlen_func(q, k, v, offsets, offsets, 4, 4, **options)
    assert_close(flash_mla.flash_attn_varlen_qkvpacked_func(qkv, offsets, 4, 24, **options), expected)
    assert_close(
        flash_mla.flash_attn_varlen_kvpacked_func(q, qkv[..., 24:], offsets, offsets, 4, 4, 24, **options), expected
    )
    flash_mla.flash_attn_varlen_qkvpacked_func(qkv, offsets, 4, 24, 0.25, deterministic=True)
    assert all(call.deterministic for call in calls) and [call.dropout for call in calls] == [0, 0, 0, 0.25]
    with pytest.raises(ValueError, match="head_dim_qk is 32"):
        flash_mla.flash_attn_varlen_qkvpacked_func(qkv, offsets, 4, 32)
    with pytest.raises(ValueError, match="is_varlen is False, but 7 queries"):
        flash_mla.flash_attn_varlen_qkvpacked_func(qkv, offsets, 4, 24, is_varlen=False)


SLOTS, BYTES = torch.zeros(4, 3, 2, dtype=torch.int32), torch.zeros(12, PAGE, 1, 584, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("error", "name", "value", "indices"),
    [
        (ValueError, "is_fp8_kvcache", True, SLOTS),
        (NotImplementedError, "k_cache", BYTES, SLOTS),
        (NotImplementedError, "extra_k_cache", BYTES, None),
        (NotImplementedError, "kv_format", "V32", None),
        (ValueError, "kv_format", "V32", SLOTS),
        (ValueError, "descale_q", torch.ones(2), None),
        (TypeError, "descale_k", 1.0, None),
        (NotImplementedError, "attn_sink", torch.ones(4), None),
        (NotImplementedError, "topk_length", ints([1] * 4), None),
        (NotImplementedError, "extra_indices_in_kvcache", SLOTS, None),
        (TypeError, "block_table", None, None),
        (TypeError, "indices", SLOTS.float(), None),
        (ValueError, "cache_seqlens", ints([1]), None),
        (ValueError, "head_dim_v", 600, None),
        (ValueError, "k_cache", torch.zeros(12, PAGE, DIM), None),
        (ValueError, "indices", SLOTS[:2], None),
        (ValueError, "causal", True, SLOTS),
        (ValueError, "attn_sink", torch.ones(1), SLOTS),
        (ValueError, "topk_length", ints([1]), SLOTS),
        (ValueError, "extra_topk_length", ints([1] * 4), SLOTS),
    ],
)
def test_what_is_refused_or_wrong_is_named(error, name, value, indices):
    given = dict(zip(("q", "k_cache", "block_table", "cache_seqlens"), paged()), head_dim_v=WIDTH, indices=indices)
    with pytest.raises(error, match=rf"\b{name}\b"):
        flash_mla_with_kvcache(**{**given, name: value}, tile_scheduler_metadata=None)


@pytest.mark.parametrize("options", [{"use_legacy": True}, {"kv_format": "V4"}, {"kv_format": "V32"}])
def test_a_format_is_not_guessed(options):
    q, cache = torch.randn(4, 3, HEADS, 512), BYTES[..., :528]
    with pytest.raises(NotImplementedError, match=next(iter(options))):
        flash_mla_with_kvcache(q, cache, None, None, WIDTH, None, indices=SLOTS, **options)


PACKAGE = """
__version__ = "9"
from flash_mla.flash_mla_interface import get_mla_metadata, flash_mla_with_kvcache, flash_mla_sparse_fwd
"""
INTERFACE = """
class FlashMLASchedMeta:
    pass

def get_mla_metadata(*args):
    if args:
        raise RuntimeError("unsupported GPU architecture")
    return FlashMLASchedMeta(), None

def flash_mla_with_kvcache(q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits=None,
                           softmax_scale=None, causal=False, descale_q=None, is_fp8_kvcache=False, indices=None,
                           novelty=None):
    assert isinstance(tile_scheduler_metadata, FlashMLASchedMeta)
    return "run by the original"

def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512):
    "Returns the log-sum-exp."
"""


def release(interface=INTERFACE):
    return {"flash_mla/__init__.py": PACKAGE, "flash_mla/flash_mla_interface.py": interface}


def loaded():
    return [name for name in sys.modules if name.partition(".")[0] == "flash_mla"]


absent = pytest.mark.skipif(Installed.find("flash_mla") is not None, reason="FlashMLA is installed")


@absent
def test_an_absent_package_is_supplied_only_if_named():
    with anyattn.patch():
        assert importlib.util.find_spec("flash_mla") is None
    with anyattn.patch("flash_mla"):
        package = importlib.import_module("flash_mla")
        for name in flash_mla.__all__:
            assert getattr(package, name) is getattr(package.flash_mla_interface, name) is getattr(flash_mla, name)
        assert importlib.metadata.version("flash_mla") == package.__version__
    assert importlib.util.find_spec("flash_mla") is None and not loaded()


@absent
@pytest.mark.parametrize("early", [False, True])
def test_an_installed_package_is_patched_by_default_and_keeps_what_is_refused(install, monkeypatch, early):
    monkeypatch.setattr(_following, "left", Counter())
    install(release())
    if early:
        importlib.import_module("flash_mla")
    q, cache, table, lengths = paged()
    with anyattn.patch():
        assert bool(loaded()) == early
        package = importlib.import_module("flash_mla")
        decode = partial(package.flash_mla_with_kvcache, q, cache, table, lengths, WIDTH)
        for schedule in (package.get_mla_metadata(lengths, HEADS, 1), package.get_mla_metadata()):
            check(decode(*schedule), partial(dense, table=table, lengths=lengths), q, cache)
        undocumented = torch.randn(4, 3, HEADS, 512), BYTES[..., :528], None, None, WIDTH, *schedule
        assert package.flash_mla_with_kvcache(*undocumented, None, False, None, True, SLOTS) == "run by the original"
        assert decode(*schedule, novelty=1) == "run by the original"
        assert package.__version__ == "9"
    assert _following.left == {"calls left to the installed flash_mla.flash_mla_interface": 2}
    for module in (package, package.flash_mla_interface):
        assert module.flash_mla_with_kvcache(q, cache, table, lengths, WIDTH, *schedule) == "run by the original"
        with pytest.raises(RuntimeError, match="unsupported GPU"):
            module.get_mla_metadata(lengths, HEADS, 1)


@absent
@pytest.mark.parametrize("file", release())
def test_a_broken_package_is_replaced_until_the_patch_is_undone(install, file):
    install({**release(), file: "raise OSError('undefined symbol')"})
    with anyattn.patch("flash_mla"):
        assert inspect.unwrap(importlib.import_module("flash_mla").flash_mla_with_kvcache) is flash_mla_with_kvcache
    with pytest.raises(OSError, match="undefined symbol"):
        importlib.import_module("flash_mla")


@absent
@pytest.mark.parametrize("base_2", [None, True])
def test_sparse_statistics_have_the_installed_releases_base(install, base_2):
    install(release(INTERFACE.replace("the log", "the 2-based log") if base_2 else INTERFACE))
    arguments = torch.randn(6, HEADS, DIM), torch.randn(20, 1, DIM), picks(6, 1, keys=20), 0.07
    with anyattn.patch("flash_mla"):
        found = importlib.import_module("flash_mla").flash_mla_sparse_fwd(*arguments)
    assert_close(found, flash_mla_sparse_fwd(*arguments, return_log2_lse=base_2))
