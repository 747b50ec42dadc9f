"""The patch: our functions under FlashMLA's name, or inside the installed package if that loads.

An installed package has to run, since the calls that are left to it need its own schedules.
"""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any, Callable

from .._following import following
from .._installed import Installed
from .._patching import Patcher
from . import _cache, _schedule, _sparse, _varlen

VERSION = "1.0.0"
_PACKAGE, _INTERFACE = "flash_mla", "flash_mla.flash_mla_interface"
_CALLS: dict[str, Any] = {
    "flash_mla_with_kvcache": _cache.flash_mla_with_kvcache,
    "flash_mla_sparse_fwd": _sparse.flash_mla_sparse_fwd,
    **{name: call for name, call in vars(_varlen).items() if name.startswith("flash_attn_")},
}
_SCHEDULERS: dict[str, Any] = {name: call for name, call in vars(_schedule).items() if name.startswith("get_mla_")}
_OTHERS = {"FlashMLASchedMeta": _schedule.FlashMLASchedMeta, "has_legacy": _schedule.has_legacy}


def supply(patcher: Patcher) -> None:
    calls, installed = dict(_CALLS), Installed.find(_INTERFACE) or Installed.find(_PACKAGE)
    if installed is None:
        patcher.distribution("flash-mla", VERSION, [_PACKAGE])
    else:  # only its docstrings tell the base of a release's sparse statistics, and where its caches keep their scales
        if "2-based" in installed.source:
            calls["flash_mla_sparse_fwd"] = _in_base_2
        if "followed immediately by its scales" not in installed.source and "use_legacy" not in installed.source:
            calls["flash_mla_with_kvcache"] = _with_legacy_formats

    def edit(package: ModuleType) -> None:
        interface = sys.modules.get(_INTERFACE, package)
        if vars(interface).get("flash_mla_with_kvcache") is calls["flash_mla_with_kvcache"]:  # absent, or broken
            patcher.forget_on_undo(package, interface)
        else:
            names = _beside(interface, calls)
            patcher.replace(interface, names)
            patcher.replace(package, names)

    spare = {**calls, **_SCHEDULERS, **_OTHERS}
    patcher.supply({}, {_PACKAGE: {**spare, "__version__": VERSION}, _INTERFACE: spare})
    patcher.when_imported(_PACKAGE, edit)


def _beside(interface: ModuleType, calls: dict[str, Any]) -> dict[str, object]:
    """Our functions with the parameters of this loaded release, to which they leave what they refuse."""
    theirs = vars(interface)
    installed = Installed(interface.__name__, theirs["__file__"]) if theirs.get("__file__") else None
    schedulers = {name: _theirs_first(theirs[name], ours) for name, ours in _SCHEDULERS.items() if name in theirs}
    return {**following(installed, calls), **schedulers}


@functools.wraps(_sparse.flash_mla_sparse_fwd)
def _in_base_2(*args: Any, return_log2_lse: bool = True, **kwargs: Any) -> Any:
    return _CALLS["flash_mla_sparse_fwd"](*args, return_log2_lse=return_log2_lse, **kwargs)


@functools.wraps(_cache.flash_mla_with_kvcache)
def _with_legacy_formats(*args: Any, use_legacy: bool = True, **kwargs: Any) -> Any:
    return _CALLS["flash_mla_with_kvcache"](*args, use_legacy=use_legacy, **kwargs)


def _theirs_first(theirs: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
    """A scheduler that fails, as it does on a card that its release lacks, must not stop the calls that we serve."""

    @functools.wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return theirs(*args, **kwargs)
        except RuntimeError:
            return ours(*args, **kwargs)

    return call
