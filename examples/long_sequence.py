"""Train a small Llama on one long sequence that is split over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/long_sequence.py

Each rank uses its own GPU, or the CPU where there are too few. The text is the documentation that ships with Python,
one token a byte. The losses are the same for any number of ranks. It needs transformers.
"""

from __future__ import annotations

import argparse
import os
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

from anyattn import parallel

IGNORED = -100


def sharded_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, scaling: float, sharding: parallel.Sharding, **_: Any
) -> tuple[Tensor, None]:
    """transformers builds no mask for a name that has no mask function, and passes on the model's extra keywords."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    out = parallel.attention(q, k, v, group=None, layout="zigzag", seqs=sharding.seqs, causal=True, scale=scaling)
    return out, None


def train(tokens: int, steps: int, device: torch.device) -> None:
    AttentionInterface.register("sharded", sharded_attention)
    sizes = dict(hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2)
    config = LlamaConfig(
        vocab_size=256, num_key_value_heads=1, max_position_embeddings=tokens, attn_implementation="sharded", **sizes
    )
    torch.manual_seed(0)  # the same weights on every rank
    model = LlamaForCausalLM(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    text = torch.tensor(list("".join(topics.values()).encode()))
    sharding = parallel.Sharding(tokens, group=None, layout="zigzag")
    positions = sharding.positions(device)[None]
    for step in range(steps):
        # Targets are shifted before sharding: a token's successor may live on another rank.
        whole = text[(step * tokens + torch.arange(tokens + 1)) % len(text)].to(device)
        inputs, targets = sharding.shard(whole[:-1], 0), sharding.shard(whole[1:], 0, fill=IGNORED)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(inputs[None], position_ids=positions, use_cache=False, sharding=sharding).logits[0]
        loss = cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="sum") / tokens
        loss.backward()
        for share in (loss.detach(), *(parameter.grad for parameter in model.parameters())):
            dist.all_reduce(share)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {loss.item():.5f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, help="in the sequence (default: 131072 on GPUs, 2048 on CPUs)")
    parser.add_argument("--steps", type=int, default=20, help="default: %(default)s")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, such as: torchrun --standalone --nproc-per-node 2 " + parser.prog)
    gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    tokens = (131072 if gpus else 2048) if options.tokens is None else options.tokens
    if tokens < 1 or options.steps < 1:
        parser.error("--tokens and --steps must be 1 or more")
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if gpus else "gloo")
    try:
        train(tokens, options.steps, torch.device("cuda" if gpus else "cpu"))
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
