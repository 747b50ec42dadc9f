"""xformers on `[batch, tokens, groups, heads, dim]` in float32. The original has no backward pass for it.

With an xformers built for another torch it raises "No operator found for `memory_efficient_attention_forward`".

    anyattn run xformers_5d.py [tokens]
"""

import sys

import torch
import xformers.ops

tokens = int(sys.argv[1]) if sys.argv[1:] else 1024
device = "cuda" if torch.cuda.is_available() else "cpu"

q, k, v = (torch.randn(1, tokens, 8, 4, 128, device=device, requires_grad=True) for _ in "qkv")
d_out = torch.randn_like(q)


def step() -> tuple[torch.Tensor, ...]:
    out = xformers.ops.memory_efficient_attention(q, k, v)
    return out, *torch.autograd.grad(out, (q, k, v), d_out)


if __name__ == "__main__":
    print("output and gradients:", *(tuple(tensor.shape) for tensor in step()))
