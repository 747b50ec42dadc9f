"""A packed training step of transformers' Gemma 4 with the attention shapes of 26B-A4B, beside `sdpa`.

Six layers (five sliding, one full), random weights, and a small feed-forward and vocabulary. A step is forward,
backward and nothing else. The documents are those of `anyattn bench`, scaled to `--tokens`.
"""

from __future__ import annotations

import argparse
import gc
import itertools
import statistics
from typing import Any

import torch
import transformers

import anyattn
from anyattn._bench.timing import peak_memory, wall_time
from anyattn._bench.workloads import DOCUMENTS
from anyattn.compat import transformers as adapter

VOCABULARY = 1024
IMPLEMENTATIONS = ("anyattn", "sdpa")


def build(device: torch.device) -> Any:
    config = transformers.Gemma4TextConfig(
        hidden_size=2816,
        num_hidden_layers=6,
        layer_types=["sliding_attention"] * 5 + ["full_attention"],
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=256,
        sliding_window=1024,
        num_global_key_value_heads=2,
        global_head_dim=512,
        attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
        intermediate_size=512,
        vocab_size=VOCABULARY,
        use_cache=False,
    )
    torch.manual_seed(0)
    with device:
        model = transformers.Gemma4ForCausalLM(config)
    return model.to(torch.bfloat16 if device.type == "cuda" else torch.float32).train()


def packed_batch(tokens: int, device: torch.device) -> dict[str, torch.Tensor]:
    ends = sorted({0, *(end * tokens // sum(DOCUMENTS) for end in itertools.accumulate(DOCUMENTS))})
    positions = torch.cat([torch.arange(end - start) for start, end in zip(ends, ends[1:])])[None].to(device)
    ids = torch.randint(1, VOCABULARY, (1, tokens), generator=torch.Generator().manual_seed(0)).to(device)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


def print_plans(model: Any, batch: dict[str, torch.Tensor]) -> None:
    """The plan of each kind of call that the model really makes."""
    plans: list[str] = []

    def explaining(*operands: torch.Tensor, **options: Any) -> torch.Tensor:
        out = anyattn.attention(*operands, **options)
        plans.append(str(anyattn.explain(*operands, **options)))
        return out

    adapter.attention = explaining
    try:
        model(**batch).loss.backward()
    finally:
        adapter.attention = anyattn.attention
    for plan in dict.fromkeys(plans):
        print(f"{plans.count(plan)} of {len(plans)} layers on {plan}", flush=True)


def measure(model: Any, batch: dict[str, torch.Tensor], repeats: int) -> str:
    device, losses = model.device, []

    def step() -> None:
        loss = model(**batch).loss
        loss.backward()
        losses.append(loss.detach())

    try:
        model.zero_grad()
        step()
        norm = torch.stack([p.grad.float().norm() for p in model.parameters() if p.grad is not None]).norm()
        times: list[float] = []
        peak = peak_memory(lambda: times.extend(wall_time(step, device) * 1e3 for _ in range(repeats)), device) or 0
    except torch.cuda.OutOfMemoryError:
        return "out of memory"
    spread = f"{min(times):.1f} to {max(times):.1f}"
    return f"{statistics.median(times):>10.1f}{spread:>22}{peak / 2**30:>10.2f}{losses[0]:>10.4f}{norm:>15.4f}"


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768 if device.type == "cuda" else 256)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=IMPLEMENTATIONS, help="leave the other out")
    options = parser.parse_args()
    if options.tokens < 32 or options.repeats < 1:
        parser.error("--tokens must be 32 or more, and --repeats 1 or more")

    anyattn.patch("transformers")
    model, batch = build(device), packed_batch(options.tokens, device)
    card = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}, {model.dtype}")
    print(f"{options.tokens} tokens in {int((batch['position_ids'] == 0).sum())} documents", flush=True)
    model.set_attn_implementation("anyattn")
    print_plans(model, batch)
    print("Peak memory is beyond the weights and their gradients.")
    print(f"{'':<10}{'step, ms':>10}{'range':>22}{'peak, GiB':>10}{'loss':>10}{'gradient norm':>15}")
    for name in [options.only] if options.only else IMPLEMENTATIONS:
        model.set_attn_implementation(name)
        print(f"{name:<10}{measure(model, batch, options.repeats)}", flush=True)
        gc.collect()


if __name__ == "__main__":
    main()
