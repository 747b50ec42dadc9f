"""Which calls the SDPA patch leaves to torch, because its own kernel is right and at least as fast.

The plan cannot serve these through `blocked`: the host time of a call into anyattn is itself the loss, and `blocked`
checks torch's results, which on a GPU means waiting for them.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._device import describe
from .._plan import select
from .._problem import Feature, Problem, Stage

_MATH, _FLASH, _EFFICIENT = 0, 1, 2  # torch's SDPBackend; the rest, such as cuDNN, are like flash
_HAS_GROUPED_HEADS = torch.__version__ >= "2.5"

# The forward FLOPs that keep each kernel busy on an H100 for longer than anyattn's host time.
_OUTLASTS = {_MATH: 1e9, _FLASH: 1e11, _EFFICIENT: 2e10}
_MOST_MATH_ELEMENTS = 1 << 22  # of the scores, and of the keys: the math kernel stores the one and repeats the other
_FEWEST_HOPPER_KEYS = 2048  # below this, and at head dims up to 64, cuDNN is about as fast at any size
_FEWEST_CPU_KEYS = 64  # with fewer keys than a vector holds, the CPU kernel hides NaN
_OFFSETS, _GRID = 1 << 31, 65535


def torch_is_better(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> bool:
    """Never with a mask: torch's kernels give wrong rows and gradients when a row's scores are all very negative."""
    if attn_mask is not None or (scale is not None and not scale > 0):
        return False
    if not (torch._C._get_math_sdp_enabled() or (torch._C._get_flash_sdp_enabled() and query.dim() == 4)):
        return False
    if not (_ordinary(query) and _ordinary(key) and _ordinary(value)):
        return False
    if not query.is_cuda:
        return (
            not (is_causal or dropout_p or query.requires_grad or key.requires_grad or value.requires_grad)
            and query.dtype is torch.float32
            and key.shape[-2] >= _FEWEST_CPU_KEYS
            and query.shape[-3:-2] == key.shape[-3:-2]  # `blocked` is faster on grouped heads
            and _choice(query, key, value, dropout_p, is_causal, enable_gqa) == _FLASH
        )
    device, choice = describe(query.device), _choice(query, key, value, dropout_p, is_causal, enable_gqa)
    if choice is None or (device.capability < (8, 0) and query.dtype is torch.bfloat16):
        return False
    kv_len, dim = key.shape[-2], query.shape[-1]
    products = query.numel() * kv_len
    small = products * (2 if is_causal else 4) < _OUTLASTS.get(choice, _OUTLASTS[_FLASH])
    if choice == _MATH:
        return small and products <= _MOST_MATH_ELEMENTS * dim and key.numel() <= _MOST_MATH_ELEMENTS
    if small:
        return True
    features = frozenset({Feature.DROPOUT} if dropout_p else ())
    problem = Problem(device, query.dtype, int(dim), int(value.shape[-1]), features)
    backend = select.choose(problem, Stage.FORWARD, None).backend
    if choice == _EFFICIENT:
        return backend == "blocked"
    return backend != "hopper" or dim <= 64 or kv_len < _FEWEST_HOPPER_KEYS


def _ordinary(tensor: Tensor) -> bool:
    """torch's kernels fail on empty or misaligned tensors, on offsets past 32 bits, and past a grid axis's size."""
    shape = tensor.shape
    return (
        len(shape) > 1
        and 0 < tensor.numel() < _OFFSETS
        and tensor.storage_offset() % 8 == 0
        and tensor.stride(-2) * shape[-2] < _OFFSETS
        and (len(shape) != 4 or (shape[0] <= _GRID and shape[1] <= _GRID))
    )


def _choice(query: Tensor, key: Tensor, value: Tensor, dropout: float, causal: bool, grouped: bool) -> int | None:
    """The kernel that torch would run, or None if that is not known."""
    # Asking raises if no enabled kernel fits, and a tracer's tensors always get the answer "math".
    if type(query) is Tensor and torch._C._get_math_sdp_enabled():
        if grouped:
            return torch._fused_sdp_choice(query, key, value, None, dropout, causal, enable_gqa=True)
        return torch._fused_sdp_choice(query, key, value, None, dropout, causal)
    if query.is_cuda and _HAS_GROUPED_HEADS:
        cuda = torch.backends.cuda
        if cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, dropout, causal, grouped)):
            return _FLASH
    return None
