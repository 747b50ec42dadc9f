"""The host time that each drop-in adds to a warm call.

Each call is timed in turn with the `anyattn.attention` call that does the same work on prepared arguments. The tensors
are tiny, so the time is the host's. The budget is 15 microseconds, and the exit status says whether all are within it.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Callable

import torch
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import anyattn
from anyattn import Sequences, attention, masks
from anyattn._bench.timing import synchronize
from anyattn.compat import flash_attn, infllm, megatron, sdpa, transformer_engine, transformers, xformers

BUDGET = 15.0
LENGTHS, HEADS, DIM, BURST = [6, 10], 2, 64, 10
Call = Callable[[], object]


def pairs(device: torch.device) -> Iterator[tuple[str, Call, Call]]:
    """A name, a call through the drop-in, and the direct call."""
    tokens, longest = sum(LENGTHS), max(LENGTHS)
    x = torch.randn(1, tokens, HEADS, DIM, device=device, dtype=torch.bfloat16 if device.type == "cuda" else None)
    flat, by_head, by_token = x[0], x.transpose(1, 2), x.transpose(0, 1)
    offsets = torch.tensor([0, LENGTHS[0], tokens], dtype=torch.int32, device=device)
    seqs = Sequences.from_offsets(offsets, max_q_len=longest)
    plain, causal = partial(attention, x, x, x), partial(attention, x, x, x, causal=True)
    packed = partial(attention, flat, flat, flat, seqs=seqs, causal=True)

    heads_first = by_head.contiguous()
    items, one_head = heads_first[0], heads_first[0, :, :, None]
    by_item = partial(attention, one_head, one_head, one_head)
    yield "sdpa", partial(sdpa.scaled_dot_product_attention, by_head, by_head, by_head, is_causal=True), causal
    yield "sdpa, patched", partial(scaled_dot_product_attention, by_head, by_head, by_head, is_causal=True), causal
    yield "sdpa, patched, contiguous", partial(scaled_dot_product_attention, *[heads_first] * 3), by_item
    yield "sdpa, patched, rank 3", partial(scaled_dot_product_attention, items, items, items), by_item
    keep = torch.ones(1, 1, tokens, tokens, dtype=torch.bool, device=device).tril()
    with_mask = partial(sdpa.scaled_dot_product_attention, by_head, by_head, by_head, keep)
    yield "sdpa, bool mask", with_mask, partial(plain, mask=keep)
    varlen = (flat, flat, flat, offsets, offsets, longest, longest)
    yield "sdpa, varlen_attn", partial(sdpa.varlen_attn, *varlen, window_size=(-1, 0)), packed

    yield "flash_attn_func", partial(flash_attn.flash_attn_func, x, x, x, causal=True), causal
    yield "flash_attn_varlen_func", partial(flash_attn.flash_attn_varlen_func, *varlen, causal=True), packed
    token, used = x[:, :1], offsets[1:2]
    decode = partial(attention, token, x, x, seqs=Sequences.from_padding(kv_used=used))
    with_cache = partial(flash_attn.flash_attn_with_kvcache, token, x, x, cache_seqlens=used)
    yield "flash_attn_with_kvcache", with_cache, decode
    yield "flash_attn 3", partial(flash_attn.fa3.flash_attn_func, x, x, x, causal=True), causal

    efficient = partial(xformers.ops.memory_efficient_attention, x, x, x)
    blocks = xformers.ops.fmha.attn_bias.BlockDiagonalCausalMask.from_seqlens(LENGTHS, device=device)
    yield "xformers", efficient, plain
    yield "xformers, block diagonal", partial(efficient, blocks), packed
    yield "xformers, 5-D", partial(xformers.ops.memory_efficient_attention, *[x.unsqueeze(2)] * 3), plain

    layer = partial(transformers.attention_forward, torch.nn.Identity(), by_head, by_head, by_head)
    yield "transformers, no mask", partial(layer, None, is_causal=False), plain
    try:
        from transformers.masking_utils import causal_mask_function
    except ImportError:
        print("transformers is not installed, so its masks are left out")
    else:
        sizes = dict(batch_size=1, q_length=tokens, kv_length=tokens, q_offset=0, kv_offset=0)
        mask = partial(transformers.attention_mask, mask_function=causal_mask_function, device=device, **sizes)
        positions = torch.cat([torch.arange(length, device=device) for length in LENGTHS])[None]
        yield "transformers, causal", partial(layer, mask()), causal
        yield "transformers, packed", partial(layer, mask().told(positions, is_cross=False)), packed

    module = transformer_engine.DotProductAttention(HEADS, DIM)
    thd = dict(qkv_format="thd", cu_seqlens_q=offsets, cu_seqlens_kv=offsets)
    thd.update(max_seqlen_q=longest, max_seqlen_kv=longest)
    yield "transformer_engine", partial(module, by_token, by_token, by_token), causal
    yield "transformer_engine, thd", partial(module, flat, flat, flat, attn_mask_type="padding_causal", **thd), packed

    config = SimpleNamespace(
        num_attention_heads=HEADS,
        tensor_model_parallel_size=1,
        context_parallel_size=1,
        attention_dropout=0.0,
        window_size=None,
        params_dtype=x.dtype,
        use_cpu_initialization=device.type == "cpu",
    )
    core = megatron.CoreAttention(config, 1, SimpleNamespace(name="causal"))
    parameters = SimpleNamespace(cu_seqlens_q_padded=None, cu_seqlens_kv_padded=None, **thd)
    yield "megatron", partial(core, by_token, by_token, by_token, None), causal
    yield "megatron, packed", partial(core, flat, flat, flat, None, packed_seq_params=parameters), packed

    def stage() -> None:
        stages = infllm.MultiStageDotProductionAttention(shape, x.dtype, device)
        stages.append(by_head, by_head, by_head, sliding_window=4)

    shape = by_head.shape
    yield "infllm, one stage", stage, partial(attention, x, x, x, mask=masks.band(3, 0), return_lse=True)


def microseconds(call: Call, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(BURST):
        call()
    return (time.perf_counter() - start) / BURST * 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help=f"of {BURST} calls each way (default: %(default)s)")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be 1 or more")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}, torch {torch.__version__}")
    print(f"{'median microseconds':<28}{'direct':>8}{'added':>8}")
    worst = 0.0
    # With torch's kernels on, the patch would leave calls this small to them.
    with anyattn.patch("sdpa"), sdpa_kernel([]):
        for name, adapted, direct in pairs(device):
            adapted(), direct()
            times = [(microseconds(direct, device), microseconds(adapted, device)) for _ in range(rounds)]
            added = statistics.median(through - base for base, through in times)
            worst = max(worst, added)
            base = statistics.median(base for base, _ in times)
            print(f"{name:<28}{base:>8.1f}{added:>8.1f}{'  over budget' * (added >= BUDGET)}", flush=True)
    return int(worst >= BUDGET)


if __name__ == "__main__":
    raise SystemExit(main())
