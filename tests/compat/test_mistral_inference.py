"""mistral_inference, unedited, generating with its rotating cache."""

import importlib.util
import sys

import pytest
import torch
from torch.testing import assert_close

import anyattn

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("mistral_inference"), reason="needs mistral_inference")

PROMPTS = [[5, 9, 2, 7, 1, 3, 8, 4, 6], [11, 4, 12, 13, 2, 9, 17]]


@pytest.fixture
def patched():
    with anyattn.patch("xformers"):
        yield
    for name in [name for name in sys.modules if name.startswith("mistral_inference")]:
        del sys.modules[name]


def plain_attention(window):
    """For one whole sequence, with no cache and nothing of xformers."""

    def attend(q, k, v, bias):
        distance = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
        scores = torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5
        weights = scores.masked_fill((distance < 0) | (distance >= (window or 99)), -torch.inf).softmax(-1)
        return torch.einsum("bhij,bjhd->bihd", weights, v).contiguous()

    return attend


@pytest.mark.parametrize(("window", "chunk_size"), [(None, None), (4, None), (4, 3), (None, 5)])
def test_generation(patched, monkeypatch, window, chunk_size):
    from mistral_inference import transformer_layers
    from mistral_inference.args import TransformerArgs
    from mistral_inference.generate import generate
    from mistral_inference.transformer import Transformer

    torch.manual_seed(0)
    sizes = {"dim": 32, "n_layers": 2, "head_dim": 24, "hidden_dim": 48, "n_heads": 4, "n_kv_heads": 2}
    model = Transformer(TransformerArgs(**sizes, norm_eps=1e-5, vocab_size=40, max_batch_size=2, sliding_window=window))
    with monkeypatch.context() as hostile:  # the cache is allocated with torch.empty
        hostile.setattr(torch, "empty", lambda *a, empty=torch.empty, **k: empty(*a, **k).fill_(float("nan")))
        tokens, logprobs = generate(PROMPTS, model, max_tokens=6, temperature=0.0, chunk_size=chunk_size)

    monkeypatch.setattr(transformer_layers, "memory_efficient_attention", plain_attention(window))
    for prompt, new, found in zip(PROMPTS, tokens, logprobs):
        whole = torch.tensor(prompt + new)
        with torch.inference_mode():
            right = model.forward(whole, [len(whole)]).log_softmax(-1)[:-1]
        assert right[len(prompt) - 1 :].argmax(-1).tolist() == new
        assert_close(torch.tensor(found), right.gather(1, whole[1:, None])[:, 0])
