"""Tiny random models against transformers' own eager attention."""

import copy
import random

import pytest
import torch

import anyattn
from anyattn import _dispatch, _ops
from anyattn._device import CARDS
from anyattn._problem import Feature, problem_of
from anyattn.compat import _tally
from anyattn.compat import transformers as adapter
from anyattn.compat.transformers._mask import ModelMask

transformers = pytest.importorskip("transformers")
masking = pytest.importorskip("transformers.masking_utils")
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")  # spellings that older releases need

SIZES = dict(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.3,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=None,
)
MIXED = dict(SIZES, layer_types=["sliding_attention", "full_attention"], sliding_window=4, head_dim=16)
GEMMA4 = dict(
    MIXED, global_head_dim=32, num_global_key_value_heads=1, attention_k_eq_v=True, hidden_size_per_layer_input=0
)
DECODERS = {
    "llama": SIZES,
    "mistral": dict(SIZES, sliding_window=5),
    "gemma2": dict(MIXED, attn_logit_softcapping=1.5, query_pre_attn_scalar=4),
    "gemma4_text": GEMMA4,
    "gpt_oss": dict(MIXED, num_local_experts=2, num_experts_per_tok=2),
    "llama4_text": dict(
        SIZES, head_dim=16, attention_chunk_size=4, no_rope_layers=[1, 0], moe_layers=[], intermediate_size_mlp=32
    ),
}
LENGTHS = [9, 1, 6, 3, 13]


@pytest.fixture(autouse=True)
def patched():
    with anyattn.patch("transformers") as handle:
        yield handle


@pytest.fixture
def calls(monkeypatch):
    """The features of each attention call. Building a dense mask fails the test."""
    seen, attend = [], _ops.attend

    def spy(call, *rest):
        seen.append(", ".join(feature.value for feature in problem_of(call, CARDS["cpu"], False).features))
        return attend(call, *rest)

    monkeypatch.setattr(_ops, "attend", spy)
    monkeypatch.setattr(ModelMask, "dense", lambda self: pytest.fail("a dense mask was built"))
    return seen


@pytest.fixture
def left():
    """Gives what has been left to others since the test began."""
    before = _tally.left.copy()
    return lambda: _tally.left - before


def pair(kind, settings, device="cpu", auto="AutoModelForCausalLM", attention="anyattn"):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    models = []
    for name in (attention, "eager"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings))
        cls = getattr(transformers, auto)
        make = cls.from_config if auto.startswith("Auto") else cls._from_config
        models.append(make(config, attn_implementation=name).to(device).eval())
    return models


def tokens(*shape, device="cpu"):
    return torch.randint(2, 60, shape, generator=torch.Generator().manual_seed(1)).to(device)


def same(found, right):
    assert (found - right).norm() <= 1e-4 * right.norm() + 1e-6


def same_training(ours, found, eager, right):
    same(found, right)
    weights = torch.randn(right.shape, generator=torch.Generator().manual_seed(2)).to(right.device)
    (found * weights).sum().backward()
    (right * weights).sum().backward()
    for mine, theirs in zip(ours.parameters(), eager.parameters()):
        assert (mine.grad is None) == (theirs.grad is None)
        if theirs.grad is not None:
            assert (mine.grad - theirs.grad).norm() <= 1e-3 * theirs.grad.norm() + 1e-4


def padding(kind, device="cpu"):
    rows = {
        "none": ["111111111111"] * 2,
        "left": ["000001111111", "111111111111"],
        "right": ["111111111111", "111000000000"],
        "both": ["001111111000", "111111111110"],
        "holes": ["111001111011", "011111111111"],
    }[kind]
    return torch.tensor([[int(bit) for bit in row] for row in rows], device=device)


@pytest.mark.parametrize("side", ["none", "left", "right", "both", "holes"])
@pytest.mark.parametrize("kind", DECODERS)
def test_a_padded_batch_trains(kind, side, device, calls):
    ours, eager = pair(kind, DECODERS[kind], device)
    ids, mask = tokens(2, 12, device=device), padding(side, device)
    found, right = (model(ids, attention_mask=mask).logits[mask.bool()] for model in (ours, eager))
    same_training(ours, found, eager, right)
    assert len(calls) == 2
    assert all(("bool mask" in call) == (side == "holes") and "predicate" not in call for call in calls)


