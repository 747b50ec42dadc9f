"""torch's attention with only its flash kernel enabled, on an input which that kernel never takes: 3-D and float32.

It warns "Torch was not compiled with flash attention" on some builds, and raises "No available kernel" on a GPU.

    anyattn run flash_only_sdpa.py [tokens]
"""

import sys

import torch
from torch.nn.functional import scaled_dot_product_attention

tokens = int(sys.argv[1]) if sys.argv[1:] else 10
device = "cuda" if torch.cuda.is_available() else "cpu"

q, k, v = (torch.randn(3, tokens, 128, device=device, requires_grad=True) for _ in "qkv")
d_out = torch.randn_like(q)


def step() -> tuple[torch.Tensor, ...]:
    with torch.backends.cuda.sdp_kernel(enable_flash=True, enable_math=False, enable_mem_efficient=False):
        out = scaled_dot_product_attention(q, k, v)
    return out, *torch.autograd.grad(out, (q, k, v), d_out)


if __name__ == "__main__":
    print("output and gradients:", *(tuple(tensor.shape) for tensor in step()))
