"""One `autograd.Function` for every pass. Its backward and its JVP are passes with one more step in their chain."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._call import LEARNED, Spec, Tensors
from .._features import chains
from .._features.arguments import plain
from .._features.closures import frozen
from .._features.predicates import Untraced
from .._features.snapshots import snapshot
from .._features.tracing import (
    dispatch_modes,
    is_compiling,
    is_exporting_onnx,
    is_jit_tracing,
    is_plainly_eager,
    is_transforming,
)
from . import batching, flops, onnx, operator
from .operator import with_gaps, without_gaps
from .passes import compute

_BIAS = LEARNED.index("bias")
_PLAIN = Tensor, torch.nn.Parameter


def apply(spec: Spec, chain: str, tensors: Tensors) -> Sequence[Any]:
    if is_compiling() or is_jit_tracing():
        if is_exporting_onnx():
            return onnx.attend(spec, tensors)
        if (untraced := operator.untraced(spec)) is None:
            return operator.call(spec, chain, tensors)
        if is_jit_tracing() or type(tensors[0]) is not Tensor:
            raise RuntimeError(
                f"a graph cannot hold the predicate of mask, which needs real indices ({untraced.reason})"
            )
    if chain and (level := batching.old_level(tensors)):
        return batching.old_vmap(apply, level, spec, chain, tensors)
    return _differentiable(spec, chain, tensors)


def _differentiable(spec: Spec, chain: str, tensors: Tensors) -> Sequence[Any]:
    transforming, recording = is_transforming(), torch.is_grad_enabled()
    if recording and not transforming:
        recording = _any_requires_grad(tensors)
    if recording and not chain:
        tensors = _snapshots(tensors)
    if recording or transforming or forward_ad._current_level >= 0:
        return with_gaps(Pass.apply(spec, chain, *tensors), spec, chain, tensors)
    return _below_autograd(spec, chain, tensors)


def _any_requires_grad(tensors: Tensors) -> bool:
    for x in tensors:  # noqa: SIM110 (a generator would take twice as long)
        if x is not None and x.requires_grad:
            return True
    return False


def _below_autograd(spec: Spec, chain: str, tensors: Tensors) -> Sequence[Any]:
    """Fake tensors, make_fx and selective checkpointing must see one operator, not the kernels behind it."""
    if (dispatch_modes() or type(tensors[0]) not in _PLAIN) and not operator.untraced(spec):
        flops.register()
        guard = torch._C._AutoDispatchBelowAutograd()  # no context manager in torch 2.0
        try:
            return operator.call(spec, chain, tensors)
        finally:
            del guard
    return compute(spec, chain, tensors)


class Pass(torch.autograd.Function):
    """Its arguments are the spec, the chain and the tensors."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[Any, ...]:
        found = without_gaps(_below_autograd(arguments[0], arguments[1], arguments[2:]))
        return tuple([x.detach() if x._is_view() else x for x in found])  # autograd forbids editing a view in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        spec, ctx.chain, *tensors = inputs
        ctx.spec, ctx.count = _frozen(spec) if spec[0] and not ctx.chain else spec, len(tensors)
        if ctx.chain in chains.FIRST_BACKWARD:
            del tensors[-len(chains.RESULT) :]  # the next derivative works the result out anew
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(*tensors)
        # All tensors are saved, so that checkpointing and offloading reach them and an edit in place is noticed.
        ctx.save_for_backward(*tensors, *(() if ctx.chain else (_watched(ctx, output[0]), output[1].detach())))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, inputs = ctx.saved_tensors, _inputs(ctx.chain, ctx.count)
        result: Tensors = ()
        if not ctx.chain:
            tensors, result = tensors[:-2], tensors[-2:]
            if ctx.watched is not None and ctx.watched._version != ctx.version:
                with torch.no_grad():
                    result = apply(ctx.spec, "", tensors)[0].detach(), result[1]
        wanted = ctx.needs_input_grad[2:]
        with_bias = any([role == "bias" and wanted[at] for at, role in inputs.items()])
        given = [x if x is None else plain("a gradient", x) for x in with_gaps(upstream, ctx.spec, ctx.chain, tensors)]
        gradients: list[Tensor | None] = [None] * (2 + ctx.count)
        for at, found in zip(inputs, apply(ctx.spec, ctx.chain + "bB"[with_bias], (*tensors, *given, *result))):
            gradients[2 + at] = found if wanted[at] else None
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [tangents[2 + at] for at in _inputs(ctx.chain, ctx.count)]
        return tuple(without_gaps(apply(ctx.spec, ctx.chain + "f", (*ctx.saved_tensors, *given))))

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], spec: Spec, chain: str, *tensors: Any) -> tuple[Any, ...]:
        found = without_gaps(batching.vmap(apply, info.batch_size, dims[2:], spec, chain, tensors))
        return tuple(found), (0,) * len(found)


# `apply` asks for this at each call, and working it out would take as long as a whole small call.
Pass.forward.__signature__ = inspect.signature(Pass.forward)  # type: ignore[attr-defined]


@functools.cache
def _inputs(chain: str, count: int) -> dict[int, str]:
    """Where the inputs of the chain are among so many tensors, and their roles."""
    roles, first = chains.roles(chain)[0], count - len(chains.extra_roles(chain))
    return dict(zip((*range(len(LEARNED)), *range(first, count)), roles))


def _snapshots(tensors: Tensors) -> Tensors:
    """The backward pass must see the lengths and masks that the forward pass saw."""
    copies: dict[Tensor, Tensor] = {}
    for x in tensors[_BIAS:]:
        if x is not None and x not in copies:
            copies[x] = snapshot(x)
    return tensors[:_BIAS] + tuple([x if x is None else copies[x] for x in tensors[_BIAS:]]) if copies else tensors


def _frozen(spec: Spec) -> Spec:
    terms = [
        (*term, Untraced(frozen(function.function), function.reason) if isinstance(function, Untraced) else function)
        for *term, function in spec[0]
    ]
    return tuple(terms), *spec[1:]


def _watched(ctx: Any, out: Tensor) -> Tensor:
    """The output, to be saved in a way that lets the caller edit it in place. The backward then computes it again."""
    if type(out) is not Tensor or not is_plainly_eager():
        ctx.watched = None
        return out.detach().clone()
    # This shares the output's version counter and not its memory, and `out.data` the converse.
    ctx.watched, ctx.version = out.detach(), out._version if not out.is_inference() else 0
    ctx.watched.data = out.new_empty(0)
    return out.data


def _operator_autograd(spec: Spec, chain: str, tensors: Tensors) -> Sequence[Any]:
    return onnx.attend(spec, tensors) if not chain and is_exporting_onnx() else _differentiable(spec, chain, tensors)


# torch.func must meet a Function before its own kernel unwraps the tensors.
for _key in ("Autograd", "FuncTorchDynamicLayerFrontMode"):
    operator.implement(_key, _operator_autograd)
