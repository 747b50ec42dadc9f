"""Python imports this as it starts, in every process under `anyattn run`, which puts this folder on PYTHONPATH.

Patching imports torch, which reads its environment variables as it loads, and a program may set those in its first
lines. So the patch waits until the program reaches for torch or for a package that is patched.
"""

from __future__ import annotations

import _imp
import _thread
import importlib.machinery
import importlib.util
import os
import sys

import _anyattn_summary

TYPE_CHECKING = False  # typing would double the time that Python takes to start
if TYPE_CHECKING:
    from typing import Any


class _Tripwire:
    """Stands first on `sys.meta_path` until the patch is complete, so that every thread waits for it."""

    def __init__(self, patches: list[str], packages: list[str]) -> None:
        self._patches, self._packages = patches, packages
        self._lock = _thread.allocate_lock()
        self._busy: list[int] = []  # threads that are inside torch, anyattn or the patch, and so cannot wait for them

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if _thread.get_ident() in self._busy:
            return None
        if name in ("torch", "anyattn"):
            return self._patching_afterwards(name)
        if name not in self._packages:
            return None
        try:
            _imp.release_lock()  # finders run under it, and the thread that is loading torch needs it to finish
        except RuntimeError:
            self._patch()
        else:
            try:
                self._patch()
            finally:
                _imp.acquire_lock()
        return self._ask_the_others(name)

    def find_distributions(self, context: Any = None) -> Any:
        name = getattr(context, "name", None) or ""
        if name.lower().replace("-", "_") in self._packages and _thread.get_ident() not in self._busy:
            self._patch()
            return importlib.import_module("importlib.metadata").distributions(context=context)
        return ()

    def invalidate_caches(self) -> None:
        """There are none."""

    def _ask_the_others(self, name: str) -> Any:
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        return next(filter(None, (finder.find_spec(name, None) for finder in others)), None)

    def _patching_afterwards(self, name: str) -> Any:
        """The patch needs these two packages whole."""
        spec = self._ask_the_others(name)

        def exec_module(module: object) -> None:
            del spec.loader.exec_module
            with self:
                spec.loader.exec_module(module)
            if name == "anyattn" or "anyattn" not in sys.modules:  # or the thread that is loading it will patch
                self._patch()

        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = exec_module
        return spec

    def __enter__(self) -> None:
        self._busy.append(_thread.get_ident())

    def __exit__(self, *exception: object) -> None:
        self._busy.remove(_thread.get_ident())

    def _patch(self) -> None:
        with self:
            anyattn = None
            if importlib.util.find_spec("anyattn") is not None:
                importlib.import_module("torch")  # first, since a thread that is loading it goes on to load anyattn
                anyattn = importlib.import_module("anyattn")
            with self._lock:
                if self not in sys.meta_path:
                    return
                try:
                    if anyattn is None:
                        print(f"anyattn run: {sys.executable} has no anyattn, so it runs unpatched", file=sys.stderr)
                    else:
                        anyattn.patch(*self._patches)
                finally:
                    # In a new list: an import that is going through the old one would skip a finder.
                    sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


def _run_the_hidden_sitecustomize() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _arm() -> None:
    patches, _, packages = os.environ.get("_ANYATTN_RUN_PATCHES", "").partition(":")
    if patches:
        _anyattn_summary.start()
        tripwire = _Tripwire(patches.split(","), packages.split(","))
        sys.meta_path.insert(0, tripwire)
        if any(name in sys.modules for name in ("torch", *packages.split(","))):  # a .pth file got there first
            tripwire._patch()


_arm()
_run_the_hidden_sitecustomize()
