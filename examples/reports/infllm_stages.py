"""One chunk of InfLLM on Mistral 7B: a local window with key scores, then older blocks, under one softmax.

On a V100, which has no bfloat16, InfLLM's own kernel crashes Triton's compiler.

    anyattn run infllm_stages.py [window]
"""

import sys

import torch

try:
    from inf_llm.attention.dot_production_attention import get_multi_stage_dot_production_attention
except ImportError:  # InfLLM is installed from its source tree; this is what the patch puts there
    from anyattn.compat.infllm import get_multi_stage_dot_production_attention

window = int(sys.argv[1]) if sys.argv[1:] else 4096
device = "cuda" if torch.cuda.is_available() else "cpu"

chunk, older = window // 8, window * 17 // 32
local_q, global_q = torch.randn(2, 1, 32, chunk, 128, device=device).bfloat16()
local_k, local_v = torch.randn(2, 1, 8, window + chunk, 128, device=device).bfloat16()
global_k, global_v = torch.randn(2, 1, 8, older, 128, device=device).bfloat16()
offset = window + older - chunk  # the newest of the older keys are still inside the first queries' windows
Attention, _ = get_multi_stage_dot_production_attention(True)


def step() -> tuple[torch.Tensor, ...]:
    attention = Attention(local_q.shape, local_q.dtype, local_q.device)
    attention.append(local_q, local_k, local_v, sliding_window=window, get_score=True)
    attention.append(
        global_q, global_k, global_v, sliding_window=(offset, window), complement_sliding_window=True, end=True
    )
    out, scores = attention.get_result()
    return out, scores[0]


if __name__ == "__main__":
    print("output and key scores:", *(tuple(tensor.shape) for tensor in step()))
