"""The patch: our modules under xformers' names."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Callable

from .._patching import Patcher
from . import ops
from .ops import fmha
from .ops.fmha import _operators, attn_bias

VERSION = "0.0.35"

# What is not attention stays an installed xformers' own, and its code runs only once a program asks for one of these.
_LEFT_TO_INSTALLED = {
    "xformers": "checkpoint get_optimal_checkpoint_policy list_operators selective_checkpoint_wrapper compute_once"
    " get_python_lib _has_cpp_library _is_opensource _is_triton_available",
    "xformers.ops": "ColumnParallelLinear RowParallelLinear RMSNorm rope_padded tiled_matmul masked_matmul"
    " Sparse24Tensor sparsify24 sparsify24_like swiglu SwiGLUEagerOp SwiGLUOp SwiGLUOpDispatch get_stack_strides"
    " stack_or_none sequence_parallel_leading_matmul sequence_parallel_trailing_matmul fused_allgather_and_anything"
    " fused_allgather_and_linear fused_anything_and_reducescatter fused_linear_and_reducescatter",
}
# A module of diffusers.models, a name that it leaves None without xformers, and the module that the name stands for
_DIFFUSERS_IMPORTS = (
    ("attention_processor", "xformers", "xformers"),
    ("attention", "xops", "xformers"),
    ("attention_dispatch", "xops", "xformers.ops"),
)


def supply(patcher: Patcher) -> None:
    modules: dict[str, dict[str, object]] = {
        "xformers": {"__version__": VERSION},
        "xformers.ops": _exports(ops),
        "xformers.ops.fmha": _exports(fmha),
        "xformers.ops.fmha.attn_bias": _exports(attn_bias),
        "xformers.ops.fmha.common": {name: getattr(_operators, name) for name in _operators.COMMON},
        **{f"xformers.ops.fmha.{name}": _exports(family) for name, family in _operators.FAMILIES.items()},
    }
    for package in _LEFT_TO_INSTALLED:
        if sys.modules.get(package) is None:
            modules[package]["__getattr__"] = _borrower(package, modules[package])
    patcher.supply(modules)
    patcher.distribution("xformers", VERSION, ["xformers"])
    patcher.when_imported("diffusers.utils.import_utils", lambda module: _tell_diffusers(patcher, module))


def _exports(module: ModuleType) -> dict[str, object]:
    values = {name: getattr(module, name) for name in module.__all__}
    return {name: value for name, value in values.items() if not isinstance(value, ModuleType)}


def _borrower(package: str, ours: dict[str, object]) -> Callable[[str], object]:
    """A module `__getattr__` that takes the names above from the installed package."""
    names = _LEFT_TO_INSTALLED[package].split()

    def borrow(name: str) -> object:
        module = sys.modules.get(package)
        if module is None or name not in names:
            raise AttributeError(f"module {package!r}, as anyattn supplies it, has no attribute {name!r}")
        if not module.__path__:
            raise AttributeError(f"{package}.{name} is not attention, so anyattn does not supply it: install xformers")
        spec = importlib.util.spec_from_file_location(package, Path(module.__path__[0], "__init__.py"))
        assert spec is not None and spec.loader is not None
        installed = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(installed)
        finally:
            vars(module).update(ours)  # importing a submodule such as `unbind` overwrites the function of that name
        vars(module).update({each: vars(installed)[each] for each in names if each in vars(installed)})
        return getattr(installed, name)

    return borrow


def _tell_diffusers(patcher: Patcher, import_utils: ModuleType) -> None:
    """diffusers looks for xformers once, as it is imported."""
    patcher.set(import_utils, "_xformers_available", True)
    patcher.set(import_utils, "_xformers_version", VERSION)
    for name, alias, wanted in _DIFFUSERS_IMPORTS:
        module = sys.modules.get(f"diffusers.models.{name}")
        if getattr(module, alias, False) is None:
            patcher.set(module, alias, importlib.import_module(wanted))
        if hasattr(module, "_CAN_USE_XFORMERS_ATTN"):
            patcher.set(module, "_CAN_USE_XFORMERS_ATTN", True)
