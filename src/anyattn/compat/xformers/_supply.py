"""The patch: our modules under xformers' names."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from .._patching import Patcher
from . import _native, ops
from .ops import _layers, fmha
from .ops.fmha import _operators, attn_bias, common, dispatch, merge_training

VERSION = "0.0.35"

# What is not attention. An installed xformers comes first.
_SPARE: dict[str, dict[str, object]] = {
    "xformers": {"_has_cpp_library": False, "_is_triton_available": _native.is_triton_available},
    "xformers._cpp_lib": {
        "_register_extensions": _native.register_extensions,
        **dict.fromkeys(("_build_metadata", "_cpp_library_load_exception")),
        **dict.fromkeys(("_built_with_cuda", "_has_cpp_library"), False),
    },
    "xformers.ops": {"RMSNorm": _layers.RMSNorm, "swiglu": _layers.swiglu},
    "xformers.ops.common": {name: getattr(_native, name) for name in ("get_operator", "get_xformers_operator")},
    "xformers.ops.indexing": {"index_select_cat": ops.index_select_cat, "scaled_index_add": ops.scaled_index_add},
    "xformers.ops.rmsnorm": {name: getattr(_layers, name) for name in ("RMSNorm", "rms_norm", "rms_norm_add")},
    "xformers.ops.swiglu_op": {"SwiGLU": ops.SwiGLU, "swiglu": _layers.swiglu},
}
# A module of diffusers.models, a name that it leaves None without xformers, and the module that the name stands for
_DIFFUSERS_IMPORTS = (
    ("attention_processor", "xformers", "xformers"),
    ("attention", "xops", "xformers"),
    ("attention_dispatch", "xops", "xformers.ops"),
)


def supply(patcher: Patcher) -> None:
    parts = {"attn_bias": attn_bias, "common": common, "dispatch": dispatch, "merge_training": merge_training}
    modules: dict[str, dict[str, object]] = {
        "xformers": {"__version__": VERSION},
        "xformers.ops": _exports(ops),
        "xformers.ops.fmha": _exports(fmha),
        **{f"xformers.ops.fmha.{name}": _exports(module) for name, module in {**parts, **_operators.FAMILIES}.items()},
    }
    patcher.supply(modules, _SPARE)
    patcher.distribution("xformers", VERSION, ["xformers"])
    patcher.when_imported("diffusers.utils.import_utils", lambda module: _tell_diffusers(patcher, module))


def _exports(module: ModuleType) -> dict[str, object]:
    values = {name: getattr(module, name) for name in module.__all__}
    return {name: value for name, value in values.items() if not isinstance(value, ModuleType)}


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
