import json

import pytest
import torch

from anyattn._bench import workloads
from anyattn._bench.workloads import Kind, Workload
from anyattn._cli import bench, main, tables
from anyattn._device import CARDS

# Stands in for FlashAttention 4, with a fault at each of three lengths.
FAULTY_PEER = """
import os, torch
def flash_attn_func(q, k, v, causal, **options):
    print("noise on standard output")
    if q.shape[1] == 11:
        os._exit(9)
    if q.shape[1] == 12:
        raise ValueError("twelve is refused")
    q, k, v = (t.transpose(1, 2).float() for t in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal and q.shape[2] != 13)
    return out.transpose(1, 2).bfloat16()
flash_attn_varlen_func = None
"""


def test_a_faulty_peer_costs_only_its_own_cells(tmp_path, monkeypatch, capfd):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / "__init__.py").touch()
    (tmp_path / "flash_attn" / "cute.py").write_text(FAULTY_PEER)
    monkeypatch.syspath_prepend(tmp_path)
    group = [Workload(f"n{length}", (length,), 2, 2, 8) for length in (10, 11, 12, 13, 14)]
    group.append(Workload("float", (9,), 2, 2, 8, "float32"))
    monkeypatch.setitem(workloads.GROUPS, "tiny", group)
    status = main("bench tiny --device cpu --peers fa4 --seconds 0.001 --jobs 2 --json -".split())
    printed = capfd.readouterr()
    report = json.loads(printed.out)
    ours, theirs = zip(*(row["results"] for row in report["workloads"]))
    assert status == 0
    assert [cell["status"] for cell in ours] == ["ok"] * 6
    assert [cell["status"] for cell in theirs] == ["ok", "failed", "failed", "wrong", "ok", "skipped"]
    assert theirs[1]["reason"] == "crashed: exit status 9"
    assert theirs[2]["reason"] == "ValueError: twelve is refused"
    assert "step_ms" not in theirs[3]
    assert ours[0]["backends"] == ["blocked", "blocked"]
    assert ours[0]["step_tflops"] == pytest.approx(3.5 * 4 * 8 * 2 * 55 / ours[0]["step_ms"] / 1e9)
    assert ours[0]["peak_mib"] > ours[0]["extra_mib"] > 0
    assert {"anyattn", "python", "torch"} <= set(report["versions"])
    assert "[11/11]" in printed.err
    assert "anyattn over the fastest peer" in printed.err


def test_decoding_host_time_first_step_and_serving(tmp_path, monkeypatch, capfd):
    group = [
        Workload("decode", (64,) * 2, 2, 1, 8, "float32", queries=2, page_size=16, kind=Kind.DECODE),
        Workload("first", (16,), 2, 1, 8, "float32", kind=Kind.FIRST),
        Workload("host", (16,), 2, 1, 8, "float32", kind=Kind.HOST),
        Workload("served", (20, 9), 2, 1, 8, "float32", queries=(3, 1), page_size=4, kind=Kind.FORWARD),
    ]
    monkeypatch.setitem(workloads.GROUPS, "tiny", group)
    path = tmp_path / "results.json"
    assert (
        main([*"bench tiny --device cpu --peers none --seconds 0.001 --rounds 2 --jobs 2 --json".split(), str(path)])
        == 0
    )
    decode, first, host, served = (row["results"] for row in json.loads(path.read_text())["workloads"])
    cache = 2 * 64 * 16 * 4
    assert [cell["gb_per_s"] * cell["forward_ms"] * 1e6 for cell in decode] == pytest.approx([cache, 2 * cache])
    assert first[0]["cold_s"] > 0 and first[0]["warm_s"] > 0
    assert [cell["contender"] for cell in host] == ["anyattn", "sdpa"]
    assert served[0]["forward_tflops"] * served[0]["forward_ms"] * 1e9 == pytest.approx(4 * 8 * 2 * (18 + 19 + 20 + 9))
    assert "step_ms" not in served[0]
    assert "host us" in capfd.readouterr().out


