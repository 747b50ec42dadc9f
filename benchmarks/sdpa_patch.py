"""Calls that torch's `scaled_dot_product_attention` already serves, with and without `anyattn.patch("sdpa")`.

The time is the wall clock's over a run of calls, so it is the host's or the device's, whichever is longer.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
from typing import Callable, NamedTuple
from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention

import anyattn
from anyattn import _ops
from anyattn._bench.timing import wall_time

ROUNDS = 7


class Shape(NamedTuple):
    batch: int
    heads: int
    q_len: int
    kv_len: int
    dim: int
    masking: str = "none"  # or causal, padding (bool, causal too) or bias (additive, a head each)
    train: bool = False
    kv_heads: int | None = None
    float32: bool = False


SHAPES = {
    "decode, small": Shape(1, 12, 1, 256, 64),
    "decode, padded": Shape(16, 32, 1, 4096, 128, "padding", kv_heads=8),
    "decode, short pad": Shape(4, 12, 1, 256, 64, "padding"),
    "decode, long": Shape(4, 32, 1, 32768, 128, kv_heads=8),
    "prefill": Shape(1, 32, 4096, 4096, 128, "causal", kv_heads=8),
    "prefill, padded": Shape(4, 32, 1024, 1024, 128, "padding"),
    "prefill, bias": Shape(2, 32, 2048, 2048, 128, "bias"),
    "vision": Shape(64, 12, 197, 197, 64),
    "diffusion": Shape(2, 10, 4096, 4096, 64),
    "diffusion, text": Shape(2, 10, 4096, 77, 64),
    "video": Shape(1, 24, 16384, 16384, 128),
    "autoencoder": Shape(1, 1, 4096, 4096, 512),
    "train, small": Shape(8, 12, 128, 128, 64, "causal", True),
    "train, vision": Shape(256, 12, 197, 197, 64, "none", True),
    "train, 1K": Shape(16, 12, 1024, 1024, 64, "causal", True),
    "train, 4K": Shape(2, 32, 4096, 4096, 128, "causal", True, 8),
    "train, 16K": Shape(1, 16, 16384, 16384, 256, "causal", True),
    "train, float32": Shape(2, 32, 2048, 2048, 128, "causal", True, float32=True),
    "train, padded": Shape(4, 32, 2048, 2048, 128, "padding", True),
    "train, short pad": Shape(8, 12, 512, 512, 64, "padding", True),
    "train, bias": Shape(16, 12, 1024, 1024, 64, "bias", True),
}


def for_a_cpu(shape: Shape) -> Shape:
    return shape._replace(
        batch=min(shape.batch, 2 if shape.q_len < 1024 else 1),
        q_len=min(shape.q_len, 1024),
        kv_len=min(shape.kv_len, 1024 if shape.q_len > 1 else 4096),
    )


def call_of(shape: Shape, device: torch.device) -> Callable[[], object]:
    batch, heads, q_len, kv_len, dim, masking, train, kv_heads, float32 = shape
    like = dict(device=device, dtype=torch.bfloat16 if device.type == "cuda" and not float32 else torch.float32)
    sizes = (q_len, heads), *[(kv_len, kv_heads or heads)] * 2
    operands = [torch.randn(batch, *size, dim, **like).transpose(1, 2).requires_grad_(train) for size in sizes]
    options = dict(is_causal=masking == "causal", enable_gqa=kv_heads is not None)
    if masking == "padding":
        real = torch.arange(kv_len) < torch.linspace(kv_len, kv_len // 2, batch).view(batch, 1, 1, 1)
        options["attn_mask"] = real.expand(-1, -1, q_len, -1).tril(kv_len - q_len).to(device)
    elif masking == "bias":
        options["attn_mask"] = torch.randn(1, heads, q_len, kv_len, **like)
    upstream = torch.randn_like(operands[0])

    def call() -> object:
        out = scaled_dot_product_attention(*operands, **options)
        return torch.autograd.grad(out, operands, upstream) if train else out

    return call


def microseconds(call: Callable[[], object], device: torch.device, seconds: float) -> tuple[float, float]:
    """Without and with the patch: medians of rounds in which the two take turns, since the host's speed wanders."""
    call()
    count = max(1, int(seconds / ROUNDS / wall_time(call, device)))

    def run() -> None:
        for _ in range(count):
            call()

    def once(patched: bool) -> float:
        with anyattn.patch("sdpa") if patched else contextlib.nullcontext():
            for _ in range(3):  # until anyattn has its tapes
                call()
            return wall_time(run, device) / count * 1e6

    plain, patched = zip(*[(once(False), once(True)) for _ in range(ROUNDS)])
    return statistics.median(plain), statistics.median(patched)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rows whose names hold one of these")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each figure (default: %(default)s)")
    options = parser.parse_args(arguments)
    names = [name for name in SHAPES if any(word in name for word in options.words or [""])]
    if not names:
        parser.error(f"no row has such a name; they are {'; '.join(SHAPES)}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    card = f"{torch.cuda.get_device_name()}, bfloat16" if device.type == "cuda" else "CPU, float32"
    print(f"{card}, torch {torch.__version__}")
    titles = f"{'torch':>10}{'patched':>10}{'speed':>7}  run by"
    print(f"{'microseconds':<18}{'batch, heads, queries, keys, dim':<34}{titles}")
    for name in names:
        shape = SHAPES[name] if device.type == "cuda" else for_a_cpu(SHAPES[name])
        call = call_of(shape, device)
        with anyattn.patch("sdpa"), mock.patch.object(_ops, "attend", wraps=_ops.attend) as ours:
            call()
        plain, patched = microseconds(call, device, options.seconds)
        times = f"{plain:>10.0f}{patched:>10.0f}{plain / patched:>7.2f}"
        print(f"{name:<18}{str(shape[:5])[1:-1]:<34}{times}  {'anyattn' if ours.called else 'torch'}", flush=True)


if __name__ == "__main__":
    main()
