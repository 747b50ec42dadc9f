"""Unmodified libraries and pretrained models through the SDPA patch, against their own reference path."""

import pytest
import torch

import anyattn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pretrained(auto, name):
    try:
        return getattr(pytest.importorskip("transformers"), auto).from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def same(found, right):
    assert (found - right).norm() <= 2e-5 * right.norm()


def with_gradient(function, x):
    out = function(x)
    return out, *torch.autograd.grad(out.square().sum(), x)


def test_a_diffusers_attention_block(calls):
    pytest.importorskip("diffusers")
    from diffusers.models.attention import BasicTransformerBlock
    from diffusers.models.attention_processor import AttnProcessor

    block = BasicTransformerBlock(80, num_attention_heads=2, attention_head_dim=40, cross_attention_dim=24)
    x, text = torch.randn(2, 33, 80, requires_grad=True), torch.randn(2, 7, 24)
    padding = -10000.0 * (torch.arange(7) >= torch.tensor([7, 3])[:, None, None])

    def run(x):
        return block(x, encoder_hidden_states=text, encoder_attention_mask=padding)

    with anyattn.patch("sdpa"):
        found = with_gradient(run, x)
    for attention in (block.attn1, block.attn2):
        attention.set_processor(AttnProcessor())
    for pair in zip(found, with_gradient(run, x)):
        same(*pair)
    assert len(calls) == 2


def test_a_diffusers_vae_with_its_one_512_wide_head(calls):
    diffusers = pytest.importorskip("diffusers")
    vae = diffusers.AutoencoderKL(block_out_channels=(512,), layers_per_block=1)
    image = torch.randn(1, 3, 6, 6, requires_grad=True)
    with anyattn.patch("sdpa"):
        found = with_gradient(lambda x: vae(x).sample, image)
    vae.set_default_attn_processor()
    for pair in zip(found, with_gradient(lambda x: vae(x).sample, image)):
        same(*pair)
    assert [call.q.shape for call in calls] == [(1, 36, 1, 512)] * 2


def test_pretrained_dinov2(calls):
    model, image = pretrained("AutoModel", "facebook/dinov2-small"), torch.randn(2, 3, 98, 98)
    with torch.no_grad():
        with anyattn.patch("sdpa"):
            found = model(image).last_hidden_state
        model.set_attn_implementation("eager")
        same(found, model(image).last_hidden_state)
    assert len(calls) == 12


def test_pretrained_gpt2_generates_from_a_padded_batch(calls):
    model, tokenizer = (pretrained(auto, "openai-community/gpt2") for auto in ("AutoModelForCausalLM", "AutoTokenizer"))
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    batch = tokenizer(["Attention is", "The quick brown fox jumps over the"], padding=True, return_tensors="pt")
    options = dict(max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True)
    with anyattn.patch("sdpa"):
        found = model.generate(**batch, **options)
    model.set_attn_implementation("eager")
    right = model.generate(**batch, **options)
    assert torch.equal(found.sequences, right.sequences)
    same(torch.stack(found.logits), torch.stack(right.logits))
    assert len(calls) == 12 * 4
