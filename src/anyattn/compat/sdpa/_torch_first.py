"""Which calls the SDPA patch leaves to torch, because its own kernel is right and at least as fast.

The plan cannot serve these through `blocked`: the host time of a call into anyattn is itself the loss, and `blocked`
checks torch's results, which on a GPU means waiting for them.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..._device import describe
from ..._plan import select
from ..._problem import Feature, Problem, Stage

_MATH, _FLASH, _EFFICIENT = 0, 1, 2  # torch's SDPBackend; the rest, such as cuDNN, are like flash
_HAS_GROUPED_HEADS = _ZEROES_EMPTY_ROWS = torch.__version__ >= "2.5"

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
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> bool:
    fallback = torch._C._get_math_sdp_enabled()
    if not (fallback or (torch._C._get_flash_sdp_enabled() and query.dim() == 4)):
        return False
    if (scale is not None and not scale > 0) or not (_ordinary(query) and _ordinary(key) and _ordinary(value)):
        return False
    if mask is not None and (is_causal or not _ZEROES_EMPTY_ROWS or not _ordinary(mask)):
        return False
    if not query.is_cuda:
        return (
            not (is_causal or dropout_p or query.requires_grad or key.requires_grad or value.requires_grad)
            and query.dtype is torch.float32
            and key.shape[-2] >= _FEWEST_CPU_KEYS
            and query.shape[-3:-2] == key.shape[-3:-2]  # `blocked` is faster on grouped heads
            and _choice(query, key, value, mask, dropout_p, is_causal, enable_gqa, fallback) == _FLASH
        )
    device = describe(query.device)
    choice = _choice(query, key, value, mask, dropout_p, is_causal, enable_gqa, fallback)
    if choice is None or (device.capability < (8, 0) and query.dtype is torch.bfloat16):
        return False
    kv_len, dim = key.shape[-2], query.shape[-1]
    products = query.numel() * kv_len
    small = products * (2 if is_causal else 4) < _OUTLASTS.get(choice, _OUTLASTS[_FLASH])
    if choice == _MATH:
        return small and products <= _MOST_MATH_ELEMENTS * dim and key.numel() <= _MOST_MATH_ELEMENTS
    if small:
        return True
    features = {Feature.DROPOUT} if dropout_p else set()
    if mask is not None:
        features.add(Feature.DENSE_MASK if mask.dtype is torch.bool else Feature.BIAS)
    problem = Problem(device, query.dtype, int(dim), int(value.shape[-1]), frozenset(features))
    backend = select.choose(problem, Stage.FORWARD, None).backend
    if choice == _EFFICIENT or Feature.DENSE_MASK in features:  # our kernels skip the tiles that a bool mask hides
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


def _choice(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, grouped: bool, fallback: bool
) -> int | None:
    """The kernel that torch would run, or None if that is not known. `fallback` says that the math kernel is on."""
    # Asking raises if no enabled kernel fits, and a tracer's tensors always get the answer "math".
    if type(q) is Tensor and fallback:
        if grouped:
            return torch._fused_sdp_choice(q, k, v, mask, dropout, causal, enable_gqa=True)
        return torch._fused_sdp_choice(q, k, v, mask, dropout, causal)
    if q.is_cuda and _HAS_GROUPED_HEADS and mask is None:
        cuda = torch.backends.cuda
        if cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, dropout, causal, grouped)):
            return _FLASH
    return None
