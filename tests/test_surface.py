"""What users can reach. It must keep working, so nothing joins it by accident or without a line in the docs."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import anyattn
from anyattn import _cli, _settings, masks, parallel

DOCS = "\n".join(page.read_text(encoding="utf-8") for page in (Path(__file__).parents[1] / "docs").glob("*.md"))
PUBLIC = {
    anyattn: "Plan Sequences attention compat explain masks merge parallel patch",
    masks: "Mask band blocks chunks intervals picture predicate prefix selected spans",
    masks.Mask: "",
    anyattn.Sequences: "from_lengths from_mask from_offsets from_padding from_positions",
    anyattn.Plan: "backward forward",
    parallel: "Sharding attention explain",
    parallel.Sharding: "positions shard unshard",
}


@pytest.mark.parametrize("owner", PUBLIC, ids=lambda owner: owner.__name__)
def test_public_names_are_these_and_are_documented(owner):
    names = [name for name in dir(owner) if not name.startswith("_")]
    assert names == PUBLIC[owner].split()
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}[`(]", DOCS)] == []


@pytest.mark.parametrize("command", _cli._COMMANDS)
def test_every_flag_is_documented(command):
    flags = set(re.findall(r"--[\w-]+", _cli.parse([command]).parser.format_help()))
    assert {flag for flag in flags if not re.search(rf"{flag}\b", DOCS)} == set()


def test_parallel_attention_has_every_option_with_its_default():
    ours, theirs = (inspect.signature(module.attention).parameters for module in (anyattn, parallel))
    assert {name: theirs.get(name) for name in ours} == dict(ours)


def test_empty_variables_are_unset_and_a_tilde_is_home(monkeypatch):
    for name in ("ANYATTN_SCRATCH_MB", "ANYATTN_CHECK", "ANYATTN_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, "")
    assert (_settings.scratch_cap(80 << 30), _settings.checking()) == (1 << 30, False)
    assert _settings.cache_folder() == Path.home() / ".cache" / "anyattn"
    monkeypatch.setenv("ANYATTN_CACHE_DIR", "~/kernels")
    assert _settings.cache_folder() == Path.home() / "kernels"


@pytest.mark.parametrize(("name", "text"), [("CHECK", "false"), ("SCRATCH_MB", "1GB"), ("SCRATCH_MB", "3")])
def test_a_bad_variable_is_named(name, text, monkeypatch):
    monkeypatch.setenv(f"ANYATTN_{name}", text)
    x = torch.zeros(4, 1, 8)
    with pytest.raises(ValueError, match=f"ANYATTN_{name} is '{text}'"):
        anyattn.attention(x, x, x, seqs=anyattn.Sequences.from_lengths([1, 3]), softcap=5.0)
