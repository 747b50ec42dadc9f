"""`replace_core_attention`, which puts our attention classes into a Megatron layer spec."""

from __future__ import annotations

from typing import Any, TypeVar

from ._module import CoreAttention, LocalCoreAttention

Spec = TypeVar("Spec")

_SUCCESSORS = {
    "TEDotProductAttention": CoreAttention,
    "Gemma4TEDotProductAttention": CoreAttention,
    "DotProductAttention": LocalCoreAttention,
    "Gemma4DotProductAttention": LocalCoreAttention,
}


def replace_core_attention(spec: Spec) -> Spec:
    """Put anyattn into each `core_attention` slot of a layer spec, a block spec or a list of them, and return it.

    Each layer keeps the mask conventions of the class that it had.
    """
    slots = _slots(spec)
    if not slots:
        raise ValueError(f"spec is a {type(spec).__name__} with no core_attention slot; pass a layer or block spec")
    successors = [_successor(holder.core_attention) for holder in slots]
    for holder, successor in zip(slots, successors):
        holder.core_attention = successor
    return spec


def _slots(spec: Any) -> list[Any]:
    if isinstance(spec, (list, tuple)):
        return [slot for each in spec for slot in _slots(each)]
    if isinstance(spec, type):
        return []
    if hasattr(spec, "core_attention"):
        return [spec]
    names = ("layer_specs", "submodules", "self_attention", "cross_attention")
    return _slots([getattr(spec, name) for name in names if getattr(spec, name, None) is not None])


def _successor(current: Any) -> Any:
    if current is None or (isinstance(current, type) and issubclass(current, CoreAttention)):
        return current or CoreAttention
    name = getattr(current, "__name__", repr(current))
    if name not in _SUCCESSORS:
        raise ValueError(
            f"core_attention is {name}, whose own logic would be lost by replacing it; call"
            " anyattn.patch('megatron') instead, which serves subclasses as they are"
        )
    return _SUCCESSORS[name]
