"""The attention call of mistral-finetune: packed documents through xformers, in training.

With an xformers that lacks its CUDA operators it raises "No operator found for `memory_efficient_attention_forward`".

    anyattn run mistral_finetune.py [tokens]
"""

import sys

import torch
from xformers.ops.fmha import memory_efficient_attention
from xformers.ops.fmha.attn_bias import BlockDiagonalCausalMask

tokens = int(sys.argv[1]) if sys.argv[1:] else 32768
device = "cuda" if torch.cuda.is_available() else "cpu"

lengths = [tokens * percent // 100 for percent in (25, 19, 15, 12, 9, 7, 5, 3, 2, 1)]
lengths.append(tokens - sum(lengths))
mask = BlockDiagonalCausalMask.from_seqlens(lengths)
q, k, v = (torch.randn(1, tokens, 32, 128, dtype=torch.float16, device=device, requires_grad=True) for _ in "qkv")
d_out = torch.randn_like(q)


def step() -> tuple[torch.Tensor, ...]:
    out = memory_efficient_attention(q, k, v, mask)
    return out, *torch.autograd.grad(out, (q, k, v), d_out)


if __name__ == "__main__":
    print("output and gradients:", *(tuple(tensor.shape) for tensor in step()))
