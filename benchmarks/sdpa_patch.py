"""Calls that torch's `scaled_dot_product_attention` already serves, with and without `anyattn.patch("sdpa")`.

The time is the wall clock's over a run of calls, so it is the host's or the device's, whichever is longer.
A table ahead of the times gives the errors of torch's fused kernels on hard masks, which a call left to them keeps.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
from collections.abc import Iterator
from typing import Callable, NamedTuple
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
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


def hard_masks() -> Iterator[tuple[str, list[torch.Tensor], torch.Tensor]]:
    """A name; q, k, v and the upstream gradient; and the mask."""
    torch.manual_seed(0)
    plain = list(torch.randn(4, 1, 2, 192, 64))
    causal, last_row = torch.ones(192, 192, dtype=torch.bool).tril(), (torch.arange(192) == 191)[:, None]
    yield "bool, causal", plain, causal
    yield "bool, empty row", plain, causal & ~last_row
    for name, fill in (("-inf", -torch.inf), ("finfo.min", torch.finfo(torch.bfloat16).min), ("-1e9", -1e9)):
        yield f"row of {name}", plain, torch.zeros(192, 192).masked_fill(~causal | last_row, fill)
    for logit in (120, 12000):
        q, k, v, upstream = (tensor.clone() for tensor in plain)
        q[..., 0], k[..., 0] = 1, -8 * logit
        yield f"bool, logits -{logit}", [q, k, v, upstream], causal
    q, upstream = torch.randn(2, 4, 14, 1, 64)
    k, v = torch.randn(2, 4, 14, 300, 64)
    real = torch.arange(300) >= torch.tensor([0, 9, 130, 290]).view(4, 1, 1, 1)
    yield "decode, logits 5000", [q * 70, k * 70, v, upstream], real


def print_errors(device: torch.device) -> None:
    """The largest error of the output and of the gradients, over the largest value, against float64."""
    kernels = {"cudnn": SDPBackend.CUDNN_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION}
    kernels = kernels if device.type == "cuda" else {"flash": SDPBackend.FLASH_ATTENTION}

    def results(kernel: SDPBackend, tensors: list[torch.Tensor], mask: torch.Tensor) -> list[torch.Tensor]:
        operands = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
        with sdpa_kernel(kernel):
            out = scaled_dot_product_attention(*operands, mask if mask.dtype == torch.bool else mask.to(tensors[0]))
        gradients = torch.autograd.grad(out, operands, tensors[3])
        return [out.detach().double(), torch.cat([each.flatten() for each in gradients]).double()]

    print(f"{'errors':<22}" + "".join(f"{name + ' output':>18}{'gradients':>11}" for name in kernels))
    for name, tensors, mask in hard_masks():
        tensors, mask = [tensor.to(device, torch.bfloat16) for tensor in tensors], mask.to(device)
        right, line = results(SDPBackend.MATH, [tensor.double() for tensor in tensors], mask), f"{name:<22}"
        for kernel in kernels.values():
            try:
                found = results(kernel, tensors, mask)
            except RuntimeError:
                line += f"{'refused':>18}{'':>11}"
            else:
                out, gradients = ((a - b).abs().max() / b.abs().max() for a, b in zip(found, right))
                line += f"{out:>18.1e}{gradients:>11.1e}"
        print(line, flush=True)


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
    if not options.words:
        print_errors(device)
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
