"""One `autograd.Function` for every pass. Its backward and its JVP are passes with one more step in their chain."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._call import LEARNED, NAMED, Spec, Tensors
from .._features import chains
from .._features.arguments import plain
from .._features.closures import frozen
from .._features.snapshots import snapshot
from .._features.tracing import (
    dispatch_modes,
    is_compiling,
    is_exporting_onnx,
    is_jit_tracing,
    is_plainly_eager,
    is_transforming,
)
from .._score.programs import Untraced, untraced
from . import batching, flops, onnx, operator
from .operator import with_gaps, without_gaps
from .passes import compute

_BIAS = LEARNED.index("bias")
_PLAIN = Tensor, torch.nn.Parameter
with torch.inference_mode(False):
    _NOTHING = torch.empty(0, device="cpu")  # `data` may move a tensor between a GPU and the host


def apply(spec: Spec, chain: str, tensors: Tensors) -> Sequence[Any]:
    if is_compiling() or is_jit_tracing():
        if is_exporting_onnx():
            return onnx.attend(spec, tensors)
        if (program := untraced(spec)) is None:
            return operator.call(spec, chain, tensors)
        if is_jit_tracing() or type(tensors[0]) is not Tensor:
            raise RuntimeError(
                f"a graph cannot hold a score function or predicate that is not traced: {program.reason}"
            )
    if chain and (level := batching.old_level(tensors[NAMED:])):
        return batching.old_vmap(apply, level, spec, chain, tensors)
    return _differentiable(spec, chain, tensors)


def _differentiable(spec: Spec, chain: str, tensors: Tensors) -> Sequence[Any]:
    transforming, recording = is_transforming(), torch.is_grad_enabled()
    if recording and not transforming:
        recording = _any_requires_grad(tensors)
    if not (recording or transforming or forward_ad._current_level >= 0):
        return _below_autograd(spec, chain, tensors)
    given = {at: x for at, x in enumerate(tensors) if x is not None}
    if recording and not chain:
        _take_snapshots(given)
    function = TransformedPass if transforming else Pass
    return with_gaps(
        function.apply(_Form(spec, chain, list(given), len(tensors)), *given.values()), spec, chain, tensors
    )


def _any_requires_grad(tensors: Tensors) -> bool:
    for x in tensors:  # noqa: SIM110 (a generator would take twice as long)
        if x is not None and x.requires_grad:
            return True
    return False


def _below_autograd(spec: Spec, chain: str, tensors: Tensors) -> Sequence[Any]:
    """Fake tensors, make_fx and selective checkpointing must see one operator, not the kernels behind it."""
    if (dispatch_modes() or type(tensors[0]) not in _PLAIN) and not untraced(spec):
        flops.register()
        guard = torch._C._AutoDispatchBelowAutograd()  # no context manager in torch 2.0
        try:
            return operator.call(spec, chain, tensors)
        finally:
            del guard
    return compute(spec, chain, tensors)


class _Form:
    """A pass without its tensors. A Function is given only those that are not None, since each argument takes time."""

    def __init__(self, spec: Spec, chain: str, places: list[int], count: int) -> None:
        self.spec, self.chain, self.places, self.count = spec, chain, places, count

    def spread(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """From a value for each tensor that is there, one for each of the pass."""
        return tuple(map(dict(zip(self.places, values)).get, range(self.count)))

    def operands(self, saved: Sequence[Tensor]) -> Tensors:
        """Of the next derivative. That works the result of the forward pass out anew."""
        return self.spread(saved)[: -len(chains.RESULT) if self.chain in chains.FIRST_BACKWARD else None]


class Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: _Form, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = _outputs(form, tensors)
        _save(ctx, form, tensors, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        form, saved, spec = ctx.form, ctx.saved_tensors, ctx.spec
        chain, tensors, inputs = form.chain, form.operands(saved), _inputs(form.chain, form.count)
        result: Tensors = () if chain else saved[-2:]
        if not chain and ctx.watched is not None and ctx.watched._version != ctx.version:
            with torch.no_grad():
                result = apply(spec, "", tensors)[0].detach(), result[1]
        wanted = dict(zip(form.places, ctx.needs_input_grad[1:]))
        with_bias = any([wanted.get(at) for at, role in inputs.items() if role == "bias"])
        given = [x if x is None else plain("a gradient", x) for x in with_gaps(upstream, spec, chain, tensors)]
        found = dict(zip(inputs, apply(spec, chain + "bB"[with_bias], (*tensors, *given, *result))))
        return None, *[found.get(at) if is_wanted else None for at, is_wanted in wanted.items()]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        form, by_place = ctx.form, ctx.form.spread(tangents)
        tensors = *form.operands(ctx.saved_tensors), *[by_place[at] for at in _inputs(form.chain, form.count)]
        return tuple(without_gaps(apply(ctx.spec, form.chain + "f", tensors)))


class TransformedPass(Pass):
    """The same, in the form that torch.func needs. torch takes much longer to call one of this form."""

    @staticmethod
    def forward(form: _Form, *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return _outputs(form, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _save(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], form: _Form, *tensors: Tensor) -> tuple[Any, ...]:
        given = form.spread(dims[1:]), form.spec, form.chain, form.spread(tensors)
        found = without_gaps(batching.vmap(apply, info.batch_size, *given))
        return tuple(found), (0,) * len(found)


def _outputs(form: _Form, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """No view is among them, which autograd would forbid the caller to edit in place."""
    found = _below_autograd(form.spec, form.chain, form.spread(tensors))
    return tuple([x.detach() if x._is_view() else x for x in found if x is not None])


def _save(ctx: Any, form: _Form, tensors: Sequence[Tensor], outputs: tuple[Tensor, ...]) -> None:
    ctx.form, ctx.spec = form, _frozen(form.spec) if not form.chain and untraced(form.spec) else form.spec
    if form.chain in chains.FIRST_BACKWARD:
        tensors = tensors[: -len(chains.RESULT)]
    ctx.set_materialize_grads(False)
    ctx.save_for_forward(*tensors)
    # All tensors are saved, so that checkpointing and offloading reach them and an edit in place is noticed.
    ctx.save_for_backward(*tensors, *(() if form.chain else (_watched(ctx, outputs[0]), outputs[1].detach())))


@functools.cache
def _inputs(chain: str, count: int) -> dict[int, str]:
    """Where the inputs of the chain are among so many tensors, and their roles."""
    roles, first = chains.roles(chain)[0], count - len(chains.extra_roles(chain))
    return dict(zip((*range(len(LEARNED)), *range(first, count)), roles))


def _take_snapshots(given: dict[int, Tensor]) -> None:
    """The backward pass must see the lengths and masks that the forward pass saw."""
    copies: dict[int, Tensor] = {}
    for at, x in list(given.items())[_BIAS:]:  # after q, k and v
        if id(x) not in copies:
            copies[id(x)] = snapshot(x)
        given[at] = copies[id(x)]


def _frozen(spec: Spec) -> Spec:
    def fixed(program: Any) -> Any:
        if not isinstance(program, Untraced):
            return program
        functions = [each._replace(function=frozen(each.function, each.learned)) for each in program.functions]
        return program._replace(functions=tuple(functions))

    return tuple([(*term, fixed(program)) for *term, program in spec[0]]), *spec[1:]


def _watched(ctx: Any, out: Tensor) -> Tensor:
    """The output, to be saved in a way that lets the caller edit it in place. The backward then computes it again."""
    if type(out) is not Tensor or not is_plainly_eager():
        ctx.watched = None
        return out.detach().clone()
    # This shares the output's version counter and not its memory, and `out.data` the converse.
    watched = ctx.watched = out.detach()
    ctx.version = 0 if out.is_inference() else out._version
    watched.data = _NOTHING if out.is_cuda else out.new_empty(0)
    return out.data


def _operator_autograd(spec: Spec, chain: str, tensors: Tensors) -> Sequence[Any]:
    return onnx.attend(spec, tensors) if not chain and is_exporting_onnx() else _differentiable(spec, chain, tensors)


# torch.func must meet a Function before its own kernel unwraps the tensors.
for _key in ("Autograd", "FuncTorchDynamicLayerFrontMode"):
    operator.implement(_key, _operator_autograd)
