import pytest
import torch

from anyattn._bench import peers, sampled, timing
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
]


def by_name(work):
    return work.name


@pytest.mark.parametrize("work", SMALL, ids=by_name)
def test_every_contender_that_takes_a_workload_computes_it(work, monkeypatch):
    monkeypatch.setitem(sampled._SLAB_SCORES, "cpu", 10_000)
    referee = sampled.Referee(work, CPU)
    for contender in ("anyattn", *peers.CPU_PEERS):
        if peers.refusal(contender, work) is None:
            errors = referee.judge(Trial(contender, work, CPU).answer()["samples"])
            assert set(errors) == set(["out", "dq", "dk", "dv", "dbias"][: 4 + work.bias if work.trains else 1])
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


@pytest.mark.parametrize("work", SMALL, ids=by_name)
def test_only_visible_scores_are_counted(work):
    pattern = Pattern(work, CPU)
    visible = pattern.visibility()(torch.arange(work.rows)[:, None], torch.arange(work.columns))
    visible = visible.expand(work.batch, 1, -1, -1) & (pattern.unpadded if work.padded else True)
    assert forward_flop(work) == 2 * (work.dim + work.out_dim) * work.heads * int(visible.sum())


@pytest.mark.parametrize("factor, reason", [(1.0, "did not change"), (torch.nan, "not finite")])
def test_a_fault_that_only_dropout_shows_is_caught(factor, reason, monkeypatch):
    def attention(q, k, v, dropout=0.0, **options):
        return (q + k + v) * (factor if dropout else 1)

    monkeypatch.setattr(peers, "attention", attention)
    with pytest.raises(ValueError, match=reason):
        Trial("anyattn", Workload("dropout", (4,), 1, 1, 8, "float32", dropout=0.1), CPU).answer()


@pytest.mark.parametrize("work", [work for work in SMALL if work.trains and work.columns > BLOCK], ids=by_name)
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
