"""One tensor-parallel rank of Gemma 4 under TransformerEngine: a sliding layer at head dim 256, a full one at 512.

TransformerEngine has no fused kernel at 512, and its unfused one raises "CUDA out of memory".

    anyattn run gemma4_rank.py [longest sequence]
"""

import sys

import torch

try:
    from transformer_engine.pytorch import DotProductAttention
except ImportError:  # the patch gives the real class this one's forward
    from anyattn.compat.transformer_engine import DotProductAttention

longest = int(sys.argv[1]) if sys.argv[1:] else 5743
device = "cuda" if torch.cuda.is_available() else "cpu"

lengths = [length * longest // 5743 for length in (5743, 5120, 4801, 4333)]
cu_seqlens = torch.tensor([0, *lengths], device=device).cumsum(0, dtype=torch.int32)
max_seqlen = cu_seqlens.diff().max()
packing = {
    "cu_seqlens_q": cu_seqlens,
    "cu_seqlens_kv": cu_seqlens,
    "max_seqlen_q": max_seqlen,
    "max_seqlen_kv": max_seqlen,
}
settings = {"num_gqa_groups": 1, "qkv_format": "thd", "attn_mask_type": "padding_causal", "softmax_scale": 1.0}


def layer(dim: int, left: int) -> tuple[torch.nn.Module, list[torch.Tensor], torch.Tensor]:
    """The module; q, k and v; and the gradient of the output."""
    *inputs, d_out = (torch.randn(sum(lengths), heads, dim, device=device).bfloat16() for heads in (2, 1, 1, 2))
    module = DotProductAttention(2, dim, window_size=(left, 0), **settings)
    return module, [tensor.requires_grad_() for tensor in inputs], d_out.flatten(1)


layers = [layer(256, 1023 * longest // 5743), layer(512, -1)]


def step() -> tuple[torch.Tensor, ...]:
    results = []
    for module, inputs, d_out in layers:
        out = module(*inputs, **packing)
        results += [out, *torch.autograd.grad(out, inputs, d_out)]
    return tuple(results)


if __name__ == "__main__":
    print("outputs and gradients:", *(tuple(tensor.shape) for tensor in step()))
