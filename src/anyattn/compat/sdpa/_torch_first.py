"""Which calls the SDPA patch leaves to torch, because its own kernel takes them and is at least as fast.

The plan cannot serve these through `blocked`: the host time of a call into anyattn is itself the loss, and `blocked`
checks torch's results, which on a GPU means waiting for them.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._backends.blocked.torch_kernels import CPU_KEYS_THAT_SHOW_NAN
from ..._device import describe
from ..._plan import select
from ..._problem import Feature, Problem, Stage

_MATH, _FLASH, _EFFICIENT, _CUDNN = 0, 1, 2, 3  # torch's SDPBackend. From cuDNN on, they are as fast as flash
_HAS_GROUPED_HEADS = _ZEROES_EMPTY_ROWS = torch.__version__ >= "2.5"

# The forward FLOPs that keep each kernel busy on an H100 for longer than anyattn's host time.
_OUTLASTS = {_MATH: 1e9, _FLASH: 1e11, _EFFICIENT: 2e10}
_MOST_MATH_ELEMENTS = 1 << 22  # of the scores, and of the keys: the math kernel stores the one and repeats the other
_FEWEST_HOPPER_KEYS = 2048  # below this, and at head dims up to 64, cuDNN is about as fast at any size
_OFFSETS = 1 << 31
_GRID = 65535  # the most blocks on the axes of the batch and the heads
_math_enabled, _flash_enabled = torch._C._get_math_sdp_enabled, torch._C._get_flash_sdp_enabled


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
    """Only shapes are read. With the values that are hard for torch, the result is what it was without the patch."""
    if forward_ad._current_level >= 0 or (mask is not None and mask.dtype is not torch.bool):
        return False  # torch's kernels have no JVP, and go wrong on a row that an additive mask hides
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        # Nor have they second derivatives. A program asks for those by leaving only the math kernel on.
        fused = _flash_enabled() or torch._C._get_mem_efficient_sdp_enabled()
        if not (fused and query.is_cuda and query.dim() == value.dim() == 4) or _backend(query, value) != "blocked":
            return False
    fallback = _math_enabled()
    # Asking for torch's choice raises if no enabled kernel fits, and a tracer's tensors always get the answer "math".
    may_ask = fallback and type(query) is Tensor
    if not (fallback or (_flash_enabled() and query.dim() == 4)):
        return False
    shape, kv_shape = query.shape, key.shape
    if (scale is not None and not scale > 0) or (len(shape) == 4 and (shape[0] > _GRID or shape[1] > _GRID)):
        return False
    try:
        q_len, kv_len, dim = shape[-2], kv_shape[-2], shape[-1]
        if not (_ordinary(query, q_len) and _ordinary(key, kv_len) and _ordinary(value, kv_len)):
            return False
        if mask is not None and (is_causal or not _ZEROES_EMPTY_ROWS or not _ordinary(mask, mask.shape[-2])):
            return False
    except IndexError:  # a rank below 2
        return False
    if not query.is_cuda:
        return (
            not (is_causal or dropout_p)
            and query.dtype is torch.float32
            and kv_len >= CPU_KEYS_THAT_SHOW_NAN
            and shape[-3:-2] == kv_shape[-3:-2]  # `blocked` is faster on grouped heads
            and _choice(query, key, value, mask, dropout_p, is_causal, enable_gqa, may_ask) == _FLASH
        )
    device = describe(query.device)
    if device.capability[0] < 8 and query.dtype is torch.bfloat16:
        return False
    products = query.numel() * kv_len
    flops = products * (2 if is_causal else 4)
    # Even the slowest kernel is quick enough for these, which saves the time of asking for torch's choice.
    small = flops < _OUTLASTS[_MATH] and products // dim <= _MOST_MATH_ELEMENTS and key.numel() <= _MOST_MATH_ELEMENTS
    cudnn_fails = mask is not None and not _cudnn_zeroes_empty_rows()
    if small and may_ask and not cudnn_fails:
        return True
    choice = _choice(query, key, value, mask, dropout_p, is_causal, enable_gqa, may_ask)
    if choice is None or choice == _MATH or (choice == _CUDNN and cudnn_fails):
        return small and choice == _MATH
    if flops < _OUTLASTS.get(choice, _OUTLASTS[_FLASH]):
        return True
    features = [Feature.DROPOUT] * bool(dropout_p) + [Feature.DENSE_MASK] * (mask is not None)
    backend = _backend(query, value, *features)
    if choice == _EFFICIENT or mask is not None:  # our kernels skip the tiles that a mask hides
        return backend == "blocked"
    return backend != "hopper" or dim <= 64 or kv_len < _FEWEST_HOPPER_KEYS


def _backend(query: Tensor, value: Tensor, *features: Feature) -> str:
    dims = int(query.shape[-1]), int(value.shape[-1])
    return _planned(Problem(describe(query.device), query.dtype, *dims, frozenset(features)))


@cache
def _planned(problem: Problem) -> str:
    return select.choose(problem, Stage.FORWARD, None).backend


def additive(mask: Tensor, query: Tensor) -> Tensor:
    """0 and -inf, in one kernel. For cuDNN torch would write a finite number, and a hidden row would come out wrong."""
    return torch.log(mask, out=query.new_empty(mask.shape))


@cache
def _cudnn_zeroes_empty_rows() -> bool:
    """Rows of -inf. 9.19 is the oldest version on which that was measured."""
    return hasattr(torch._C, "_cudnn") and torch._C._cudnn.getVersionInt() >= 91900


def _ordinary(tensor: Tensor, rows: int) -> bool:
    """torch's kernels fail on empty or misaligned tensors, and on offsets past 32 bits."""
    return 0 < tensor.numel() < _OFFSETS and tensor.storage_offset() % 8 == 0 and tensor.stride()[-2] * rows < _OFFSETS


def _choice(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, grouped: bool, may_ask: bool
) -> int | None:
    """The kernel that torch would run, or None if that is not known."""
    if may_ask:
        if grouped:
            return torch._fused_sdp_choice(q, k, v, mask, dropout, causal, enable_gqa=True)
        return torch._fused_sdp_choice(q, k, v, mask, dropout, causal)
    if q.is_cuda and _HAS_GROUPED_HEADS and mask is None:
        cuda = torch.backends.cuda
        if cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, dropout, causal, grouped)):
            return _FLASH
    return None
