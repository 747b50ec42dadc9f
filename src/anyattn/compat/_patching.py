"""`patch`, and the reversible edits that an adapter's `_patch(patcher)` may make."""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Callable

from ._importing import Callback, Distribution, Finder, Modules
from ._installed import Installed

NAMES = ("sdpa", "flex", "flash_attn", "xformers", "transformers", "transformer_engine", "megatron", "infllm")
_IF_INSTALLED = ("flash_mla", "sageattention")
OPTIONAL = ("flash_attn_3", *_IF_INSTALLED)  # programs change course on finding these, so an absent one must be named

_ABSENT = object()
_lock = threading.RLock()
_active: dict[str, tuple[Patcher, set[Patch]]] = {}


def patch(*names: str) -> Patch:
    """Serve other libraries' attention calls with anyattn, whether or not they are installed or already imported.

    It imports none of them. Patching twice is harmless: a patch stays until every handle that names it is undone.

    Args:
        names: any of "sdpa", "flex", "flash_attn", "xformers", "transformers", "transformer_engine", "megatron",
            "infllm", "flash_attn_3", "flash_mla" and "sageattention". None named means all, but each of the last
            three only if its package is installed. "flash_attn" also covers an installed FlashAttention 3.

    Returns:
        A handle with `undo()`, which is also a context manager. Dropping it leaves the patch in place.
    """
    for name in names:
        if name not in NAMES + OPTIONAL:
            raise ValueError(f"patch got {name!r}; each name must be one of {', '.join(NAMES + OPTIONAL)}")
    handle = Patch(tuple(dict.fromkeys(names or defaults())))
    with _lock, contextlib.ExitStack() as on_failure:
        on_failure.callback(handle.undo)
        for name in handle._names:
            if name in _active:
                _active[name][1].add(handle)
            else:
                adapter = importlib.import_module(f"{__package__}.{name}")
                _active[name] = (Patcher(), {handle})
                adapter._patch(_active[name][0])
        on_failure.pop_all()
    return handle


def defaults() -> tuple[str, ...]:
    """The patches that apply when none is named."""
    return (*NAMES, *filter(Installed.find, _IF_INSTALLED))


class Patch:
    """The result of `anyattn.patch`."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names

    def undo(self) -> None:
        """Put back what was there. A name that the program imported from a supplied module keeps its value."""
        with _lock:
            names, self._names = self._names, ()
            for name in reversed(names):
                if name in _active:
                    patcher, holders = _active[name]
                    holders.discard(self)
                    if not holders:
                        del _active[name]
                        patcher.undo()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<anyattn patch: {', '.join(self._names) or 'undone'}>"


class Patcher:
    """One adapter's edits. Each records its inverse."""

    def __init__(self) -> None:
        self._inverses = contextlib.ExitStack()
        self._finder = Finder()
        sys.meta_path.insert(0, self._finder)
        self.on_undo(self._leave)

    def _leave(self) -> None:
        # In a new list: an import that is going through the old one in another thread would skip a finder.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self._finder]
        for module in self._finder.made:
            _forget(module)

    def undo(self) -> None:
        self._inverses.close()

    def on_undo(self, action: Callable[[], object]) -> None:
        """Run `action` when the patch is undone, latest first."""
        self._inverses.callback(action)

    def forget_on_undo(self, *modules: ModuleType) -> None:
        """Have these loaded afresh by the first import after the patch."""
        for module in modules:
            self._inverses.callback(_forget, module)

    def set(self, owner: Any, name: str, value: object) -> None:
        """Set an attribute of a module, class or object. Undoing leaves a later value of someone else's alone."""
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name, _ABSENT) is value:
                delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)

        self.on_undo(restore)

    def set_item(self, owner: dict[str, Any], key: str, value: object) -> None:
        """The same for an item of a dict."""
        before, owner[key] = owner.get(key, _ABSENT), value

        def restore() -> None:
            if owner.get(key, _ABSENT) is value:
                owner.pop(key) if before is _ABSENT else owner.update({key: before})

        self.on_undo(restore)

    def replace(self, module: ModuleType, names: Mapping[str, object]) -> None:
        """Set names in a loaded module, and wherever `from module import name` has already copied them."""
        package = module.__name__.partition(".")[0]
        successors = {}
        for name, value in names.items():
            old = vars(module).get(name)
            # Only what the package itself defined: it may also re-export torch's functions.
            if callable(old) and old is not value and str(getattr(old, "__module__", "")).partition(".")[0] == package:
                successors[id(old)] = value
            self.set(module, name, value)
        if successors:
            for holder in tuple(sys.modules.values()):
                if issubclass(type(holder), ModuleType):
                    # Plain attribute access would wake a lazily loaded module.
                    for name, value in tuple(object.__getattribute__(holder, "__dict__").items()):
                        if id(value) in successors:
                            self.set(holder, name, successors[id(value)])

    def when_imported(self, name: str, callback: Callback) -> None:
        """Call `callback(module)` now if the module is loaded, and otherwise right after the program imports it."""
        callbacks = self._finder.watched.setdefault(name, [])
        callbacks.append(callback)
        self.on_undo(callbacks.clear)
        if (module := _loaded(name)) is not None:
            callback(module)

    def supply(self, modules: Modules, spare: Modules | None = None) -> None:
        """Stand in for modules, given as `{dotted name: {attribute: value}}`.

        Importing one gives these attributes. An installed module's code runs only once a program asks for a name that
        it alone defines. One that is loaded already is edited as by `replace`. A parent that is not listed is imported
        as usual, and listed children are attributes. A `spare` module is used unless an installed one loads.
        """
        self._finder.supplied.update(modules)
        self._finder.spare.update(spare or {})
        loaded = [module for module in map(_loaded, modules) if module is not None]
        for module in loaded:
            self.replace(module, modules[module.__name__])
        for child in modules:
            parent, _, last = child.rpartition(".")
            if sys.modules.get(parent) in loaded and last not in modules.get(parent, ()):
                setattr(sys.modules[parent], last, importlib.import_module(child))

    def distribution(self, project: str, version: str, packages: Sequence[str], by_name: bool = True) -> None:
        """Make `importlib.metadata` report this project, ahead of an installed one, as the owner of `packages`.

        Without `by_name` it shows only in the list of all projects.
        """
        self._finder.distributions.append(Distribution(project, version, packages, by_name))


def _loaded(name: str) -> ModuleType | None:
    """The module if it is loaded. If another thread is loading it, that finishes first, or it would undo our edits."""
    if name in sys.modules:
        importlib._bootstrap._lock_unlock_module(name)  # type: ignore[attr-defined]
    return sys.modules.get(name)


def _forget(module: ModuleType) -> None:
    parent, _, last = module.__name__.rpartition(".")
    if sys.modules.get(module.__name__) is module:
        del sys.modules[module.__name__]
    if getattr(sys.modules.get(parent), "__dict__", {}).get(last) is module:
        delattr(sys.modules[parent], last)
