"""The error of `quantize=True` and of a float8 cache, on drawn data and inside a pretrained model.

An error is the relative L2 distance from float64 attention on the bfloat16 inputs, over sampled rows. The float8 cache
is e4m3, and each KV head has a scale that takes its largest value to 448. The exit status is 1 if `quantize=True` is
above 0.045 on drawn data. On a CPU, `quantize=True` runs in full precision.
"""

from __future__ import annotations

import argparse
import itertools
import math
import statistics
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

import anyattn
from anyattn._cli import shape, tables

WAYS = ("bfloat16", "quantize", "float8 cache")
LIMIT, OFFSET, ROWS, TEXTS = 0.045, 8.0, 128, 4


def stored(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The tensor in float8, and its scales, `[sequences, kv_heads]`."""
    scale = tensor.abs().amax((1, 3)).float().clamp(min=1e-30) / 448
    return (tensor / scale[:, None, :, None]).to(torch.float8_e4m3fn), scale


def attend(way: str, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    if way == "float8 cache":
        (k, k_scale), (v, v_scale) = stored(k), stored(v)
        options["kv_scale"] = k_scale, v_scale
    if way == "quantize":
        options["quantize"] = True
        if q.is_cuda and "in full precision" in (plan := str(anyattn.explain(q, k, v, **options))):
            raise SystemExit(f"quantize=True would not use eight bits for q of shape {tuple(q.shape)}:\n{plan}")
    return anyattn.attention(q, k, v, **options)


def errors(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None = None) -> list[float]:
    """Of each way."""
    tokens, dim = q.shape[1], q.shape[3]
    rows = torch.randperm(tokens, generator=torch.Generator().manual_seed(0))[:ROWS].to(q.device)
    grouped = q[:, rows].double().unflatten(2, (k.shape[2], -1))
    scores = torch.einsum("brkgd,bckd->bkgrc", grouped, k.double()) * (scale or dim**-0.5)
    if causal:
        scores.masked_fill_(torch.arange(tokens, device=q.device) > rows[:, None], -math.inf)
    exact = torch.einsum("bkgrc,bckd->brkgd", scores.softmax(-1), v.double()).flatten(2, 3)
    found = (attend(way, q, k, v, causal=causal, scale=scale)[:, rows] for way in WAYS)
    return [float((out - exact).norm() / exact.norm()) for out in found]


def on_drawn_data(tokens: int, long: int, device: torch.device) -> bool:
    """Whether `quantize=True` stays within its limit."""
    lines, within = [["data", "tokens", "dim", "mask", *WAYS]], True
    kinds = ("normal", TEXTS, tokens, 8), ("offset keys", TEXTS, tokens, 8), ("normal", 1, long, 2)
    for (data, batch, length, heads), dim, causal in itertools.product(kinds, (64, 128), (True, False)):
        like: Any = {"generator": torch.Generator(device).manual_seed(0), "device": device}
        q, k, v = torch.randn(3, batch, length, heads, dim, **like)
        if data == "offset keys":
            k += OFFSET * torch.randn(heads, dim, **like)
        found = errors(q.bfloat16(), k.bfloat16(), v.bfloat16(), causal)
        within &= found[WAYS.index("quantize")] <= LIMIT
        lines.append([data, str(length), str(dim), "causal" if causal else "full", *(f"{x:.4f}" for x in found)])
    print(tables.aligned(lines), flush=True)
    return within


def in_a_model(name: str, tokens: int, device: torch.device) -> None:
    import transformers

    layers: list[list[float]] = []

    def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, scaling: Any = None, **_: Any) -> Any:
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        if way == "bfloat16":  # so that a layer's error holds none of the earlier layers'
            layers.append(errors(q, k, v, True, scaling))
        return attend(way, q, k, v, causal=True, scale=scaling), None

    transformers.AttentionInterface.register("eight_bits", attention)
    ids = transformers.AutoTokenizer.from_pretrained(name)("\n".join(topics.values()), verbose=False)["input_ids"]
    if len(ids) < TEXTS * tokens:
        raise SystemExit(f"the text has {len(ids)} tokens, so --tokens can be at most {len(ids) // TEXTS}")
    ids = torch.tensor(ids[: TEXTS * tokens], device=device).view(TEXTS, tokens)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eight_bits", dtype="bfloat16")
    model.to(device)
    perplexities = []
    for way in WAYS:  # noqa: B007, for `attention` reads it
        perplexities.append(math.exp(model(ids, labels=ids, use_cache=False).loss))
    if not layers:
        raise SystemExit(f"the layers of {name} compute attention by themselves")
    lines = [["", "mean error", "worst error", "in layer", "perplexity"]]
    for way, found, perplexity in zip(WAYS, zip(*layers), perplexities):
        worst = max(found)
        lines.append(
            [way, f"{statistics.mean(found):.4f}", f"{worst:.4f}", str(found.index(worst)), f"{perplexity:.4f}"]
        )
    print(f"\n{name}, {len(layers)} layers, {TEXTS} x {tokens} tokens of pydoc_data.topics\n{tables.aligned(lines)}")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M",
        metavar="NAME_OR_FOLDER",
        help="one with plain causal attention, or none (%(default)s)",
    )
    add("--tokens", type=shape.count, default=4096, metavar="N", help=f"of each of {TEXTS} sequences (%(default)s)")
    add("--long", type=shape.count, default="200K", metavar="N", help="tokens of the long sequence (%(default)s)")
    add("--device", type=shape.present_device, help="such as cpu or cuda:1 (the GPU if there is one)")
    arguments = parser.parse_args(argv)
    device = arguments.device or shape.present_device()
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device}, where quantize has no effect"
    print(f"{card}; torch {torch.__version__}")
    with torch.no_grad():
        within = on_drawn_data(arguments.tokens, arguments.long, device)
        if arguments.model != "none":
            in_a_model(arguments.model, arguments.tokens, device)
    return int(not within)


if __name__ == "__main__":
    raise SystemExit(main())
