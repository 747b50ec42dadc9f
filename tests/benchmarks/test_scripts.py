"""The benchmark scripts at tiny sizes."""

import importlib.util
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


@pytest.mark.skipif(not hasattr(torch, "float8_e4m3fn"), reason="this torch has no float8")
def test_eight_bits_measures_each_way_and_fails_above_the_limit(capsys, monkeypatch):
    words = "--tokens 12 --long 20 --model none --device cpu".split()
    assert run("eight_bits.py", *words) == 0
    rows = [[float(word) for word in line.split()[-3:]] for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(rows) == 12 and all(0 < plain == quantized < 0.005 < cache < 0.5 for plain, quantized, cache in rows)
    exact = anyattn.attention
    monkeypatch.setattr(anyattn, "attention", lambda *qkv, quantize=False, **o: exact(*qkv, **o) * (1 + quantize / 16))
    assert run("eight_bits.py", *words) == 1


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


PAGE = """GPU figures are from an H9.

## Both

| Workload | Forward | Ratio | Step | Ratio |
|---|---|---|---|---|
| `a<b` | 7 | 4.00 | 7 | **0.50** |
| No peer | 7 | | 7 | |

## Forward only

| Workload | Time | Ratio |
|---|---|---|
| c | 7 | 2 |

## Other cards

| Workload | Time | Ratio |
|---|---|---|
| stand-in | 7 | 3 |
"""


def test_the_plot_is_to_scale_and_shows_losses(tmp_path):
    (tmp_path / "page.md").write_text(PAGE)
    assert run("plot.py", tmp_path / "page.md", "--output", tmp_path / "plot.svg") == 0
    svg = ElementTree.parse(tmp_path / "plot.svg").getroot()
    bars = [shape for shape in svg if shape.get("height") == "7"]
    lefts, widths = ([float(bar.get(name)) for bar in bars] for name in ("x", "width"))
    assert [width / widths[2] for width in widths] == pytest.approx([2, 1, 1], rel=1e-2)
    assert lefts[1] + widths[1] == pytest.approx(lefts[0], abs=0.2)
    assert bars[0].get("fill") == bars[2].get("fill") != bars[1].get("fill")
    texts = {shape.text for shape in svg}
    assert {"a<b", "0.50", "Forward only"} <= texts and not {"No peer", "stand-in"} & texts


def test_the_plot_drops_no_ratio_that_it_cannot_read(tmp_path, capsys):
    (tmp_path / "page.md").write_text(PAGE.replace("0.50", "0.4 to 0.6"))
    with pytest.raises(SystemExit):
        run("plot.py", tmp_path / "page.md", "--output", tmp_path / "plot.svg")
    assert "'a<b' under 'Both' must have a number" in capsys.readouterr().err


def test_the_plot_in_the_docs_is_that_of_the_tables(tmp_path):
    run("plot.py", "--output", tmp_path / "plot.svg")
    kept = Path(__file__).parents[2] / "docs" / "speed.svg"
    assert kept.read_text() == (tmp_path / "plot.svg").read_text(), "run python benchmarks/plot.py"
