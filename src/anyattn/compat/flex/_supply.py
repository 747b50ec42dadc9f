"""The patch. It replaces the code inside torch's function, and so reaches every reference to that and every wrapper."""

from __future__ import annotations

from types import FunctionType, ModuleType
from typing import Any, Callable

import torch
from torch import Tensor

from ..._features.tracing import COMPILES_FUNCTIONS, is_compiling, is_exporting_onnx
from .._patching import Patcher
from .._tally import left
from ._block_mask import mask_mod_of
from ._function import attend, check
from ._mods import are_traceable

_torchs: Any = None  # a copy of torch's function, with its own code. It outlives the patch, for calls in progress


def _entry(
    query: Any,
    key: Any,
    value: Any,
    score_mod: Any,
    block_mask: Any,
    scale: Any,
    enable_gqa: Any,
    return_lse: Any,
    kernel_options: Any,
    *,
    return_aux: Any,
) -> Any:
    """This code runs with the globals and the defaults of torch's function."""
    from anyattn.compat.flex._supply import serve

    return serve(query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options, return_aux)


def serve(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    kernel_options: Any,
    return_aux: Any,
) -> Any:
    reason = None
    try:
        check(query, key, value, score_mod, block_mask, enable_gqa, return_lse, kernel_options, return_aux)
    except (NotImplementedError, RuntimeError, TypeError, ValueError):  # torch runs it, or raises its own error
        reason = "their dtypes, shapes or options"
    if reason is None:
        reason = _obstacle(query, key, value, score_mod, block_mask, return_lse or return_aux is not None)
    if reason is None:
        return attend(query, key, value, score_mod, block_mask, scale, return_lse, return_aux)
    _count(reason)
    more = {} if return_aux is None else {"return_aux": return_aux}
    return _torchs(query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options, **more)


def _obstacle(query: Tensor, key: Tensor, value: Tensor, score_mod: Any, block_mask: Any, with_aux: bool) -> str | None:
    operands = query, key, value
    if _is_exporting() or any([type(x) is not Tensor and hasattr(x, "__tensor_flatten__") for x in operands]):
        return "an exporter or a tensor subclass"
    if not is_compiling() or (query.is_cpu and (with_aux or any([x.requires_grad for x in operands]))):
        return None  # torch compiles neither statistics nor gradients on a CPU
    if COMPILES_FUNCTIONS and are_traceable(score_mod, mask_mod_of(block_mask), query):
        return None
    return "a function that would break the compiled graph"


def _at_trace_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """What `torch.compiler.assume_constant_result` does, without its import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_at_trace_time
def _count(reason: str) -> None:
    """A graph that followed this would be compiled again for each new count."""
    left[f"FlexAttention calls left to torch for {reason}"] += 1


@_at_trace_time
def _is_exporting() -> bool:
    return torch.compiler.is_exporting() if hasattr(torch.compiler, "is_exporting") else is_exporting_onnx()


def _parameters(function: Any) -> tuple[str, ...]:
    code = function.__code__
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def supply(patcher: Patcher) -> None:
    def edit(module: ModuleType) -> None:
        global _torchs
        function, known = module.flex_attention, _parameters(_entry)
        while hasattr(function, "__wrapped__"):  # a program may have put its compiled form in the module
            function = function.__wrapped__
        # Before torch 2.9 it has no `return_aux`.
        if (
            type(function) is not FunctionType
            or function.__closure__
            or _parameters(function) not in (known, known[:-1])
        ):
            left["FlexAttention left to torch, since its function has an unknown signature"] += 1
            return
        code, keywords = function.__code__, function.__kwdefaults__
        if code is _entry.__code__:
            return
        _torchs = FunctionType(code, function.__globals__, function.__name__, function.__defaults__)
        _torchs.__kwdefaults__ = keywords

        def restore() -> None:
            function.__code__, function.__kwdefaults__ = code, keywords

        patcher.on_undo(restore)
        function.__kwdefaults__, function.__code__ = {"return_aux": None}, _entry.__code__

    patcher.when_imported("torch.nn.attention.flex_attention", edit)
