"""One `autograd.Function` for every pass. Its backward and its JVP are passes with one more step in their chain."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any, Callable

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
    form = _form(chain, len(tensors), *[at for at, x in enumerate(tensors) if x is not None])
    given = form.present(tensors)
    if recording and not chain and len(given) > _BIAS:
        given = (*given[:_BIAS], *_snapshots(given[_BIAS:]))
    function = TransformedPass if transforming else Pass
    return with_gaps(function.apply(_Given(spec, form), *given), spec, chain, tensors)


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
    """Which of a pass's tensors are there. A Function is given only those, since each argument takes time."""

    def __init__(self, chain: str, count: int, *places: int) -> None:
        roles, first = chains.roles(chain)[0], count - len(chains.extra_roles(chain))
        inputs = [*range(len(LEARNED)), *range(first, count)][: len(roles)]
        self.chain, self.present, self.inputs = chain, itemgetter(*places), itemgetter(*inputs)
        self.biases = [places.index(at) for at, role in zip(inputs, roles) if role == "bias" and at in places]
        # From a value for each tensor that is there, one for each of the pass.
        self.spread = _picker(places, range(count))
        # The same for the next derivative, which works the result of the forward pass out anew.
        self.operands = _picker(places, range(count - len(chains.RESULT) * (chain in chains.FIRST_BACKWARD)))
        # From a gradient for each input, one for each tensor that is there.
        self.gradients = _picker(inputs, places)


_form = functools.cache(_Form)


def _picker(given: Sequence[int], wanted: Iterable[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """From values for the given places, those for the wanted ones, or None."""
    pick = itemgetter(*[given.index(at) if at in given else -1 for at in wanted])
    return lambda values: pick((*values, None))


class _Given:
    """A pass without its tensors. torch.func would look inside a tuple."""

    def __init__(self, spec: Spec, form: _Form) -> None:
        self.spec, self.form = spec, form


class Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: _Given, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = _outputs(given, tensors)
        _save(ctx, given, tensors, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        form, saved, spec = ctx.form, ctx.saved_tensors, ctx.spec
        chain, tensors = form.chain, form.operands(saved)
        result: Tensors = () if chain else saved[-2:]
        if not chain and ctx.watched is not None and ctx.watched._version != ctx.version:
            with torch.no_grad():
                result = apply(spec, "", tensors)[0].detach(), result[1]
        step = "B" if form.biases and any([ctx.needs_input_grad[1 + n] for n in form.biases]) else "b"
        given = [x if x is None else plain("a gradient", x) for x in with_gaps(upstream, spec, chain, tensors)]
        return None, *form.gradients(apply(spec, chain + step, (*tensors, *given, *result)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        form = ctx.form
        tensors = *form.operands(ctx.saved_tensors), *form.inputs(form.spread(tangents))
        return tuple(without_gaps(apply(ctx.spec, form.chain + "f", tensors)))


class TransformedPass(Pass):
    """The same, in the form that torch.func needs. torch takes much longer to call one of this form."""

    @staticmethod
    def forward(given: _Given, *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return _outputs(given, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _save(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], given: _Given, *tensors: Tensor) -> tuple[Any, ...]:
        form = given.form
        mapped = form.spread(dims[1:]), given.spec, form.chain, form.spread(tensors)
        found = without_gaps(batching.vmap(apply, info.batch_size, *mapped))
        return tuple(found), (0,) * len(found)


def _outputs(given: _Given, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """No view is among them, which autograd would forbid the caller to edit in place."""
    found = _below_autograd(given.spec, given.form.chain, given.form.spread(tensors))
    return tuple([x.detach() if x._is_view() else x for x in found if x is not None])


def _save(ctx: Any, given: _Given, tensors: Sequence[Tensor], outputs: tuple[Tensor, ...]) -> None:
    form, spec = given.form, given.spec
    ctx.form, ctx.spec = form, _frozen(spec) if not form.chain and untraced(spec) else spec
    if form.chain in chains.FIRST_BACKWARD:
        tensors = tensors[: -len(chains.RESULT)]
    ctx.set_materialize_grads(False)
    ctx.save_for_forward(*tensors)
    # All tensors are saved, so that checkpointing and offloading reach them and an edit in place is noticed.
    ctx.save_for_backward(*tensors, *(() if form.chain else (_watched(ctx, outputs[0]), outputs[1].detach())))


def _snapshots(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The backward pass must see the lengths and masks that the forward pass saw."""
    copies = {key: snapshot(x) for key, x in {id(x): x for x in tensors}.items()}
    return [copies[id(x)] for x in tensors]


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
