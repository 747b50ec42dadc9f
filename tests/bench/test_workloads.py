import sys
from types import SimpleNamespace

import pytest
import torch

from anyattn import Sequences, attention
from anyattn._bench import peers, race, sampled, timing
from anyattn._bench.operands import BLOCK, Pattern, draw, forward_flop
from anyattn._bench.trial import Trial
from anyattn._bench.workloads import GROUPS, WORKLOADS, Kind, Workload, select

CPU = torch.device("cpu")
SMALL = [
    Workload("batch", (150,) * 5, 4, 2, 8, "float32"),
    Workload("packed", (130, 1, 40), 4, 1, 8, "bfloat16", window=20, value_dim=12),
    Workload("full-window", (90, 60), 2, 2, 8, "float32", "full", window=9),
    Workload("steps", (120,) * 2, 4, 2, 8, "float32", softcap=2.0, alibi=True, scale=1.0, normalised=True),
    Workload("bias", (110,) * 5, 2, 1, 8, "float64", "full", bias=True),
    Workload("packed-bias", (70, 50), 2, 1, 8, "float16", bias=True),
    Workload("spans", (200, 300), 2, 1, 8, "float32", "spans", window=30),
    Workload("blocks", (400,), 2, 1, 8, "float32", "blocks"),
    Workload("prefix", (90, 200), 2, 1, 8, "float32", "prefix"),
    Workload("nearby", (1000,), 2, 1, 8, "float32", "nearby"),
    Workload("one-key", (1,), 2, 1, 8, "float32"),
    Workload("padded", (40,) * 5, 2, 2, 8, "float32", "full", padded=True),
    Workload("dropout", (40,) * 5, 2, 2, 8, "float32", "full", padded=True, dropout=0.1),
    Workload("decode", (100,) * 3, 4, 2, 8, "float32", queries=4, alibi=True, kind=Kind.DECODE),
    Workload("paged", (100,) * 3, 4, 2, 8, "float32", queries=1, page_size=16, window=50, kind=Kind.DECODE),
    Workload("fewer-queries", (150,) * 2, 4, 2, 8, "float32", queries=110),
    Workload("packed-sinks", (70, 50), 4, 2, 8, "float32", bias=True, sinks=True),
    Workload("served", (50, 9, 30), 2, 1, 8, queries=(20, 1, 3), page_size=4, window=7, alibi=True, kind=Kind.FORWARD),
]