def test_the_summary_takes_the_fastest_peer_of_each_pass():
    times = {"anyattn": (1.0, 4.0), "cudnn": (0.5, 8.0), "fa4": (2.0, 6.0)}
    cells = [{"contender": name, "forward_ms": forward, "step_ms": step} for name, (forward, step) in times.items()]
    line = tables.summary([{"name": "row", "results": [*cells, {"contender": "flex"}]}]).splitlines()[1]
    assert line.split() == ["row", "0.50x", "cudnn", "1.50x", "fa4"]


def test_a_peer_without_a_backward_counts_for_the_forward():
    ours, fa4 = ({"contender": name, "forward_ms": 2.0, "step_ms": 4.0} for name in ("anyattn", "fa4"))
    cells = [ours, {"contender": "flashmla", "forward_ms": 1.0}]
    lines = tables.summary([{"name": "a", "results": cells}, {"name": "b", "results": [*cells, fa4]}]).splitlines()
    assert [line.split()[1:] for line in lines[1:]] == [["0.50x", "flashmla"], ["0.50x", "flashmla", "1.00x", "fa4"]]


@pytest.mark.parametrize(
    "flags, message",
    [
        ("nothing", "no workload matches 'nothing'"),
        ("--peers fa9", "the peers are cudnn, "),
        ("--peers sdpa=nothing", "no workload matches"),
        ("--backend cuda", "auto or one of hopper, mma, triton, blocked"),
        ("--device abacus", "--device abacus cannot be used"),
        ("--heads 6/4", "6 query heads are not a multiple of 4"),
        ("--tokens 0", "'0' is not a whole number from 1"),
        ("--tokens 5,,6", "'' is not a whole number"),
        ("--tokens 5,6 --batch 2", "use one of them"),
        ("--tokens 5,6 --queries 1", "decoding needs one length"),
        ("cards --device cpu", "a100-packed-128: cpu cannot stand in for the A100 (sm80): it is not an NVIDIA GPU"),
        ("bert-padded --window 3", "bert-padded takes one length, and no --mask, --window"),
        ("cross-77 --mask causal", "cross-77 has more queries than keys"),
        ("cross-77 --tokens 5,6", "cross-77 takes one length"),
        ("mixed-batch --batch 2", "mixed-batch has 128 sequences"),
        ("mixed-batch --bias", "mixed-batch takes a causal or full --mask, and no --bias"),
        ("latent-decode-16 --dim 64/128", "latent-decode-16 reads v from k"),
        ("top-2048-decode --mask causal", "top-2048-decode takes one length, and no --mask or --window"),
        ("--dtype int8", "invalid choice"),
        ("--softcap nan", "not a positive number"),
        ("--dim 8 --json no/such/folder.json", "cannot be written"),
    ],
)
def test_bad_flags_are_named(flags, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["bench", *flags.split()])
    assert stop.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("words", [[], ["cards", "bert-dropout"]])
def test_stand_ins_run_only_if_named_and_say_what_they_are(words, monkeypatch, capsys):
    chosen = {}
    monkeypatch.setattr(bench.shape, "present_device", lambda name: torch.device("cuda"))
    for module in ("anyattn._cli.bench", "anyattn._bench.race"):
        monkeypatch.setattr(f"{module}.describe", lambda device: CARDS["h200"])
    monkeypatch.setattr(bench.report, "run", lambda entries, *_: chosen.update(entries))
    main(["bench", *words])
    assert set(workloads.select(words or ["bert-dropout", "everyday", "serving"])) <= set(chosen)
    assert sum("stand-in for the" in str(work) for work in chosen) == (18 if words else 0)
    assert ("Stand-in: H200 (sm90) ran the kernels" in capsys.readouterr().out) == bool(words)


def test_list(capsys):
    assert main(["bench", "--list"]) == 0
    assert "16 documents, 32768 tokens, 16/8 heads x 256, bfloat16, causal, window 1023" in capsys.readouterr().out
