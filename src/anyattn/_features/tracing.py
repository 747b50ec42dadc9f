"""Which of torch's tracers and transforms are at work, in any torch version."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

COMPILES = hasattr(torch.library, "custom_op")  # from torch 2.4 on, torch.compile can follow a call
COMPILES_FUNCTIONS = torch.__version__ >= "2.11"  # and from then on, the tracing of a score function or a predicate

library = torch.library.Library("anyattn", "FRAGMENT" if COMPILES else "DEF")  # of the operators that tracers see


def _never() -> bool:
    return False


is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", _never)
is_jit_tracing = torch.jit.is_tracing
is_transforming = torch._C._are_functorch_transforms_active  # inside vmap, grad and the rest of torch.func
dispatch_modes = torch._C._len_torch_dispatch_stack  # such as fake tensors, make_fx or a FLOP counter


def is_plainly_eager() -> bool:
    """Tensors have values that the host may read, and nothing records what is done with them."""
    return not (is_compiling() or dispatch_modes() or is_transforming() or is_jit_tracing())


def needs_gradient(tensor: torch.Tensor) -> bool:
    """Whether a derivative by it may be asked for. In forward mode and inside torch.func, a tensor does not tell."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return tensor.is_floating_point() and (is_transforming() or torch.autograd.forward_ad._current_level >= 0)


def is_exporting_onnx() -> bool:
    return (is_compiling() or is_jit_tracing() or dispatch_modes() > 0) and torch.onnx.is_in_onnx_export()


def outside_the_graph(function: _Function) -> _Function:
    """Under torch.compile the call breaks the graph."""
    return cast(_Function, torch.compiler.disable(function)) if is_compiling() else function


def untraced_on_old_torch(function: _Function) -> _Function:
    """Before torch 2.4 the call breaks the graph. Those compilers would crash inside it."""
    if COMPILES:
        return function

    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        if "torch._dynamo" in sys.modules:  # importing it takes a second
            return torch._dynamo.disable(function)(*arguments, **options)
        return function(*arguments, **options)

    return cast(_Function, wrapper)
