"""The installed file that a supplied module hides. It is read freely, but run only for what anyattn lacks."""

from __future__ import annotations

import importlib.util
import symtable
import sys
import threading
from collections.abc import Iterable, Sequence
from functools import cached_property
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def first_spec(finders: Iterable[Any], name: str, path: Sequence[str] | None = None) -> ModuleSpec | None:
    return next(
        filter(None, (finder.find_spec(name, path) for finder in finders if hasattr(finder, "find_spec"))), None
    )


class Installed:
    def __init__(self, name: str, file: str) -> None:
        self.name, self.file = name, file
        self._lock = threading.RLock()
        # A module that is loaded already is about to be edited.
        loaded = sys.modules.get(name)
        self._values = dict(vars(loaded)) if getattr(loaded, "__file__", None) == file else None

    @classmethod
    def find(cls, name: str) -> Installed | None:
        """It imports nothing, not even the module's parents."""
        top, *rest = name.split(".")
        spec = first_spec((finder for finder in sys.meta_path if not hasattr(finder, "supplied")), top)
        for part in rest:
            spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
        return cls.of(name, spec)

    @classmethod
    def of(cls, name: str, spec: ModuleSpec | None) -> Installed | None:
        return cls(name, spec.origin) if spec is not None and spec.has_location and spec.origin else None

    @cached_property
    def source(self) -> str:
        """Empty for compiled code, and for what this Python cannot read."""
        try:
            with open(self.file, "rb") as file:
                return importlib.util.decode_source(file.read()) if self.file.endswith(".py") else ""
        except (OSError, SyntaxError, ValueError):
            return ""

    @cached_property
    def names(self) -> frozenset[str]:
        """Those that its top level defines or imports."""
        try:
            symbols = symtable.symtable(self.source, self.file, "exec").get_symbols()
        except (SyntaxError, ValueError):
            return frozenset()
        bound = (symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported())
        return frozenset(name for name in bound if not name.startswith("__"))

    def run(self) -> dict[str, Any]:
        """Its globals. The file runs once, outside `sys.modules`; any failure of it is an `ImportError`."""
        with self._lock:
            if self._values is None:
                try:
                    spec: Any = importlib.util.spec_from_file_location(self.name, self.file)
                    module: ModuleType = importlib.util.module_from_spec(spec)
                    self._values = vars(module)  # the file may import from itself as it runs
                    spec.loader.exec_module(module)
                except Exception as error:
                    self._values = None
                    raise ImportError(f"the installed {self.name} does not load: {error!r}", name=self.name) from error
            return self._values
