"""Runs a drop-in's call in anyattn's layout. Layers repeat the same call, so it is translated and checked once."""

from __future__ import annotations

from operator import is_
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from .. import _ops, _settings
from .._api import attention
from .._features.autocast import autocast_for
from .._features.dropout import draw_seed
from .._features.tracing import is_compiling, untraced_on_old_torch
from .._normalise import normalise
from .._problem import Call, Keep

Operands = tuple[Tensor, Tensor, Tensor]
Options = dict[str, Any]

_HOLD_NO_DATA = frozenset(("causal", "window", "seqs", "scale", "softcap", "dropout", "deterministic", "return_lse"))
_MOST_KNOWN = 64


class Translation(NamedTuple):
    """The functions hold no tensor, so that they serve any call of the same shapes."""

    enter: Callable[[Tensor, Tensor, Tensor], Operands]  # gives q, k and v anyattn's layout
    options: Options
    leave: Callable[[Tensor], Tensor]  # gives the output the original's


class _Known(NamedTuple):
    """What calls with one signature share."""

    enter: Callable[[Tensor, Tensor, Tensor], Operands]
    leave: Callable[[Tensor], Tensor]
    rest: tuple[Any, ...]  # the fields of their `Call` after q, k and v, less the mask's tensor and the bias


_known: dict[tuple[Any, ...], _Known] = {}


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
    values = None
    if not is_compiling() and type(q) is type(k) is type(v) is Tensor:
        plain = _HOLD_NO_DATA.issuperset(options)
        values = options.values() if plain else _described(options)
    if values is None:
        return run(translate(q, k, v, options, form), q, k, v, attention)
    signature = (
        translate, form, q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, q.device, k.device, v.device,
        q.layout, k.layout, v.layout, autocast_for(q), torch._C._get_deterministic_algorithms(),
        "seqs" in options and (_settings.checking(), torch.is_inference_mode_enabled()),
        *options, *values, *map(type, values),
    )  # fmt: skip
    try:
        known = _known.get(signature)
    except TypeError:  # an option is a list
        return run(translate(q, k, v, options, form), q, k, v, attention)
    if known is None:
        translation = translate(q, k, v, options, form)
        call, leave = _first_call(signature, translation, q, k, v, options), translation.leave
    else:
        enter, leave, rest = known
        call = tuple.__new__(Call, enter(q, k, v) + rest)
        if not plain:
            mask = options.get("mask")
            call = call._replace(keeps=() if mask is None else (Keep(mask, 1, 1),), bias=options.get("bias"))
    if call.dropout:
        call = call._replace(seed=draw_seed(q.device))
    out, lse = _ops.attend(call, None, "return_lse" in options)
    return leave(out) if lse is None else (leave(out), lse)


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


def _first_call(signature: Any, translation: Translation, q: Tensor, k: Tensor, v: Tensor, given: Options) -> Call:
    """Checks the call. It is remembered if the checks handed on its tensors as they came."""
    enter, options, leave = translation
    q, k, v = enter(q, k, v)
    call = normalise(q, k, v, **{name: value for name, value in options.items() if name != "return_lse"})
    mask = call.keeps[0].tensor if call.keeps else None
    unaltered = all(map(is_, (*call[:3], mask, call.bias), (q, k, v, given.get("mask"), given.get("bias"))))
    always_checked = torch._C._len_torch_dispatch_stack() or ("seqs" in options and _settings.checking())
    if unaltered and not always_checked:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[signature] = _Known(enter, leave, call._replace(keeps=(), bias=None)[3:])
    return call
