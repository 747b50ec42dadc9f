"""Runs a drop-in's call in anyattn's layout. Layers repeat the same call, so it is translated and checked once."""

from __future__ import annotations

from operator import is_
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from .. import _ops, _routine
from .._api import attention
from .._features.tracing import is_compiling, untraced_on_old_torch
from .._normalise import normalise
from .._problem import Call
from .._routine import Enter
from .._routine import Operands as Operands

Options = dict[str, Any]

_HOLD_NO_DATA = frozenset(("causal", "window", "seqs", "scale", "softcap", "dropout", "deterministic", "return_lse"))
_alias = getattr(torch._C._dynamo.guards, "_reinterpret_tensor", None)  # as torch's compiler makes views


class Translation(NamedTuple):
    """The functions hold no tensor, so that they serve any call of the same shapes."""

    enter: Enter  # gives q, k and v anyattn's layout
    options: Options
    leave: Callable[[Tensor], Tensor]  # gives the output the original's


def as_given(q: Tensor, k: Tensor, v: Tensor) -> Operands:
    return q, k, v


def from_heads_first(q: Tensor, k: Tensor, v: Tensor) -> Operands:
    """That is `[batch, heads, len, dim]`."""
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def from_one_head(q: Tensor, k: Tensor, v: Tensor) -> Operands:
    """That is `[batch, len, dim]`."""
    return q.unsqueeze(2), k.unsqueeze(2), v.unsqueeze(2)


def unchanged(out: Tensor) -> Tensor:
    return out


def run(translation: Translation, q: Tensor, k: Tensor, v: Tensor, function: Callable[..., Any]) -> Any:
    """`function` is `attention`, or one with its arguments."""
    enter, options, leave = translation
    result = function(*enter(q, k, v), **options)
    return (leave(result[0]), result[1]) if isinstance(result, tuple) else leave(result)


@untraced_on_old_torch
def attend(translate: Callable[..., Translation], q: Tensor, k: Tensor, v: Tensor, options: Options, form: Any) -> Any:
    """The output, and the LSE in anyattn's layout if the options ask for it.

    `translate(q, k, v, options, form)` may read only the shapes of the tensors. Anything else that it needs to know,
    such as the name of their layout, comes as the hashable `form`. `return_lse` is True or absent.
    """
    entry = None
    if not is_compiling():
        values = options.values() if _HOLD_NO_DATA.issuperset(options) else _described(options)
        if values is not None:
            caller, window, seqs = (translate, form, *options), options.get("window"), options.get("seqs")
            entry, addresses = _routine.find(caller, values, window, seqs, q, k, v)
    if entry is None:
        return run(translate(q, k, v, options, form), q, k, v, attention)
    if entry.routine is None:
        translation = translate(q, k, v, options, form)
        call, routine = _first_call(translation, q, k, v, options)
        out, lse = _ops.attend(call, None, "return_lse" in options)
        result = translation.leave(out)
        if routine is not None:
            entry.routine = routine, _past_the_dispatcher(translation.leave, out, result)
    else:
        routine, leave = entry.routine
        out, lse = routine.attend(q, k, v, addresses, options.get("mask"), options.get("bias"))
        result = leave(out)
    return result if lse is None else (result, lse)


def _past_the_dispatcher(leave: Callable[[Tensor], Tensor], out: Tensor, result: Tensor) -> Callable[[Tensor], Tensor]:
    """If `leave` only made a view of `out`, later outputs that autograd does not follow get it in less time."""
    if _alias is None or result is out or result.data_ptr() != out.data_ptr():
        return leave
    shape, strides = tuple(result.shape), result.stride()
    return lambda out: leave(out) if out.requires_grad else _alias(out, shape, strides)


def _described(options: Options) -> Any:
    """The values, with a description in place of a dense mask or a bias. None if they hold any other data."""
    values = []
    for name, value in options.items():
        if value is None or name in _HOLD_NO_DATA:
            values.append(value)
        elif type(value) is Tensor and name in ("mask", "bias"):
            values.append((value.shape, value.dtype, value.device, value.layout))
        else:
            return None
    return values


def _first_call(translation: Translation, q: Tensor, k: Tensor, v: Tensor, given: Options) -> tuple[Call, Any]:
    """The checked call. With its routine, if the checks handed on its tensors as they came."""
    enter, options, _ = translation
    q, k, v = enter(q, k, v)
    call = normalise(q, k, v, seeded=True, **{name: value for name, value in options.items() if name != "return_lse"})
    mask = call.keeps[0].tensor if call.keeps else None
    if not all(map(is_, (*call[:3], mask, call.bias), (q, k, v, given.get("mask"), given.get("bias")))):
        return call, None
    return call, _routine.Routine(call, enter, None, "return_lse" in given)
