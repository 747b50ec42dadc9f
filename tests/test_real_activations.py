"""Every backend against float64 on what a pretrained model passes to attention, forward and backward.

The tensors are kept in pytest's cache, so only the first run needs the model.
"""

import runpy
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

import anyattn
from harness.compare import run
from harness.drawing import Inputs

MODEL, LAYERS, TOKENS = "HuggingFaceTB/SmolLM2-135M", (0, 12, 29), 160


def captured():
    """For each of LAYERS: q, k, v and the output's gradient, for two texts and two of the model's three KV heads."""
    transformers, seen = pytest.importorskip("transformers"), {}

    def spy(module, q, k, v, mask, **_):
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        out = anyattn.attention(q, k, v, causal=True)
        seen[module.layer_idx] = q, k, v, out
        return out, None

    transformers.AttentionInterface.register("spy", spy)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="spy").float()
    except OSError as error:
        pytest.skip(f"{MODEL} is not available: {error}")
    ids = torch.tensor([tokenizer(topics[name][:4000])["input_ids"][:TOKENS] for name in ("class", "formatstrings")])
    loss = model(ids, labels=ids, use_cache=False).loss * 2**10  # scaled, as for float16 training
    gradients = torch.autograd.grad(loss, [seen[layer][3] for layer in LAYERS])
    return {
        layer: [tensor.detach()[:, :, : tensor.shape[2] * 2 // 3].clone() for tensor in (*seen[layer][:3], d_out)]
        for layer, d_out in zip(LAYERS, gradients)
    }


@pytest.fixture(scope="module")
def activations(request):
    if not hasattr(request.config, "cache"):
        return captured()
    file = request.config.cache.mkdir("activations") / f"{MODEL.split('/')[1]}-{TOKENS}-{LAYERS}.pt"
    if not file.exists():
        torch.save(captured(), file)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_real_activations(activations, target, layer, dtype):
    """Sequence-first, as Megatron stores them. Wider heads repeat the features, under a scale that keeps the logits."""
    copies = target.dim // 64
    q, k, v, d_out = (
        tensor.transpose(0, 1).repeat(1, 1, 1, copies).to(target.device, dtype).transpose(0, 1)
        for tensor in activations[layer]
    )
    inputs = Inputs(q, k, v, {"causal": True, "scale": 1 / (8 * copies)}, d_out)
    target.check_inputs(inputs)
    alone = run(target.attention, Inputs(q[1:], k[1:], v[1:], inputs.options, d_out[1:]))
    for name, together in run(target.attention, inputs).items():
        distance = (together[1:].float() - alone[name]).norm() / alone[name].float().norm()
        assert distance <= max(1e-5, 2 * torch.finfo(dtype).eps), name


def test_bfloat16_training_follows_float32_as_torchs_kernel_does(capsys):
    main = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "convergence.py"))["main"]
    assert main("--steps 20 --seeds 1 --tokens 32 --dim 16 --device cpu".split()) == 0
    theirs, ours = ([float(x) for x in line.split()[-4:]] for line in capsys.readouterr().out.splitlines()[-2:])
    assert ours[1] < ours[0] - 2 and 0 < ours[2] < 3 * theirs[2]