@pytest.mark.parametrize("packing", ["positions", "positions and a cache", "two rows", "collator", "checkpointed"])
@pytest.mark.parametrize("kind", DECODERS)
def test_packed_documents_train_as_if_alone(kind, packing, device, calls):
    ours, eager = pair(kind, DECODERS[kind], device)
    documents = tokens(sum(LENGTHS), device=device).split(LENGTHS)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=packing == "collator")
    batch = collate([{"input_ids": document.tolist()} for document in documents])
    batch = {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
    del batch["labels"]
    if packing == "two rows":
        batch = {name: value.view(2, -1) for name, value in batch.items()}
    if packing == "checkpointed":
        ours.train().gradient_checkpointing_enable()
    found = ours(**batch, use_cache=packing in ("positions and a cache", "collator")).logits.flatten(0, 1)
    right = torch.cat([eager(document[None]).logits[0] for document in documents])
    same_training(ours, found, eager, right)
    assert "packed sequences" in calls[1]
    assert not any("bool mask" in call or "predicate" in call for call in calls)


@pytest.mark.parametrize("side", ["none", "left", "holes"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation(kind, cache, side, device, calls, left):
    if (kind, cache) == ("llama4_text", "static") and transformers.__version__.startswith("5.17"):
        pytest.skip("this release fails with any attention")
    ids, mask = tokens(2, 12, device=device), padding(side, device)
    if side == "none":  # shorter than the window, so that the caches fill and then roll
        ids, mask = ids[:, :2], mask[:, :2]
    options = dict(max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True)
    found, right = (
        model.generate(ids, attention_mask=mask, cache_implementation=cache, disable_compile=True, **options)
        for model in pair(kind, DECODERS[kind], device)
    )
    same(torch.stack(found.logits), torch.stack(right.logits))
    assert len(calls) + left()["transformers decoding calls on a CPU left to torch"] == 12


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_step_of_decoding_reaches_the_kernels_as_lengths_alone(side, device, calls):
    ids, mask, logits = tokens(2, 12, device=device), padding(side, device), []
    for model in pair("llama", SIZES, device):  # with gradients on, a CPU takes the same path as a GPU
        cache = model(ids[:, :-1], attention_mask=mask[:, :-1]).past_key_values
        logits.append(model(ids[:, -1:], attention_mask=mask, past_key_values=cache).logits)
    same(*logits)
    assert calls[2:] == [Feature.PADDED.value] * 2


@pytest.mark.hopper
@pytest.mark.parametrize("batch", ["packed", "left", "right"])
def test_gemma4_trains_in_bfloat16_on_the_hopper_kernels(batch, monkeypatch):
    attend = _ops.attend
    monkeypatch.setattr(_ops, "attend", lambda call, return_lse: attend(call._replace(backend="hopper"), return_lse))
    settings = dict(GEMMA4, head_dim=256, global_head_dim=512, sliding_window=100, initializer_range=0.1)
    ours, eager = pair("gemma4_text", settings, "cuda")
    for layer in (*ours.model.layers, *eager.model.layers):
        layer.self_attn.q_norm.weight.data /= 8  # or random weights give logits at which bfloat16 keeps no digit
    ids, steps = tokens(2, 333, device="cuda"), torch.arange(333, device="cuda").expand(2, -1)
    real = {"packed": steps >= 0, "left": steps >= steps[0, [0, 150], None], "right": steps < steps[0, [7, 332], None]}
    inputs = dict(position_ids=steps % 150) if batch == "packed" else dict(attention_mask=real[batch])

    def step(model):
        logits = model(ids, use_cache=False, **inputs).logits[real[batch]].float()
        gradients = torch.autograd.grad(logits.logsumexp(-1).sum(), list(model.parameters()))
        return logits, torch.cat([gradient.flatten().float() for gradient in gradients])

    for right, plain, found in zip(step(eager), step(eager.bfloat16()), step(ours.bfloat16())):
        assert (found - right).norm() <= 2 * (plain - right).norm() < right.norm() / 5


class Logits(torch.nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, ids, mask, positions):
        return self.model(ids, attention_mask=mask, position_ids=positions, **self.options)[0]


def kept_in(graphs):
    return lambda graph, *_, **__: graphs.append(graph) or graph


def alone(model, ids, mask, positions):
    """The results for the real tokens, with each document run by itself."""
    rows = [(row[real], own[real]) for row, own, real in zip(ids, positions, mask.bool())]
    documents = [each for row, own in rows for each in row.tensor_split((own == 0).nonzero()[1:, 0].tolist())]
    return torch.cat([model(document[None])[0][0] for document in documents])


def packed_and_padded(period, side, device="cpu", length=24):
    mask = padding(side, device).repeat_interleave(length // 12, 1)
    return tokens(2, length, device=device), mask, (mask.cumsum(1) - 1) % period * mask


@pytest.mark.parametrize("side", ["left", "right", "holes"])
@pytest.mark.parametrize("kind", ["llama", "llama4_text", "eurobert", "bert", "layoutlm"])
def test_documents_stay_apart_in_a_padded_batch(kind, side, device, calls):
    if (kind, side) == ("llama4_text", "holes"):
        pytest.skip("its chunks count a hole as tokens")
    if (kind, side) == ("llama4_text", "left") and transformers.__version__.startswith("4.53"):
        pytest.skip("in this release its chunks count the padding too")
    auto = "AutoModelForCausalLM" if kind in DECODERS else "AutoModelForMaskedLM"
    skip_unless_served(kind)
    ours, eager = pair(kind, DECODERS.get(kind, dict(SIZES, mask_token_id=2)), device, auto)
    given = packed_and_padded(7, side, device)
    same_training(ours, Logits(ours)(*given)[given[1].bool()], eager, alone(eager, *given))
    assert ("packed sequences" in calls[-1]) == (side != "holes" and kind != "layoutlm")  # which makes its own mask


def skip_unless_served(kind):
    if transformers.__version__.startswith("4.") and kind not in DECODERS:
        pytest.skip("the model has attention classes of its own")


@pytest.mark.parametrize("kind", ["eurobert", "albert", "distilbert", "siglip_text_model"])
def test_an_encoder_keeps_a_collators_documents_apart(kind, device, calls):
    """All but EuroBERT show their positions to neither the mask function nor attention."""
    skip_unless_served(kind)
    ours, eager = pair(
        kind, dict(SIZES, mask_token_id=2), device, "SiglipTextModel" if "siglip" in kind else "AutoModel"
    )
    documents = tokens(sum(LENGTHS), device=device).split(LENGTHS)
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": each.tolist()} for each in documents])
    found = ours(batch["input_ids"].to(device), position_ids=batch["position_ids"].to(device))[0][0]
    same(found, torch.cat([eager(document[None])[0][0] for document in documents]))
    assert calls == ["packed sequences"] * 2


def test_documents_stay_apart_when_the_weights_are_asked_for():
    skip_unless_served("eurobert")
    ours = pair("eurobert", dict(SIZES, mask_token_id=2), auto="AutoModel")[0]
    weights = torch.stack(ours(tokens(1, 8), position_ids=torch.arange(8)[None] % 4, output_attentions=True).attentions)
    assert torch.equal(weights > 0, torch.block_diag(*[torch.ones(4, 4)] * 2).bool().expand_as(weights))


def test_positions_start_no_document_under_a_callers_own_mask():
    skip_unless_served("albert")
    given = tokens(2, 12), torch.zeros(2, 1, 12, 12), torch.arange(12)[None] % 5
    same(*(Logits(model)(*given) for model in pair("albert", SIZES, auto="AutoModel")))


def test_positions_that_skip_ahead_start_no_document():
    ours, eager = pair("llama", SIZES)
    given = tokens(2, 12), padding("left"), torch.arange(12)[None] ** 2
    same(*(Logits(model)(*given)[given[1].bool()] for model in (ours, eager)))


def test_cross_attention_is_not_cut_into_the_documents_of_its_queries():
    skip_unless_served("bert")
    ours, eager = pair("bert", dict(SIZES, is_decoder=True, add_cross_attention=True), auto="AutoModel")
    ids, states = tokens(1, 12), torch.randn(1, 12, 32)
    found = ours(ids, position_ids=torch.arange(12)[None] % 6, encoder_hidden_states=states)[0]
    same(found, torch.cat([eager(half, encoder_hidden_states=states)[0] for half in ids.chunk(2, 1)], 1))


def test_a_mask_that_is_used_again_follows_a_layers_positions():
    sizes = dict(batch_size=1, q_length=4, kv_length=4, q_offset=0, kv_offset=0, device="cpu")
    mask = adapter.attention_mask(mask_function=masking.causal_mask_function, **sizes)
    layer, positions, identity = torch.nn.Identity(), torch.tensor([[0, 1, 0, 1]]), torch.eye(4)[None, None]
    for refill, last_row in (([0, 1, 0, 1], [0, 0, 1, 1]), ([0, 0, 1, 2], [0, 1, 1, 1])):
        positions.data[0] = torch.tensor(refill)
        weights, _ = adapter.attention_forward(layer, identity * 0, identity, identity, mask, position_ids=positions)
        assert (weights[0, -1, 0] > 0).tolist() == last_row


@pytest.mark.parametrize("evicted", [0, 1])
@pytest.mark.parametrize("queries", [1, 3])
def test_one_layers_cache_is_shorter(evicted, queries, device):
    ours, eager = pair("llama", SIZES, device)
    ids, positions = tokens(2, 9 + queries, device=device), torch.arange(9, 9 + queries, device=device)[None]

    def last_logits(model):
        cache = model(ids[:, :9], use_cache=True).past_key_values
        if not hasattr(cache, "layers"):
            pytest.skip("this release's cache has no layers")
        layer = cache.layers[evicted]
        layer.keys, layer.values = layer.keys[:, :, 4:], layer.values[:, :, 4:]
        return model(ids[:, 9:], past_key_values=cache, position_ids=positions).logits

    def with_a_mask_that_fits(layer, args, kwargs):
        keys = 9 + queries - 4 * (layer.layer_idx == evicted)
        hidden = torch.full((1, 1, queries, keys), -1e30, device=device).triu(keys - queries + 1)
        return args, {**kwargs, "attention_mask": hidden}

    for layer in eager.model.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda *given: with_a_mask_that_fits(*given) if given[2]["hidden_states"].shape[1] < 9 else None,
            with_kwargs=True,
        )
    with torch.no_grad():
        same(last_logits(ours), last_logits(eager))


@pytest.mark.parametrize("attention", ["anyattn", "flash_anyattn", None])
def test_cross_attention_with_no_mask_sees_every_key(attention, device):
    settings = dict(SIZES, cross_attention_layers=[1], rope_scaling={"rope_type": "default", "rope_theta": 1e4})
    models = []
    for name in (attention, "eager"):
        torch.manual_seed(0)
        config = transformers.models.mllama.configuration_mllama.MllamaTextConfig(**copy.deepcopy(settings))
        models.append(transformers.MllamaTextModel._from_config(config, attn_implementation=name).to(device).eval())
        models[-1].layers[1].cross_attn_attn_gate.data.fill_(1)
    if "anyattn" not in models[0].config._attn_implementation:
        pytest.skip("this release's Mllama is left to transformers")
    states = torch.randn(2, 12, 32, device=device)
    same(*(model(tokens(2, 12, device=device), cross_attention_states=states)[0] for model in models))


def test_the_last_logits_need_only_the_last_rows_of_the_mask(monkeypatch):
    ours, eager = pair(
        "gemma4_text", dict(GEMMA4, num_hidden_layers=4, num_kv_shared_layers=2, layer_types=MIXED["layer_types"] * 2)
    )
    rows, dense = [], ModelMask.dense
    monkeypatch.setattr(ModelMask, "dense", lambda mask: rows.append(mask.shape[2]) or dense(mask))
    given = packed_and_padded(8, "left")
    with torch.no_grad():
        same(Logits(ours, logits_to_keep=2)(*given)[-1], alone(eager, *given)[-2:])
    assert set(rows) <= {2}


@pytest.mark.plain_memory
@pytest.mark.parametrize(("kind", "use_cache"), [("mistral", True), ("llama4_text", False), ("eurobert", False)])
def test_a_whole_model_compiles_as_one_graph_for_any_padding_and_packing(kind, use_cache, device):
    skip_unless_served(kind)
    settings = dict(DECODERS.get(kind, dict(SIZES, mask_token_id=2)), num_hidden_layers=1)
    ours = pair(kind, dict(settings, no_rope_layers=[1]), device, "AutoModel")[0]
    if kind == "llama4_text":  # the others cannot be checkpointed inside one graph with any attention
        ours.train().gradient_checkpointing_enable({"use_reentrant": False})
    twin, graphs = copy.deepcopy(ours), []
    torch._dynamo.reset()
    compiled = torch.compile(Logits(ours, use_cache=use_cache), backend=kept_in(graphs), fullgraph=True)
    for period, side in ((99, "left"), (7, "right"), (1, "none"), (5, "holes")):
        given = packed_and_padded(period, side, device)
        found, right = (run(*given)[given[1].bool()] for run in (compiled, Logits(twin, use_cache=use_cache)))
        same_training(ours, found, twin, right)
    assert len(graphs) == 1


def test_a_layer_that_is_compiled_alone_makes_one_call():
    (ours, eager), graphs = pair("llama", dict(SIZES, num_hidden_layers=1)), []
    torch._dynamo.reset()
    ours.model.layers[0].compile(backend=kept_in(graphs), fullgraph=True)
    for period in (7, 5, 9):
        given = packed_and_padded(period, "right")
        same(Logits(ours, use_cache=False)(*given)[given[1].bool()], alone(eager, *given))
    assert 1 <= len(graphs) <= 2  # the second has the number of documents as a symbol
    assert [sum("attend" in str(node.target) for node in each.graph.nodes) for each in graphs] == [1] * len(graphs)


def test_a_model_exports_for_any_length_and_padding():
    ours, eager = pair("llama", dict(SIZES, num_hidden_layers=1))
    lengths = [{1: torch.export.Dim("length", min=2, max=512)}] * 3
    model = Logits(ours, use_cache=False)
    exported = torch.export.export(model, packed_and_padded(99, "left"), dynamic_shapes=lengths, strict=False).module()
    for given in (packed_and_padded(99, "holes", length=12), packed_and_padded(7, "right", length=36)):
        same(exported(*given)[given[1].bool()], alone(eager, *given))


@pytest.mark.hopper
@pytest.mark.plain_memory
def test_a_compiled_model_reaches_the_hopper_kernels():
    ours = pair("llama", dict(SIZES, num_hidden_layers=1, head_dim=64, initializer_range=0.1), "cuda")[0].bfloat16()
    given, before = packed_and_padded(50, "right", "cuda", 240), _dispatch.served.copy()
    torch._dynamo.reset()
    found = torch.compile(Logits(ours, use_cache=False), backend="aot_eager", fullgraph=True)(*given)
    found.sum().backward()
    # A graph cannot read the mask, so each pass makes a call for the documents and one for the padded rows.
    assert _dispatch.served - before == {"hopper": 4}
    right = Logits(ours, use_cache=False)(*given)
    assert set(_dispatch.served - before) == {"hopper"}
    assert (found - right).norm() < 0.02 * right.norm()


def test_decoding_from_a_static_cache_compiles_as_one_graph():
    graphs = []
    config = transformers.CompileConfig(backend=kept_in(graphs), fullgraph=True)
    config._compile_all_devices = True
    ours, eager = pair("llama", dict(SIZES, num_hidden_layers=1))
    options = dict(attention_mask=padding("left"), max_new_tokens=8, do_sample=False, cache_implementation="static")
    found = ours.generate(tokens(2, 12), compile_config=config, **options)
    assert torch.equal(found, eager.generate(tokens(2, 12), **options))
    assert len(graphs) == 1


@pytest.mark.parametrize("static", [False, True])
def test_a_prompt_in_several_pieces(static, calls):
    if transformers.__version__.startswith("4.53"):
        pytest.skip("this release's caches take other arguments")
    ours, eager = pair("gemma2", DECODERS["gemma2"])
    ids = tokens(2, 12)
    cache = (
        transformers.StaticCache(ours.config, max_cache_len=16)
        if static
        else transformers.DynamicCache(config=ours.config)
    )
    with torch.no_grad():
        found = [ours(piece, past_key_values=cache).logits for piece in ids.split([2, 3, 1, 6], 1)]
        same(torch.cat(found, 1), eager(ids).logits)


@pytest.mark.parametrize("side", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("kind", ["bert", "modernbert", "t5"])
def test_encoders_and_cross_attention(kind, side, device):
    if transformers.__version__.startswith("4."):
        pytest.skip("the model has attention classes of its own")
    settings = dict(SIZES, num_key_value_heads=None, eos_token_id=2, cls_token_id=1, sep_token_id=2, local_attention=6)
    if kind == "t5":
        settings = dict(vocab_size=64, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    ours, eager = pair(kind, settings, device, "AutoModel")
    inputs = dict(input_ids=tokens(2, 12, device=device), attention_mask=padding(side, device))
    if kind == "t5":
        inputs["decoder_input_ids"] = tokens(2, 5, device=device)
    # Masked tokens still get outputs, which some retrieval models use.
    rows = inputs["attention_mask"].bool() if kind == "modernbert" else ...
    found, right = (model(**inputs).last_hidden_state[rows] for model in (ours, eager))
    same_training(ours, found, eager, right)


@pytest.mark.parametrize("images", [True, False])
@pytest.mark.parametrize(("side", "attention"), [("none", "anyattn"), ("left", "flash_anyattn")])
def test_gemma4_image_tokens_see_each_other(side, attention, images, device, calls):
    settings = dict(text_config=dict(GEMMA4, use_bidirectional_attention="vision"))
    ours, eager = pair("gemma4", settings, device, "AutoModelForImageTextToText", attention)
    kinds = torch.tensor([[0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 1, 1], [0, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0]], device=device)
    inputs = dict(attention_mask=padding(side, device), mm_token_type_ids=kinds * images)
    found, right = (
        model(tokens(2, 12, device=device), **inputs).logits[inputs["attention_mask"].bool()] for model in (ours, eager)
    )
    same_training(ours, found, eager, right)
    assert ["span" in call for call in calls] == [images, False]
    assert not any("bool mask" in call or "predicate" in call for call in calls)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_callers_own_4d_mask_is_all_that_counts(dtype):
    ours, eager = pair("llama", SIZES)
    keep = (torch.rand(2, 1, 12, 12, generator=torch.Generator().manual_seed(0)) < 0.5) | torch.eye(12).bool()
    additive = torch.zeros(keep.shape).masked_fill(~keep, torch.finfo(torch.float32).min)
    found = ours(tokens(2, 12), attention_mask=keep if dtype == torch.bool else additive).logits
    same_training(ours, found, eager, eager(tokens(2, 12), attention_mask=additive).logits)


@pytest.mark.parametrize("kind", ["bloom", "mpt", "xglm"])
def test_a_model_with_attention_of_its_own_gets_its_usual_mask(kind):
    with pytest.warns(UserWarning, match="compute attention by themselves"):
        ours, eager = pair(kind, dict(vocab_size=64, hidden_size=32, num_hidden_layers=1, num_attention_heads=4))
    same(*(model(tokens(2, 12), attention_mask=padding("left"), use_cache=False).logits for model in (ours, eager)))


def test_a_mask_that_is_no_structure_compiles_too():
    settings = dict(text_config=dict(GEMMA4, use_bidirectional_attention="vision"))
    ours, eager = pair("gemma4", settings, auto="AutoModelForImageTextToText")
    kinds = torch.tensor([[0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 1, 1], [0, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0]])
    given = dict(attention_mask=padding("left"), mm_token_type_ids=kinds, use_cache=False)
    torch._dynamo.reset()
    with torch.no_grad():
        models = torch.compile(ours, backend="eager", fullgraph=True), eager
        same(*(model(tokens(2, 12), **given).logits[padding("left").bool()] for model in models))


def drawn_mask(rng):
    """Arguments for a mask function, composed as transformers composes them."""
    batch, total = rng.randint(1, 3), rng.randint(1, 12)
    q_offset = rng.choice([0, rng.randrange(total)])
    kv_offset, spare = rng.randint(0, q_offset), rng.choice([0, 0, 3])

    def integers(low, high, count=total + spare):
        return torch.tensor([[rng.randint(low, high) for _ in range(count)] for _ in range(batch)])

    chunked = masking.chunked_causal_mask_function(rng.randint(1, 4), integers(0, 2, 1)[:, 0])
    function = base = rng.choice(
        [
            masking.causal_mask_function,
            masking.bidirectional_mask_function,
            masking.sliding_window_causal_mask_function(rng.randint(1, 5)),
            masking.sliding_window_bidirectional_mask_function(rng.randint(0, 3)),
            chunked,
        ]
    )
    for _ in range(rng.randint(0, 2)):
        ids = integers(-1, 1) if rng.random() < 0.3 else integers(0, 1).cumsum(1) - 1
        overlay = rng.choice(
            [
                masking.blockwise_overlay(ids),
                # Chunks start anew in each document, which the packed models above check.
                masking.causal_mask_function if base is chunked else masking.packed_sequence_mask_function(ids),
                masking.sliding_window_overlay(rng.randint(1, 4)),
                lambda b, h, q, kv: (q + kv + b) % 3 > 0,
            ]
        )
        function = rng.choice([masking.and_masks, masking.or_masks])(function, overlay)
    steps = torch.arange(total)
    left, right = steps >= integers(0, 4, 1), steps < total - integers(0, 4, 1)
    return dict(
        batch_size=batch,
        q_length=total - q_offset,
        kv_length=total + spare - kv_offset,
        q_offset=rng.choice([q_offset, torch.tensor(q_offset)]),
        kv_offset=kv_offset,
        mask_function=function,
        attention_mask=rng.choice([None, None, left, right, left & right, integers(0, 3, total) > 0]),
        device="cpu",
    )


@pytest.mark.skipif(not hasattr(masking, "blockwise_overlay"), reason="needs transformers 5")
def test_any_composed_mask_shows_exactly_the_keys_of_the_dense_one():
    for seed in range(400):
        arguments = drawn_mask(random.Random(seed))
        right = masking.sdpa_mask(**arguments, allow_is_causal_skip=False)[:, 0]
        batch, q_len, kv_len = right.shape
        identity = torch.eye(kv_len).expand(batch, 1, -1, -1)
        mask = adapter.attention_mask(**arguments)
        weights, _ = adapter.attention_forward(None, torch.zeros(batch, 1, q_len, kv_len), identity, identity, mask)
        assert torch.equal(weights[:, :, 0] > 0, right), f"seed {seed}"


def test_with_no_mask_only_the_calls_arguments_count():
    q, identity = torch.zeros(1, 1, 6, 6), torch.eye(6)[None, None]
    offsets = torch.tensor([0, 2, 6], dtype=torch.int32)

    def visible(**options):
        layer = torch.nn.Identity()
        layer.is_causal = True
        weights, _ = adapter.attention_forward(layer, q, identity, identity, None, **options)
        return " ".join("".join(str(int(weight > 0)) for weight in row) for row in weights[0, :, 0])

    assert visible(sliding_window=2) == " ".join(["111111"] * 6)
    assert visible(sliding_window=2, is_causal=True) == "100000 110000 011000 001100 000110 000011"
    packing = dict(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, max_length_q=torch.tensor(4), max_length_k=4)
    assert visible(is_causal=False, **packing) == "110000 110000 001111 001111 001111 001111"
    assert visible(position_bias=q, is_causal=True, **packing) == "100000 110000 001000 001100 001110 001111"
    with pytest.raises(NotImplementedError, match="block_table"):
        visible(block_table=offsets)
    with pytest.warns(UserWarning, match="output_attentions"):
        visible(output_attentions=True)


def test_the_name_is_registered_only_while_patched(patched):
    registries = transformers.AttentionInterface(), transformers.AttentionMaskInterface()
    assert all("anyattn" in registry for registry in registries)
    patched.undo()
    assert not any("anyattn" in name for registry in registries for name in registry)


@pytest.mark.parametrize("kind", ["none", "bool", "additive"])
@pytest.mark.parametrize("rows", [1, 6])
def test_indices_hide_keys_beside_a_layers_own_mask(rows, kind):
    torch.manual_seed(0)
    q, k, indices = torch.randn(2, 2, rows, 8), torch.randn(2, 2, 6, 8), torch.randint(-2, 9, (2, rows, 4))
    keep = (torch.rand(2, 1, rows, 6) < 0.7) | (torch.arange(6) == 0) | (kind == "none")
    indices[..., 0], mask = 0, {"none": None, "bool": keep, "additive": keep.float().log()}[kind]
    shown = keep & (indices[:, None, :, :, None] == torch.arange(6)).any(3)
    right = (q @ k.mT / 8**0.5).masked_fill(~shown, -torch.inf).softmax(3) @ k
    with torch.no_grad():
        same(adapter.attention_forward(torch.nn.Module(), q, k, k, mask, indices=indices)[0], right.transpose(1, 2))
    assert torch.equal(adapter._sparse.additive(indices, mask, 6, torch.float32) == 0, shown)
