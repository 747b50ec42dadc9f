"""Which attention a transformers model gets, and the programs that depend on its name."""

import copy
import os
import pickle
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import anyattn
from anyattn.compat import _tally

transformers = pytest.importorskip("transformers")
pytest.importorskip("transformers.masking_utils")

import transformers_sweep  # noqa: E402

from harness import tiny_models  # noqa: E402

IDS = tiny_models.tokens(2, 12)


@pytest.fixture(autouse=True)
def patched():
    with anyattn.patch("transformers") as handle:
        yield handle


def tiny(kind, attention=None):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    cls, config = tiny_models.model_class(kind), next(tiny_models.configs(kind))()
    model = tiny_models.build(cls, config, attention)
    model.load_state_dict(tiny_models.randomised(cls, config).state_dict())
    return model


def same(found, right):
    assert (found - right).norm() <= 1e-4 * right.norm()


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma2", "llava"])
def test_a_model_that_names_no_attention_is_served(kind, calls):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="anyattn")
        ours, eager = tiny(kind), tiny(kind, "eager")
    right = eager(IDS).logits
    assert not calls
    same(ours(IDS).logits, right)
    assert ours.config._attn_implementation == "anyattn"
    assert len(calls) == 2


def test_anyattn_run_serves_a_script_that_names_no_attention(tmp_path):
    tiny("gemma2").save_pretrained(tmp_path)
    assert "anyattn" not in (tmp_path / "config.json").read_text()
    (script := tmp_path / "script.py").write_text(f"""
import sys, torch, transformers
for options in ({{}}, {{"attn_implementation": "eager"}}):
    transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r}, **options)(torch.tensor([[5, 6, 7]]))
    print(sum(sys.modules["anyattn._dispatch"].served.values()))
""")
    path = os.pathsep.join([str(Path(anyattn.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "anyattn", "run", str(script)]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert done.stdout.split() == ["2", "2"], done.stderr


def test_undoing_gives_a_model_its_usual_attention_back(patched):
    model = tiny("llama")
    right = model(IDS).logits
    patched.undo()
    assert model.config._attn_implementation == "sdpa"
    same(model(IDS).logits, right)


def test_a_layer_called_with_no_mask_stays_causal_where_sdpa_was_the_default():
    states = torch.randn(1, 12, 64)

    def first_layer(model):
        rotation = model.model.rotary_emb(states, torch.arange(12)[None])
        return model.model.layers[0].self_attn(states, position_embeddings=rotation, attention_mask=None)[0]

    same(first_layer(pickle.loads(pickle.dumps(copy.deepcopy(tiny("llama"))))), first_layer(tiny("llama", "sdpa")))
    same(first_layer(tiny("llama", "anyattn")), first_layer(tiny("llama", "eager")))


@pytest.mark.parametrize("kind", ["gpt_oss", "llama"])
def test_the_weights_are_there_for_the_asking(kind):
    found, right = (tiny(kind, name)(IDS, output_attentions=True) for name in (None, "eager"))
    same(torch.stack(found.attentions), torch.stack(right.attentions))


def test_torchs_context_parallelism_still_gets_its_calls(monkeypatch, calls):
    """It replaces the function, and nothing else sees the tokens of the other ranks."""
    seen, original = [], torch.nn.functional.scaled_dot_product_attention

    def inner_fn(*args, **kwargs):
        seen.append(kwargs["is_causal"])
        return original(*args, **kwargs)

    inner_fn.__module__ = "torch.distributed.tensor.experimental._attention"
    model = tiny("llama")
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", inner_fn)
    model(IDS)
    assert (seen, calls) == ([True, True], [])


@pytest.mark.parametrize("kind", ["sam", "gpt_neo", "bark", "git", "minimax_m3_vl"])
def test_a_model_that_cannot_be_served_keeps_its_attention_and_says_so(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    cls, config = tiny_models.model_class(kind), transformers.CONFIG_MAPPING[kind]()
    config = config if kind != "minimax_m3_vl" else next(tiny_models.configs(kind))()
    for attention in ("anyattn", None):
        before = _tally.left.copy()
        with warnings.catch_warnings(record=True) as said, torch.device("meta"):
            warnings.simplefilter("always")
            assert tiny_models.build(cls, config, attention).config._attn_implementation in ("sdpa", "eager")
        assert any("anyattn does not serve" in str(each.message) for each in said) == (attention is not None)
        assert any(kind in words for words in _tally.left - before)


def test_a_model_that_passes_indices_is_served_if_it_names_anyattn(monkeypatch):
    if not hasattr(transformers.masking_utils, "build_attention_mask_from_topk"):
        pytest.skip("this transformers has no models that pass indices alone")
    cls, config = tiny_models.model_class("deepseek_v32"), next(tiny_models.configs("deepseek_v32"))()
    assert config.index_topk < IDS.shape[1]
    assert tiny_models.build(cls, config, None).config._attn_implementation == "sdpa"
    eager, ours = tiny_models.randomised(cls, config), tiny_models.build(cls, config, "anyattn")
    ours.load_state_dict(eager.state_dict())
    seen, attend = [], anyattn._ops.attend
    monkeypatch.setattr(anyattn._ops, "attend", lambda call, lse: seen.append(call) or attend(call, lse))
    keep, offsets = (torch.arange(12) >= torch.tensor([[0], [3]])).long(), torch.tensor([0, 7, 12], dtype=torch.int32)

    def results(model):
        padded = model(IDS, attention_mask=keep).logits[keep.bool()]
        packed = model(IDS[:1], cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, use_cache=False).logits
        (padded.sin().sum() + packed.sin().sum()).backward()
        steps = transformers_sweep._generate(model, {"input_ids": IDS, "attention_mask": keep}, "dynamic")
        return padded, packed, torch.stack(steps), *[x.grad for x in model.parameters() if x.grad is not None]

    for found, right in zip(results(ours), results(eager)):
        assert (found - right).norm() <= 1e-4 * right.norm()
    assert len(seen) == 5 * config.num_hidden_layers
    assert all([term.kind for term in call.terms] == ["selected"] and call.bias is None for call in seen)
    ours(IDS, position_ids=torch.tensor([[*range(7), *range(5)]]))
    later = seen[-1].terms[0].tensors[0][:, :, 7:]
    assert (later >= 7).any() and not ((later >= 0) & (later < 7)).any()


@pytest.mark.parametrize("attention", ["anyattn", "flash_anyattn", None])
def test_a_vision_tower_attends_to_all_its_windows_in_one_call(attention, device, calls):
    if transformers.__version__.startswith("4."):
        pytest.skip("this release packs only for flash_attention_2")
    ours, eager = (tiny("qwen2_5_vl", name).model.visual.to(device) for name in (attention, "eager"))
    pixels, grids = (
        torch.randn(16 + 24 * 24, 1176, device=device),
        torch.tensor([[1, 4, 4], [1, 24, 24]], device=device),
    )
    same(ours(pixels, grids)[0], eager(pixels, grids)[0])
    assert [call.q_packed for call in calls] == [True] * len(ours.blocks)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_the_name_with_flash_in_it_takes_any_mask(kind, device):
    ours, eager = tiny(kind, "flash_anyattn").to(device), tiny(kind, "eager").to(device)
    assert "flash" in ours.config._attn_implementation
    keep = torch.arange(12, device=device) % torch.tensor([[5], [12]], device=device) > 0
    same(*(model(IDS.to(device), attention_mask=keep).logits[keep] for model in (ours, eager)))


@pytest.mark.plain_memory
@pytest.mark.parametrize(("kind", "attention"), [("llama", None), ("gemma2", "anyattn"), ("mistral", "flash_anyattn")])
def test_generate_batch(kind, attention, device, calls):
    if transformers.__version__.startswith("4."):
        pytest.skip("this release batches only under names of its own")
    ours, eager = tiny(kind, attention).to(device), tiny(kind, "eager").to(device)
    prompts, name = [IDS[0].tolist(), IDS[1, :3].tolist(), IDS[1, 3:].tolist()], ours.config._attn_implementation
    settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=319, pad_token_id=0)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=16)
    found = ours.generate_batch(
        prompts, generation_config=settings, continuous_batching_config=sizes, progress_bar=False
    )
    right = [eager.generate(torch.tensor([each], device=device), settings)[0, len(each) :].tolist() for each in prompts]
    assert [each.generated_tokens for each in found.values()] == right
    assert calls[-1].q_packed
    assert not any(call.terms for call in calls)
    assert ours.config._attn_implementation == name


@pytest.mark.parametrize("method", ["__init__", "reset"])
def test_continuous_batching_waits_until_its_inputs_are_cleared(method, patched, monkeypatch):
    module = pytest.importorskip("transformers.generation.continuous_batching.continuous_api")
    processor, card, events = module.ContinuousBatchProcessor, torch.device("cuda", 1), []
    patched.undo()
    monkeypatch.setattr(processor, method, lambda _: events.append("cleared"))
    monkeypatch.setattr(torch.cuda, "synchronize", events.append)
    with anyattn.patch("transformers"):
        for device in (torch.device("cpu"), card):
            getattr(processor, method)(SimpleNamespace(model_device=device))
    assert events == ["cleared", "cleared", card]


@pytest.mark.parametrize("kind", transformers_sweep.sample(6, seed=0))
def test_a_sample_of_the_sweep(kind):
    verdict, reason = transformers_sweep.compare(kind)
    assert verdict != "wrong", reason


def test_the_sweep_notices_a_wrong_mask(monkeypatch):
    assert transformers_sweep.compare("llama", attentions=["anyattn"])[0] == "equal"
    monkeypatch.setattr("anyattn.compat.transformers._layout.are_positions", lambda *_: False)
    verdict, reason = transformers_sweep.compare("llama", attentions=["anyattn"])
    assert (verdict, "packed and padded: error" in reason) == ("wrong", True)
