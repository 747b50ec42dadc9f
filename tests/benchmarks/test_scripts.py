"""The benchmark scripts at tiny sizes."""

import importlib.util
import json
import os
import runpy
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch

import anyattn
from anyattn._bench import timing, workloads


def run(script, *words):
    with mock.patch.dict(os.environ):
        return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / script))["main"]([*map(str, words)])


def test_accuracy_passes_anyattn_and_fails_a_wrong_scale(capsys, monkeypatch):
    words = "gemma-packed-512 --tokens 40,9 --heads 2/1 --device cpu".split()
    assert run("accuracy.py", *words) == 0
    monkeypatch.setattr(
        "anyattn._bench.peers.attention", lambda *qkv, scale=None, **options: anyattn.attention(*qkv, **options)
    )
    assert run("accuracy.py", *words) == 1
    verdicts = [line.split()[-1] for line in capsys.readouterr().out.splitlines() if line.startswith("gemma")]
    assert verdicts == ["ok", "ok", "ok", "wrong"]


def test_scaling_grows_one_size_tenfold(capsys):
    assert run("scaling.py", *"--shrink 1024 --device cpu".split()) == 0
    sizes = [[int(word) for word in line.split()[-7:-5]] for line in capsys.readouterr().out.splitlines()[3:]]
    assert [10 * tokens * heads for tokens, heads in sizes[::2]] == [tokens * heads for tokens, heads in sizes[1::2]]
    assert len(sizes) == 12


@pytest.mark.parametrize("compiles", [False, True])
def test_packings_notices_a_compile(compiles, monkeypatch, tmp_path):
    def attention(q, k, v, **options):
        if compiles:
            Path(os.environ["ANYATTN_CACHE_DIR"]).mkdir(exist_ok=True)
            Path(os.environ["ANYATTN_CACHE_DIR"], str(len(q))).touch()
        return original(q, k, v, **options)

    original = anyattn.attention
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(anyattn, "attention", attention)
    assert run("packings.py", *"--packings 3 --tokens 24 --device cpu".split()) == compiles


def test_small_pieces_are_set_beside_as_many_scores(capsys):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "small_pieces.py"))
    assert script["Work"]("", [4, 2], window=3).scores == (1 + 2 + 3 + 3) + (1 + 2)
    run("small_pieces.py", *"--scale 0.01 --seconds 0.001 --device cpu".split())
    assert [len(line[32:].split()) for line in capsys.readouterr().out.splitlines()[2:]] == [6] * 6


@pytest.mark.parametrize(("now", "passes"), [(1.02, True), (1.04, False)])
def test_the_gate_allows_three_percent(now, passes, monkeypatch):
    """Here a pass takes as long as its result is large."""

    def slow(factor):
        return lambda q, k, v, **_: factor * (q + 0 * (k + v))

    def device_time(call, *_):
        found = call()
        return timing.Timing(float((found[0] if isinstance(found, tuple) else found).detach().abs().max()), 0)

    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gate.py"))
    monkeypatch.setattr(anyattn, "attention", slow(now))
    monkeypatch.setattr(timing, "device_time", device_time)
    work = workloads.Workload("any", (4,), 1, 1, 8, "float32")
    assert script["speed_passes"](mock.Mock(attention=slow(1)), [work], torch.device("cpu"), 1) is passes


def test_generate_times_both_attentions(capsys):
    pytest.importorskip("transformers.masking_utils")
    run("generate.py", *"--device cpu --layers 1 --cases 2x8 --tokens 2 --rounds 1".split())
    batch, prompt, *figures = capsys.readouterr().out.splitlines()[-1].split()
    assert (batch, prompt, len(figures)) == ("2", "8", 6)
    assert all(float(figure) > 0 for figure in figures)


def models(capsys, *names):
    """The exit status, and each model's line."""
    pytest.importorskip("transformers", minversion="5.17")
    status = run("models.py", *names, *"--device cpu --rounds 1".split())
    return status, dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines()[2:])


@pytest.mark.parametrize("name", ["vit", "bert", "flux", "llama"])
def test_models_are_timed_with_and_without_the_patch(name, capsys):
    if name == "flux":
        pytest.importorskip("diffusers")
    status, lines = models(capsys, name)
    stock, ours, speed, _, backend = lines[name].split()
    assert (status, backend) == (0, "blocked")
    assert float(speed) == pytest.approx(float(stock) / float(ours), rel=0.02, abs=0.01)


@pytest.mark.parametrize(
    ("name", "attention", "reason"),
    [
        ("bert", lambda q, k, v, **_: anyattn.attention(q, k, v), "the results differ"),
        ("llama", lambda q, k, v, **options: anyattn.attention(q, k, -v, **options), "the results differ"),
        ("vit", lambda q, k, v, **_: q + k + v, "anyattn served no call"),
    ],
)
def test_a_model_that_is_wrong_or_not_served_is_not_timed(name, attention, reason, monkeypatch, capsys):
    monkeypatch.setattr("anyattn.compat.transformers.attention", attention)
    status, lines = models(capsys, name)
    assert status == 1 and lines[name].startswith(f"failed: {reason}")


def test_a_model_whose_library_is_absent_is_skipped_by_name(monkeypatch, capsys):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != "diffusers" and find(name, *rest))
    assert models(capsys, "flux") == (0, {"flux": "skipped: diffusers is not installed"})


def report(folder, device, **rates):
    cells = [{"contender": name, "forward_tflops": rate, "step_tflops": rate / 2} for name, rate in rates.items()]
    rows = [{"name": "a<b", "results": [*cells, {"contender": "flex", "status": "failed"}]}]
    path = folder / f"{len(list(folder.iterdir()))}.json"
    path.write_text(json.dumps({"device": device, "product_tflops": 1600, "workloads": rows}))
    return path


def test_the_plot_is_to_scale_and_keeps_text_as_text(tmp_path):
    old, new = report(tmp_path, "<card>", anyattn=1), report(tmp_path, "<card>", anyattn=1200, fa4=400)
    assert run("plot.py", old, new, "--output", tmp_path / "plot.svg") == 0
    svg = ElementTree.parse(tmp_path / "plot.svg").getroot()
    widths = [float(shape.get("width")) for shape in svg if shape.get("height") == "10"]
    assert [width / widths[0] for width in widths] == pytest.approx([1, 1 / 3, 1 / 2, 1 / 6], rel=1e-2)
    assert {"a<b", "FlashAttention 4", "1200", "matrix product: 1600"} <= {shape.text for shape in svg}


def test_the_plot_does_not_mix_cards(tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("plot.py", report(tmp_path, "H100", fa4=1), report(tmp_path, "H200", fa4=2), "--output", tmp_path / "plot")
    assert "different devices: H100, H200" in capsys.readouterr().err
