"""`xformers.ops.fmha.dispatch`. Every operator leads to anyattn's plan, so these only choose the layout of the LSE."""

from __future__ import annotations

from typing import Any

from ._operators import cutlass, flash, flash3
from .common import Inputs

__all__ = [
    "_dispatch_bw",
    "_dispatch_fw",
    "_dispatch_fw_priority_list",
    "_get_use_fa3",
    "_set_use_fa3",
    "fa3_available",
]

_use_fa3 = False


def fa3_available() -> bool:
    return True


def _get_use_fa3() -> bool:
    return _use_fa3


def _set_use_fa3(use_flash_attention3: bool) -> None:
    global _use_fa3
    _use_fa3 = use_flash_attention3


def _dispatch_fw_priority_list(inp: Inputs, needs_gradient: bool) -> list[Any]:
    return [flash3.FwOp] * _use_fa3 + [flash.FwOp, cutlass.FwOp]


def _dispatch_fw(inp: Inputs, needs_gradient: bool) -> Any:
    return _supporting(_dispatch_fw_priority_list(inp, needs_gradient)[0], inp)


def _dispatch_bw(inp: Inputs, varlen_lse_packed: bool | None = None) -> Any:
    return _supporting((cutlass if varlen_lse_packed is False else flash3 if _use_fa3 else flash).BwOp, inp)


def _supporting(op: Any, inp: Inputs) -> Any:
    if reasons := op.not_supported_reasons(inp):
        raise NotImplementedError(f"No operator found for these inputs: {reasons[0]}")
    return op