def shrunken(work):
    """The same kind of call, with few and short sequences."""

    def short(lengths):
        return tuple(min(length, 9 + length // 128 % 31 + length // 8192) for length in lengths[:20])

    queries = short(work.queries) if isinstance(work.queries, tuple) else work.queries and short([work.queries])[0]
    lengths = tuple(length + 20 * (work.mask == "causal") for length in short(work.lengths))
    sizes = {"heads": 4, "kv_heads": 4 if work.heads == work.kv_heads else 1, "dim": work.dim // 8}
    smaller = {
        name: getattr(work, name) // 8 or 1 for name in ("value_dim", "page_size", "window") if getattr(work, name)
    }
    if work.chosen or work.float8:
        sizes.update(kv_heads=min(work.kv_heads, 2), chosen=work.chosen and 5)
    return work._replace(lengths=lengths, queries=queries, dtype="float32", **sizes, **smaller)


SHRUNKEN = {work.name: shrunken(work) for work in select(["everyday", "serving", "sparse", "eight"])}
SHRUNKEN["top-batch"] = SHRUNKEN["top-2048-of-32k"]._replace(name="top-batch", lengths=(30,) * 3, dtype="bfloat16")
HAS_FLOAT8 = hasattr(torch, "float8_e4m3fn")
SMALL += [work for work in SHRUNKEN.values() if HAS_FLOAT8 or not work.float8]
needs_float8 = pytest.mark.skipif(not HAS_FLOAT8, reason="this torch has no float8")


def by_name(work):
    return work.name


@pytest.mark.parametrize("work", SMALL, ids=by_name)
def test_every_contender_that_takes_a_workload_computes_it(work, monkeypatch):
    monkeypatch.setitem(sampled._SLAB_SCORES, "cpu", 10_000)
    referee = sampled.Referee(work, CPU)
    for contender in ("anyattn", *peers.CPU_PEERS):
        if peers.refusal(contender, work) is None:
            errors = referee.judge(Trial(contender, work, CPU).answer()["samples"])
            gradients = {"dq", "dk", *["dv"] * (not work.latent), *["dbias"] * work.bias, *["dsinks"] * work.sinks}
            assert set(errors) == {"out", *(gradients if work.trains else ())}
            assert sampled.verdict(errors) == "ok", (contender, errors)


@pytest.mark.parametrize("spoilt", range(4))
@pytest.mark.parametrize("factor, verdict", [(1.001, "inaccurate"), (2.0, "wrong"), (None, "wrong")])
def test_a_fault_in_any_result_is_caught(spoilt, factor, verdict):
    work = SMALL[0]
    inputs, d_out = draw(work, CPU)
    out = peers.build("sdpa", Pattern(work, CPU))(*inputs)
    results = [tensor.detach().clone() for tensor in (out, *torch.autograd.grad(out, inputs, d_out))]
    if factor is None:
        batches, tokens = sampled._places(work)
        results[spoilt][batches[0], min(set(range(work.rows)) - set(tokens)), 0, 0] = torch.nan  # not sampled
    else:
        results[spoilt] *= factor
    assert sampled.verdict(sampled.Referee(work, CPU).judge(sampled.take(work, results))) == verdict


@pytest.mark.parametrize(
    "name, fault",
    [
        ("cross-77", lambda q, k, v, **o: attention(q, k[:, :-1], v[:, :-1], **o)),
        ("sinks-window-128", lambda q, k, v, sinks, **o: attention(q, k, v, sinks=sinks.detach() + 0 * sinks, **o)),
        ("pair-bias-32", lambda q, k, v, mask, **o: attention(q, k, v, **o)),
        ("swin-49", lambda q, k, v, bias, **o: attention(q, k, v, bias=(bias + bias.detach()) / 2, **o)),
        ("chunk-128-of-64k", lambda q, k, v, causal, **o: attention(q, k, v, **o)),
        ("mixed-batch", lambda q, k, v, causal, **o: attention(q, k, v, **o)),
        ("ragged-decode", lambda q, k, v, **o: attention(q, k.roll(1, 0), v.roll(1, 0), **o)),
        ("latent-decode-16", lambda q, k, v, **o: attention(q, k, k[..., -v.shape[-1] :], **o)),
        ("top-2048-of-32k", lambda q, k, v, mask, **o: attention(q, k, v, **o)),
        ("top-2048-512", lambda q, k, v, **o: attention(q, k, v.detach(), **o)),
        ("top-2048-decode", lambda q, k, v, mask, **o: attention(q, k, v, **o)),
        pytest.param(
            "paged-prefill-float8",
            lambda q, k, v, kv_scale, **o: attention(q, k, v, kv_scale=(kv_scale[0], kv_scale[1].flip(0)), **o),
            marks=needs_float8,
        ),
    ],
)
def test_a_fault_in_what_sets_a_workload_apart_is_caught(name, fault, monkeypatch):
    monkeypatch.setattr(peers, "attention", fault)
    samples = Trial("anyattn", SHRUNKEN[name], CPU).answer()["samples"]
    assert sampled.verdict(sampled.Referee(SHRUNKEN[name], CPU).judge(samples)) != "ok"


@pytest.mark.parametrize("factor, verdict", [(1.04, "ok"), (1.05, "inaccurate"), (1.2, "wrong")])
def test_quantize_is_asked_for_and_has_its_own_limit(factor, verdict, monkeypatch):
    work = SHRUNKEN["eight-causal-16k"]
    monkeypatch.setattr(peers, "attention", lambda *qkv, quantize, **o: quantize * factor * attention(*qkv, **o))
    assert sampled.verdict(sampled.Referee(work, CPU).judge(Trial("anyattn", work, CPU).answer()["samples"])) == verdict


@needs_float8
def test_a_decoding_rate_counts_the_bytes_that_are_stored_and_chosen():
    def moved(work, contender):
        return race._rates(work, {"contender": contender, "forward_ms": 1e-6})["gb_per_s"]

    work = SHRUNKEN["decode-128-b64-q4-float8"]
    (_, k, v), _ = draw(work, CPU)
    assert k.dtype == v.dtype == torch.float8_e4m3fn
    assert "k and v in float8" in str(Pattern(work, CPU).plan())
    assert moved(work, "anyattn") == pytest.approx(k.numel() + v.numel())
    sparse = work._replace(mask="full", queries=1, chosen=5)
    assert moved(sparse, "anyattn") == pytest.approx(k[:, :5].numel() + v[:, :5].numel())
    assert moved(sparse, "copy") == pytest.approx(2 * (k.numel() + v.numel()))


def test_latent_values_are_a_view_of_the_keys():
    work = SHRUNKEN["latent-decode-16"]
    (q, k, v), d_out = draw(work, CPU)
    assert (v.data_ptr(), v.stride(), v.shape[-1]) == (k.data_ptr(), k.stride(), work.out_dim)
    memory = Trial("anyattn", work, CPU).memory()
    assert (memory["peak_mib"] - memory["extra_mib"]) * 2**20 == 4 * (q.numel() + k.numel() + d_out.numel())


@pytest.mark.parametrize(
    "name, expected",
    [
        ("cross-77", "cudnn flash efficient flex fa4"),
        ("video-32k", "cudnn flash efficient flex fa4"),
        ("sinks-window-128", "fa4"),
        ("pair-bias-32", "cudnn efficient"),
        ("chunk-128-of-64k", "flash fa4"),
        ("mixed-batch", "fa4"),
        ("latent-decode-128", "flashmla"),
        ("decode-576-512", ""),
        ("top-2048-of-32k", "flashmla"),
        ("top-2048-decode", "flashmla"),
        ("top-2048-grouped", ""),
        ("eight-video-32k", "fa3-fp8"),
        ("paged-prefill-float8", ""),
    ],
)
def test_which_peers_take_a_workload(name, expected):
    assert [peer for peer in peers.GPU_PEERS if peers.refusal(peer, WORKLOADS[name]) is None] == expected.split()


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch says why its CUDA kernels are of no use here
@pytest.mark.parametrize(
    "peer, name",
    [
        *(("fa4", name) for name in ("cross-77", "sinks-window-128", "draft-32-of-32k", "mixed-batch")),
        ("fa4", "ragged-decode"),
        *(("flashmla", name) for name in ("latent-decode-128", "top-2048-of-32k", "top-batch", "top-2048-decode")),
        ("flashmla", "ragged-latent"),
        ("flash", "chunk-128-of-64k"),
    ],
)
def test_a_gpu_peer_is_asked_for_the_right_call(peer, name, monkeypatch):
    """Functions with the arguments of FlashAttention 4 and FlashMLA stand in for them."""

    def dense(q, k, v, causal, window_size, softmax_scale, softcap, deterministic, learnable_sink, seqs=None):
        return attention(q, k, v, causal=causal, window=window_size, sinks=learnable_sink, seqs=seqs), None

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_k, page_table, **options):
        assert cu_seqlens_k is None and (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), seqused_k.max())
        return dense(q, k, v, seqs=Sequences.from_offsets(cu_seqlens_q, kv_used=seqused_k, pages=page_table), **options)

    def latent(q, cache, table, lengths, value_dim, schedule, splits, softmax_scale, causal, use_legacy=False):
        assert use_legacy
        seqs = Sequences.from_padding(kv_used=lengths, pages=table)
        return attention(q, cache, cache[..., :value_dim], seqs=seqs, causal=causal), None

    def sparse(q, kv, indices, sm_scale, d_v=512, use_legacy=False):
        assert use_legacy and indices.dtype == torch.int32 and not q.requires_grad
        keys = kv[indices[:, 0].long(), 0]
        return (q @ keys.mT * sm_scale).softmax(-1) @ keys[..., :d_v], None, None

    if peer == "flash" and torch.__version__ < "2.5":
        pytest.skip("SDPA takes no grouped heads")
    library = SimpleNamespace(flash_attn_func=dense, flash_attn_varlen_func=varlen, flash_mla_with_kvcache=latent)
    library.get_mla_metadata, library.flash_mla_sparse_fwd = lambda *_: (object(), None), sparse
    for module in ("flash_attn", "flash_attn.cute", "flash_mla"):
        monkeypatch.setitem(sys.modules, module, library)
    samples = Trial(peer, SHRUNKEN[name], CPU).answer()["samples"]
    assert sampled.verdict(sampled.Referee(SHRUNKEN[name], CPU).judge(samples)) == "ok"


@needs_float8
@pytest.mark.parametrize("name", ["eight-video-32k", "eight-causal-16k"])
def test_flash_attention_3_gets_rounded_inputs(name, monkeypatch):
    def function(q, k, v, softmax_scale=None, causal=False):
        assert q.dtype == k.dtype == v.dtype == torch.float8_e4m3fn
        return attention(q.float(), k.float(), v.float(), scale=softmax_scale, causal=causal)

    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", SimpleNamespace(flash_attn_func=function))
    errors = sampled.Referee(SHRUNKEN[name], CPU).judge(Trial("fa3-fp8", SHRUNKEN[name], CPU).answer()["samples"])
    assert errors["out"].found > 0.01 and sampled.verdict(errors) != "wrong"


@pytest.mark.parametrize("work", SMALL, ids=by_name)
def test_only_visible_scores_are_counted(work):
    pattern = Pattern(work, CPU)
    visible = pattern.visibility()(torch.arange(work.rows)[:, None], torch.arange(work.columns))
    visible = visible.expand(work.batch, 1, -1, -1) & (pattern.unpadded if work.padded else True)
    if work.chosen:
        visible = torch.zeros_like(visible).scatter_(-1, pattern.indices[:, -1:].long(), True)
    assert forward_flop(work) == 2 * (work.dim + work.out_dim) * work.heads * int(visible.sum())


@pytest.mark.parametrize("factor, reason", [(1.0, "did not change"), (torch.nan, "not finite")])
def test_a_fault_that_only_dropout_shows_is_caught(factor, reason, monkeypatch):
    def attention(q, k, v, dropout=0.0, **options):
        return (q + k + v) * (factor if dropout else 1)

    monkeypatch.setattr(peers, "attention", attention)
    with pytest.raises(ValueError, match=reason):
        Trial("anyattn", Workload("dropout", (4,), 1, 1, 8, "float32", dropout=0.1), CPU).answer()


@pytest.mark.parametrize("work", [work for work in SMALL if work.trains and work.rows > BLOCK], ids=by_name)
def test_flex_gets_the_block_mask_that_it_would_build(work):
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    ours = peers._block_mask(Pattern(work, CPU))
    theirs = flex.create_block_mask(ours.mask_mod, None, None, work.columns, work.columns, device="cpu")
    for table in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "q_indices"):
        assert torch.equal(getattr(ours, table), getattr(theirs, table))


def test_selection_by_group_name_and_pattern():
    names = [work.name for work in select(["float32", "gqa-fp32", "cpu-*"])]
    assert names == ["gqa-fp32", "long-fp32", "vae-fp32-512", "cpu-causal", "cpu-packed"]
    assert len(WORKLOADS) == sum(map(len, GROUPS.values()))
    assert min(work.cache_bytes for work in GROUPS["decode"]) == 1 << 30


def test_peak_memory_is_the_most_held_at_once():
    def call():
        kept = torch.empty(1 << 20, dtype=torch.uint8)
        for _ in range(3):
            torch.empty(2 << 20, dtype=torch.uint8)
        return kept

    assert timing.peak_memory(call, CPU) == 3 << 20
