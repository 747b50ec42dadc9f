import json
import sys

import pytest

from anyattn._backends.cuda import nvrtc
from anyattn._cli import main, model_config, shape

TWO = {"num_hidden_layers": 2}
BOTH_KINDS = {**TWO, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_3 = {**BOTH_KINDS, "hidden_size": 3840, "num_attention_heads": 16, "sliding_window": 1024}
GEMMA_3_LAYERS = ["16/4 heads x 256, causal, window 1023", "16/4 heads x 256, causal"]
GEMMA_4 = {**GEMMA_3, "global_head_dim": 512, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
# The model type, what its file says, and its layers. The rest is left to the defaults of transformers' class.
MODELS = [
    ("gemma3", {"text_config": GEMMA_3}, GEMMA_3_LAYERS),
    ("gemma4_text", GEMMA_4, [GEMMA_3_LAYERS[0], "16/2 heads x 512, causal"]),
    ("gemma2", TWO, ["8/4 heads x 256, causal, window 4095, softcap 50.0", "8/4 heads x 256, causal, softcap 50.0"]),
    ("gpt_neo", {}, ["16/16 heads x 128, causal", "16/16 heads x 128, causal, window 255"]),
    ("recurrent_gemma", {"num_hidden_layers": 3}, ["10/10 heads x 256, causal, window 2047"]),
    ("bert", {**TWO, "torch_dtype": "float32"}, ["12/12 heads x 64, float32, full"]),
    ("bert", {**TWO, "is_decoder": True}, ["12/12 heads x 64, causal"]),
    ("modernbert", TWO, ["12/12 heads x 64, full", "12/12 heads x 64, full, window 64"]),
    ("qwen2", {**TWO, "sliding_window": 64, "use_sliding_window": False}, ["32/32 heads x 128, causal"]),
    ("deepseek_v3", {**TWO, "first_k_dense_replace": 1}, ["128/128 heads x 192/128, causal"]),
    ("whisper", {}, ["6/6 heads x 64, full", "6/6 heads x 64, causal"]),
    ("vit", TWO, ["12/12 heads x 64, full"]),
    ("bloom", {"n_head": 16, "n_embed": 1024}, ["16/16 heads x 64, causal, alibi"]),
    ("falcon", {}, ["71/1 heads x 64, causal"]),
]


@pytest.fixture
def saved(tmp_path):
    """Writes a config.json, and gives its folder."""
    pytest.importorskip("transformers", minversion="5.17")

    def save(text, encoding="utf-8"):
        (tmp_path / "config.json").write_text(text, encoding=encoding)
        return str(tmp_path)

    return save


def described(model):
    layers = model_config.layers(model, shape.default(gpu=True))
    return [str(layer).removeprefix("1 x 4096 tokens, ").replace("bfloat16, ", "") for layer in layers]


def refusal(model, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["explain", model])
    assert stop.value.code == 2
    return capsys.readouterr().err


@pytest.mark.parametrize("kind, fields, expected", MODELS, ids=[model[0] for model in MODELS])
def test_the_layers_of_a_model(saved, kind, fields, expected):
    assert described(saved(json.dumps({"model_type": kind, **fields}))) == expected


def test_chunks_are_not_taken_for_a_window(saved):
    folder = saved(json.dumps({"model_type": "llama4_text", **TWO, "no_rope_layers": [1, 0]}))
    layers = model_config.layers(folder, shape.default(gpu=True))
    assert [(layer.name.split()[0], layer.window) for layer in layers] == [("chunked", None), ("full", None)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(saved, encoding):
    folder = saved('{\r\n "model_type": "gpt2",\r\n "n_layer": 1\r\n}', encoding)
    assert described(f"{folder}/config.json") == ["12/12 heads x 64, causal"]


def test_a_name_on_the_hub(saved, monkeypatch, capsys):
    files = {("someone/model", "config.json"): saved('{"model_type": "gpt2", "n_layer": 1}') + "/config.json"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *name: files[name])
    assert described("someone/model") == ["12/12 heads x 64, causal"]
    assert "someone/other is no file or folder, and the Hub gave no config.json" in refusal("someone/other", capsys)
    assert "cannot be read: No such file" in refusal("model/config.json", capsys)


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "is not valid JSON: Expecting value"),
        ("[1]", "must hold a JSON object"),
        ('{"n_heads": 32, "dim": 4096}', "names no model_type. Give --heads and --dim"),
        ('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}', "does not know the model_type 'mine'"),
        ('{"model_type": "mamba2", "num_hidden_layers": 1}', "has no attention layers"),
        ('{"model_type": "rwkv", "num_hidden_layers": 2}', "compute attention by themselves"),
        ('{"model_type": "gpt2", "n_head": "12"}', "n_head"),
        ('{"model_type": "gpt2", "n_layer": 1000000}', "above the limit of 1000"),
        ('{"model_type": "bloom", "n_head": 0}', "among 0 heads"),
        ('{"model_type": "gemma2", "num_hidden_layers": 1, "attn_logit_softcapping": NaN}', "softcap is nan"),
    ],
)
def test_what_cannot_be_told_is_named(saved, capsys, text, message):
    assert message in refusal(saved(text), capsys)


def test_a_model_needs_transformers(tmp_path, monkeypatch, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "transformers is not installed" in refusal(str(tmp_path), capsys)


def test_dropout_on_an_h200(capsys):
    assert main("explain --device h200 --dropout 0.1".split()) == 0
    call, plan = capsys.readouterr().out.splitlines()[:2]
    assert call.endswith("dropout 0.1") and "H200 (sm90)" in plan and "dropout" in plan


@pytest.fixture
def with_nvrtc(monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 1))


@pytest.mark.parametrize("card", ["v100", "T4"])
@pytest.mark.parametrize(("dim", "backend"), [(512, "mma"), (1024, "blocked")])
def test_old_cards_get_no_triton_and_the_reason(with_nvrtc, card, dim, backend, capsys):
    assert main(["explain", "--device", card, *f"--tokens 1024K --heads 64/8 --dim {dim} --bias".split()]) == 0
    text = capsys.readouterr().out
    assert f"{card.upper()} (sm7" in text
    assert f"forward:  {backend}" in text
    assert "not triton: " in text


@pytest.mark.parametrize(("card", "backend"), [("a100", "mma"), ("l4", "mma"), ("b200", "triton")])
def test_later_cards(with_nvrtc, card, backend, capsys):
    pytest.importorskip("triton")
    assert main(["explain", "--device", card]) == 0
    assert f"backward: {backend}" in capsys.readouterr().out


def test_a_forced_backend_that_cannot_run(capsys):
    assert main("explain --device v100 --backend hopper".split()) == 1
    assert "cannot run" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--device gtx480", "v100, t4, a100"),
        ("--softcap 1e-9", "softcap is 1e-09"),
        ("--dropout 1", "not a probability"),
        ("--scale 1e40", "scale is 1e+40"),
        ("--tokens 512K --heads 4096", "tokens times heads"),
        ("--tokens 4,4 --batch 3", "use one of them"),
    ],
)
def test_a_bad_flag_exits_with_2(flags, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["explain", *flags.split()])
    assert stop.value.code == 2 and message in capsys.readouterr().err
