"""What clients ask about xformers' compiled library. The answers are those of a build that has none."""

from __future__ import annotations

from typing import Any, Callable, NoReturn

import torch


def register_extensions() -> None:
    """The original loads its library and returns how it was built, or None."""


def is_triton_available() -> bool:
    """Whether the operators that are not attention are Triton kernels. Ours are plain PyTorch."""
    return False


def get_operator(library: str, name: str) -> Callable[..., Any]:
    def no_such_operator(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"No such operator {library}::{name} in anyattn")  # clients match the first words

    try:
        return getattr(getattr(torch.ops, library), name)
    except (AttributeError, RuntimeError):
        return no_such_operator


def get_xformers_operator(name: str) -> Callable[..., Any]:
    return get_operator("xformers", name)
