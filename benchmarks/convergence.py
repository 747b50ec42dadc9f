"""How closely bfloat16 training follows float32, with anyattn and with torch's own kernel.

A small transformer learns the documentation that ships with Python, one token a byte. The runs of one seed share their
first weights and their batches. The float32 run uses torch's kernel.
"""

from __future__ import annotations

import argparse
from functools import partial
from pydoc_data.topics import topics
from typing import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import anyattn
from anyattn._cli import shape, tables, versions
from anyattn._device import describe

HEADS, BATCH = 2, 8
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def sdpa(*operands: Tensor) -> Tensor:
    return scaled_dot_product_attention(*(x.transpose(1, 2) for x in operands), is_causal=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, width: int, dim: int, attend: Attend) -> None:
        super().__init__()
        self.attend, self.out = attend, nn.Linear(HEADS * dim, width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * HEADS * dim))
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.out(self.attend(*self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2)).flatten(2))
        return x + self.mlp(x)


def losses(attend: Attend, half: bool, seed: int, arguments: argparse.Namespace, device: torch.device) -> Tensor:
    torch.manual_seed(seed)
    width, text = 128, torch.tensor(list("".join(topics.values()).encode()), device=device)
    blocks = [Block(width, arguments.dim, attend) for _ in range(2)]
    trunk = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, 256))
    model = nn.ModuleList([nn.Embedding(256, width), nn.Embedding(arguments.tokens, width), trunk]).to(device)
    optimizer, found = torch.optim.AdamW(model.parameters(), lr=2e-3), []
    for starts in torch.randint(len(text) - arguments.tokens, (arguments.steps, BATCH, 1)).to(device):
        ids = text[starts + torch.arange(arguments.tokens + 1, device=device)]
        with torch.autocast(device.type, torch.bfloat16, enabled=half):
            logits = trunk(model[0](ids[:, :-1]) + model[1].weight)
        loss = cross_entropy(logits.float().flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("steps", 200), ("seeds", 3), ("tokens", 256), ("dim", 128)):
        parser.add_argument(f"--{name}", type=shape.count, default=default, help="default: %(default)s")
    parser.add_argument("--backend", action="append", help="repeat it for several (default: the plan's)")
    parser.add_argument("--device")
    arguments = parser.parse_args(argv)
    device = shape.present_device(arguments.device)
    print(f"{describe(device)}; {versions.line(versions.versions())}", flush=True)
    runs: dict[str, tuple[Attend, bool]] = {"torch, float32": (sdpa, False), "torch, bfloat16": (sdpa, True)}
    for name in arguments.backend or [None]:
        runs[f"{name or 'anyattn'}, bfloat16"] = partial(anyattn.attention, causal=True, backend=name), True
    curves = {
        name: torch.stack([losses(*run, seed, arguments, device) for seed in range(arguments.seeds)])
        for name, run in runs.items()
    }
    lines = [["", "first loss", "last loss", "mean distance from float32", "largest"]]
    for name, curve in curves.items():
        apart = (curve - curves["torch, float32"]).abs()
        figures = curve[:, 0].mean(), curve[:, -1].mean(), apart.mean(), apart.max()
        lines.append([name, *(f"{figure:.5f}" for figure in figures)])
    print(tables.aligned(lines))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
