"""The patch: our kernel behind torch's operator, and our functions in torch's modules."""

from __future__ import annotations

import warnings
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._patching import Patcher
from ._function import scaled_dot_product_attention
from ._torch_first import additive, torch_is_better
from ._varlen import varlen_attn, varlen_attn_out

_run_kernel = torch.ops.aten.scaled_dot_product_attention.default._op_dk  # `decompose`, less its host time
_transforming = torch._C._are_functorch_transforms_active
_TORCHS_KERNEL = torch._C.DispatchKey.CompositeImplicitAutograd


def _kernel(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **keywords: Any) -> Tensor:
    """What the operator runs once it is patched. A program that leans on torch's plain operators keeps them.

    `rest` is `attn_mask`, `dropout_p` and `is_causal`, less trailing defaults, which would take time to hand back.
    """
    wrapped = type(query) is not Tensor and hasattr(query, "__tensor_flatten__")  # DTensor and the like
    if not (wrapped or _transforming()):
        if torch_is_better(query, key, value, *rest, **keywords):
            if rest and rest[0] is not None and rest[0].dtype is torch.bool and query.is_cuda:
                rest = additive(rest[0], query), *rest[1:]
        elif forward_ad._current_level < 0 and not _asks_for_second_derivatives(query, key, value):
            return scaled_dot_product_attention(query, key, value, *rest, **keywords)
    return _run_kernel(_TORCHS_KERNEL, query, key, value, *rest, **keywords)


def _asks_for_second_derivatives(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """A program does that by choosing the math backend alone."""
    if not (query.requires_grad or key.requires_grad or value.requires_grad):
        return False
    fused = torch._C._get_flash_sdp_enabled() or torch._C._get_mem_efficient_sdp_enabled()
    return not fused and torch._C._get_math_sdp_enabled()


def supply(patcher: Patcher) -> None:
    # Replacing the operator's kernel, not the Python function, reaches every reference to it, C++ callers included.
    libraries = [torch.library.Library("aten", "IMPL")]

    def remove() -> None:
        library = libraries.pop()
        if hasattr(library, "_destroy"):  # before torch 2.1, losing the last reference does it
            library._destroy()

    patcher.on_undo(remove)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in ("CPU", "AutogradCPU", "CUDA", "AutogradCUDA"):
            libraries[0].impl("scaled_dot_product_attention", _kernel, key)

    def edit_bias(module: ModuleType) -> None:
        original = module.CausalBias._dispatch

        def dispatch(*args: Any, **kwargs: Any) -> Tensor:
            # torch.jit.trace records the operator, and cannot record our kernels.
            return (original if torch.jit.is_tracing() else scaled_dot_product_attention)(*args, **kwargs)

        patcher.set(module.CausalBias, "_dispatch", staticmethod(dispatch))

    def edit_varlen(module: ModuleType) -> None:
        names = {"varlen_attn": varlen_attn, "varlen_attn_out": varlen_attn_out}
        patcher.replace(module, {name: call for name, call in names.items() if hasattr(module, name)})

    patcher.when_imported("torch.nn.attention.bias", edit_bias)
    patcher.when_imported("torch.nn.attention.varlen", edit_varlen)
