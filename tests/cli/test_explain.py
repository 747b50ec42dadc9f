import json

import pytest

from anyattn._cli import main, model_config, shape

GEMMA = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256, "sliding_window": 1024}
GEMMA["layer_types"] = ["sliding_attention", "sliding_attention", "full_attention"]
GEMMA_LAYERS = ["16/8 heads x 256, bfloat16, causal, window 1023", "16/2 heads x 512, bfloat16, causal"]
CONFIGS = [
    ({"text_config": {**GEMMA, "global_head_dim": 512, "num_global_key_value_heads": 2}}, GEMMA_LAYERS),
    ({**GEMMA, "per_layer_config": {"02": {"head_dim": 512, "num_key_value_heads": 2}}}, GEMMA_LAYERS),
    ({"n_head": 12, "n_embd": 768, "architectures": ["GPT2LMHeadModel"]}, ["12/12 heads x 64, bfloat16, causal"]),
    (
        {"num_attention_heads": 12, "hidden_size": 768, "architectures": ["BertModel"], "torch_dtype": "float32"},
        ["12/12 heads x 64, float32, full"],
    ),
    (
        {"dim": 4096, "n_heads": 32, "n_kv_heads": 8, "sliding_window": 4096},
        ["32/8 heads x 128, bfloat16, causal, window 4095"],
    ),
    (
        {"num_attention_heads": 28, "hidden_size": 3584, "sliding_window": 4096, "use_sliding_window": False},
        ["28/28 heads x 128, bfloat16, causal"],
    ),
    (
        {"num_attention_heads": 16, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
        ["16/16 heads x 192/128, bfloat16, causal"],
    ),
    ({"model_type": "bloom", "n_head": 16, "hidden_size": 1024}, ["16/16 heads x 64, bfloat16, causal, alibi"]),
    (
        {"n_heads": 8, "d_model": 512, "attn_config": {"kv_n_heads": 2, "alibi": True}},
        ["8/2 heads x 64, bfloat16, causal, alibi"],
    ),
    (
        {"n_head": 2, "dim": 64, "layer_types": ["sliding_attention"], "local_attention": 128, "architectures": ["M"]},
        ["2/2 heads x 32, bfloat16, full, window 64"],
    ),
    ({"decoder_attention_heads": 6, "d_model": 384}, ["6/6 heads x 64, bfloat16, causal"]),
    ({"n_head": 71, "num_kv_heads": 71, "multi_query": True, "head_dim": 64}, ["71/1 heads x 64, bfloat16, causal"]),
    (
        {"model_type": "gemma2", "n_heads": 8, "head_dim": 256, "sliding_window": 8, "attn_logit_softcapping": 50},
        [f"8/8 heads x 256, bfloat16, causal, {rest}softcap 50.0" for rest in ("window 7, ", "")],
    ),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("config, expected", CONFIGS)
def test_the_layers_of_a_config(tmp_path, config, expected, encoding):
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1).replace("\n", "\r\n"), encoding=encoding)
    layers = model_config.layers(str(tmp_path), shape.default(gpu=True))
    assert [str(layer).removeprefix("1 x 4096 tokens, ") for layer in layers] == expected


@pytest.mark.parametrize(
    "text, message",
    [
        (None, "cannot be read: No such file"),
        ("", "is not valid JSON: Expecting value"),
        ('{"n_head": 1, "dim": 8, "attn_logit_softcapping": "N/A"}', "attn_logit_softcapping is 'N/A'"),
        ('{"n_head": 1, "dim": 8, "attn_logit_softcapping": NaN}', "softcap is nan"),
        ("[1]", "must hold a JSON object"),
        ("{}", "no num_attention_heads"),
        ('{"n_head": "12"}', "n_head is '12'"),
        ('{"n_head": 0}', "n_head is 0"),
        ('{"n_head": 6, "n_kv_heads": 4, "head_dim": 8}', "not a multiple"),
        ('{"layer_types": ["mamba"]}', "no softmax attention layer"),
    ],
)
def test_a_bad_config_is_named(tmp_path, capsys, text, message):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(SystemExit) as stop:
        main(["explain", str(tmp_path)])
    assert stop.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("card", ["v100", "T4"])
def test_old_cards_get_blocked_and_the_reason(card, capsys):
    assert main(["explain", "--device", card, *"--tokens 1024K --heads 64/8 --dim 512 --bias".split()]) == 0
    text = capsys.readouterr().out
    assert f"{card.upper()} (sm7" in text
    assert "forward:  blocked" in text
    assert "not triton: " in text


@pytest.mark.parametrize("card", ["a100", "l4", "b200"])
def test_later_cards_get_triton(card, capsys):
    pytest.importorskip("triton")
    assert main(["explain", "--device", card]) == 0
    assert "backward: triton" in capsys.readouterr().out


def test_a_forced_backend_that_cannot_run(capsys):
    assert main("explain --device v100 --backend hopper".split()) == 1
    assert "cannot run" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--device gtx480", "v100, t4, a100"),
        ("--softcap 1e-9", "softcap is 1e-09"),
        ("--scale 1e40", "scale is 1e+40"),
        ("--tokens 512K --heads 4096", "tokens times heads"),
        ("--tokens 4,4 --batch 3", "use one of them"),
    ],
)
def test_a_bad_flag_exits_with_2(flags, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["explain", *flags.split()])
    assert stop.value.code == 2 and message in capsys.readouterr().err
