"""The patch: our kernel behind torch's operator, and our functions in torch's modules."""

from __future__ import annotations

import warnings
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._features.arguments import is_distributed
from ..._features.tracing import is_exporting_onnx, is_plainly_eager, is_transforming
from .._patching import Patcher
from .._tally import left
from . import _jagged
from ._function import scaled_dot_product_attention
from ._torch_first import torch_is_better
from ._varlen import varlen_attn, varlen_attn_out

_run_kernel = torch.ops.aten.scaled_dot_product_attention.default._op_dk  # `decompose`, less its host time
_TORCHS_KERNEL = torch._C.DispatchKey.CompositeImplicitAutograd
_KEYS = ("CPU", "AutogradCPU", "CUDA", "AutogradCUDA", "FuncTorchDynamicLayerFrontMode")  # the last is torch.func's


def _kernel(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **keywords: Any) -> Tensor:
    """What the operator runs once it is patched.

    `rest` is `attn_mask`, `dropout_p` and `is_causal`, less trailing defaults, which would take time to hand back.
    """
    if (type(query) is not Tensor or not is_plainly_eager()) and _needs_torchs_operators(query):
        left["SDPA calls left to torch for an exporter or a tensor subclass"] += 1
    elif query.is_cuda or is_transforming() or not torch_is_better(query, key, value, *rest, **keywords):
        return scaled_dot_product_attention(query, key, value, *rest, **keywords)
    else:
        left["SDPA calls on a CPU left to torch, which runs them as fast"] += 1
    return _run_kernel(_TORCHS_KERNEL, query, key, value, *rest, **keywords)


def _needs_torchs_operators(query: Any) -> bool:
    """A graph for another runtime does. So does a tensor subclass that implements them itself."""
    if query.is_nested or is_exporting_onnx() or getattr(getattr(torch, "compiler", None), "is_exporting", bool)():
        return True
    if is_transforming():  # `functionalize` takes no autograd.Function
        functorch = torch._C._functorch  # torch 2.0 shows only the innermost transform
        layers = getattr(functorch, "get_interpreter_stack", lambda: [functorch.peek_interpreter_stack()])()
        return any(layer.key().name == "Functionalize" for layer in layers)
    if is_distributed(query):  # torch's context parallelism splits the tokens, and runs its own ring
        return any(placement.is_shard(query.dim() - 2) for placement in query.placements)
    return hasattr(query, "__tensor_flatten__")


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
        for key in _KEYS:
            libraries[0].impl("scaled_dot_product_attention", _kernel, key)

    def edit_bias(module: ModuleType) -> None:
        patcher.set(module.CausalBias, "_dispatch", staticmethod(scaled_dot_product_attention))

    def edit_jagged(module: ModuleType) -> None:
        original = module.jagged_scaled_dot_product_attention

        def jagged(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *rest: Any, **more: Any) -> Tensor:
            ours = attn_mask is None and _jagged.fits(query, key, value)
            return (scaled_dot_product_attention if ours else original)(query, key, value, attn_mask, *rest, **more)

        patcher.set(module, "jagged_scaled_dot_product_attention", jagged)

    def edit_varlen(module: ModuleType) -> None:
        names = {"varlen_attn": varlen_attn, "varlen_attn_out": varlen_attn_out}
        patcher.replace(module, {name: call for name, call in names.items() if hasattr(module, name)})

    patcher.when_imported("torch.nn.attention.bias", edit_bias)
    patcher.when_imported("torch.nested._internal.ops", edit_jagged)
    patcher.when_imported("torch.nn.attention.varlen", edit_varlen)
