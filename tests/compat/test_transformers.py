"""Tiny random models against transformers' own eager attention."""

import copy
import random

import pytest
import torch

import anyattn
from anyattn import _ops
from anyattn._device import CARDS
from anyattn._problem import problem_of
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


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def calls(monkeypatch, no_shortcuts):
    """The features of each attention call. Building a dense mask fails the test."""
    seen, attend = [], _ops.attend

    def spy(call, *rest):
        seen.append(", ".join(feature.value for feature in problem_of(call, CARDS["cpu"], False).features))
        return attend(call, *rest)

    monkeypatch.setattr(_ops, "attend", spy)
    monkeypatch.setattr(ModelMask, "dense", lambda self: pytest.fail("a dense mask was built"))
    return seen


def pair(kind, settings, device="cpu", auto="AutoModelForCausalLM"):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    models = []
    for name in ("anyattn", "eager"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings))
        models.append(getattr(transformers, auto).from_config(config, attn_implementation=name).to(device).eval())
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
    assert all(("bool mask" in call) == (side in ("both", "holes")) and "predicate" not in call for call in calls)


@pytest.mark.parametrize("packing", ["positions", "positions and a cache", "two rows", "collator", "checkpointed"])
@pytest.mark.parametrize("kind", DECODERS)
def test_packed_documents_train_as_if_alone(kind, packing, device, calls):
    if (kind, packing) == ("llama4_text", "positions and a cache"):
        pytest.skip("with a cache, Llama 4 shows its positions to neither the mask function nor attention")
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
def test_generation(kind, cache, side, device, calls):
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
    assert len(calls) == 12


@pytest.mark.hopper
@pytest.mark.parametrize("batch", ["packed", "left", "right"])
def test_gemma4_trains_in_bfloat16_on_the_hopper_kernels(batch, monkeypatch, no_shortcuts):
    attend = _ops.attend
    monkeypatch.setattr(_ops, "attend", lambda call, _, return_lse: attend(call, "hopper", return_lse))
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


def test_a_compiled_model_follows_each_packing():
    ours, eager = pair("mistral", dict(DECODERS["mistral"], num_hidden_layers=1))
    compiled, ids = torch.compile(ours, backend="aot_eager"), tokens(1, 12)
    for lengths in ([5, 7], [9, 3]):
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        found = compiled(ids, position_ids=positions, use_cache=False).logits
        right = torch.cat([eager(document).logits for document in ids.split(lengths, 1)], 1)
        same_training(ours, found, eager, right)


def test_decoding_from_a_static_cache_compiles_as_one_graph():
    graphs = []
    config = transformers.CompileConfig(backend=lambda graph, *_, **__: graphs.append(graph) or graph, fullgraph=True)
    config._compile_all_devices = True
    ours, eager = pair("llama", dict(SIZES, num_hidden_layers=1))
    options = dict(attention_mask=padding("left"), max_new_tokens=8, do_sample=False, cache_implementation="static")
    found = ours.generate(tokens(2, 12), compile_config=config, **options)
    assert torch.equal(found, eager.generate(tokens(2, 12), **options))
    assert 1 <= len(graphs) <= 2  # the second has the position as a symbol


@pytest.mark.parametrize("static", [False, True])
def test_a_prompt_in_several_pieces(static, calls):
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
@pytest.mark.parametrize("side", ["none", "left"])
def test_gemma4_image_tokens_see_each_other(side, images, device, calls):
    settings = dict(text_config=dict(GEMMA4, use_bidirectional_attention="vision"))
    ours, eager = pair("gemma4", settings, device, "AutoModelForImageTextToText")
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
    ours, eager = pair(kind, dict(vocab_size=64, hidden_size=32, num_hidden_layers=1, num_attention_heads=4))
    same(*(model(tokens(2, 12), attention_mask=padding("left"), use_cache=False).logits for model in (ours, eager)))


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


def test_with_no_mask_the_layers_own_arguments_count():
    q, identity = torch.zeros(1, 1, 6, 6), torch.eye(6)[None, None]
    offsets = torch.tensor([0, 2, 6], dtype=torch.int32)

    def visible(**options):
        weights, _ = adapter.attention_forward(torch.nn.Identity(), q, identity, identity, None, **options)
        return " ".join("".join(str(int(weight > 0)) for weight in row) for row in weights[0, :, 0])

    assert visible(sliding_window=2) == "100000 110000 011000 001100 000110 000011"
    assert visible(sliding_window=2, is_causal=False) == "110000 111000 011100 001110 000111 000011"
    packing = dict(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, max_length_q=torch.tensor(4), max_length_k=4)
    assert visible(is_causal=False, **packing) == "110000 110000 001111 001111 001111 001111"
    assert visible(position_bias=q, **packing) == "100000 110000 001000 001100 001110 001111"
    with pytest.raises(NotImplementedError, match="block_table"):
        visible(block_table=offsets)
    with pytest.warns(UserWarning, match="output_attentions"):
        visible(output_attentions=True)


def test_the_name_is_registered_only_while_patched(patched):
    registries = transformers.AttentionInterface(), transformers.AttentionMaskInterface()
    assert all("anyattn" in registry for registry in registries)
    patched.undo()
    assert not any("anyattn" in registry for registry in registries)
