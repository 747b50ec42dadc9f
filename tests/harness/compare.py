"""The accuracy rule, for the output, the LSE and every gradient.

Against float64 on the same inputs, the L2 error may be twice that of plain PyTorch attention in the same dtype, plus
one rounding; in float32 it may also be 5e-6 of the result. The largest single error gets twice that allowance.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from anyattn import _api

from . import reference
from .drawing import Case, Inputs, Score

_RELATIVE = {torch.float32: 5e-6, torch.float64: 1e-10}


class Error(NamedTuple):
    """L2 errors relative to the float64 result, and whether both the L2 and the largest error meet the rule."""

    ours: float
    plain: float
    passed: bool


def check(case: Case, backend: str | None = None, device: torch.device | str = "cpu") -> dict[str, Error]:
    """Run the case forward and backward, and raise `AssertionError` unless everything meets the rule."""
    inputs = case.draw(device)
    found = run(functools.partial(_api.attention, backend=backend), inputs)
    exact, yardsticks = _references(inputs)
    problems = _exactness_problems(inputs, found, exact)
    verdict = _judge(inputs, found, exact, yardsticks)
    problems += [f"{name}: error {e.ours:.2e}, plain {e.plain:.2e}" for name, e in verdict.items() if not e.passed]
    if problems:
        raise AssertionError(f"{'; '.join(problems)}\n  backend={backend!r} on {device}: {case}")
    return verdict


def errors(attention: Callable[..., Any], inputs: Inputs) -> dict[str, Error]:
    """Judge any function with the signature of `anyattn.attention` on any inputs that fit the dense reference."""
    return _judge(inputs, run(attention, inputs), *_references(inputs))


def run(attention: Callable[..., Any], inputs: Inputs, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    """ "out", "lse", "dq", "dk", "dv", and the gradient of each other tensor that requires one."""
    options = dict(inputs.options)
    if inputs.k.dtype != inputs.q.dtype:
        return _forward_only(attention, inputs, dtype)
    leaves = {name: t.detach().to(dtype or t.dtype).requires_grad_() for name, t in zip(("dq", "dk", "dv"), inputs[:3])}
    for name in ("bias", "sinks", "alibi"):
        if (tensor := options.get(name)) is not None:
            options[name] = tensor.detach().to(dtype or tensor.dtype).requires_grad_(tensor.requires_grad)
            if tensor.requires_grad:
                leaves[f"d_{name}"] = options[name]
    if isinstance(score := options.get("score"), Score):
        tensors = [x.detach().to(dtype or x.dtype).requires_grad_(x.requires_grad) for x in score.tensors]
        options["score"] = score._replace(tensors=tensors)
        leaves.update({f"d_captured_{n}": x for n, x in enumerate(tensors) if x.requires_grad})
    with torch.random.fork_rng([inputs.q.device] if inputs.q.is_cuda else []), torch.enable_grad():
        torch.manual_seed(0)
        out, lse = attention(leaves["dq"], leaves["dk"], leaves["dv"], return_lse=True, **options)
    outputs, upstream = [out], [inputs.d_out.to(out.dtype)]
    if inputs.d_lse is not None:
        outputs, upstream = [out, lse], [*upstream, inputs.d_lse.to(lse.dtype)]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream)
    return {"out": out.detach(), "lse": lse.detach(), **dict(zip(leaves, gradients))}


def _forward_only(attention: Callable[..., Any], inputs: Inputs, dtype: torch.dtype | None) -> dict[str, Tensor]:
    """With a gradient, a float8 cache would be widened before any kernel saw it."""
    with torch.random.fork_rng([inputs.q.device] if inputs.q.is_cuda else []), torch.no_grad():
        torch.manual_seed(0)
        out, lse = attention(inputs.q.to(dtype or inputs.q.dtype), *inputs[1:3], return_lse=True, **inputs.options)
    return {"out": out, "lse": lse}


def _references(inputs: Inputs) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The float64 results, and how far plain attention is from each."""
    exact, plain = run(reference.attention, inputs, torch.float64), run(reference.attention, inputs)
    return exact, {name: _distance(plain[name], exact[name]) for name in exact}


def _exactness_problems(inputs: Inputs, found: dict[str, Tensor], exact: dict[str, Tensor]) -> list[str]:
    """What must hold to the bit: dtypes, layouts, and zeros in padding and in rows that see no key."""
    problems = []
    dtype, empty = inputs.q.dtype, (exact["lse"] == -torch.inf).mT
    if (found["out"].dtype, found["lse"].dtype) != (dtype, torch.promote_types(dtype, torch.float32)):
        problems.append(f"out is {found['out'].dtype} and lse {found['lse'].dtype}")
    zeros = {"out": empty[..., None]}
    if "dq" in found:
        zeros.update(dq=empty[..., None], dk=inputs.k.isnan(), dv=inputs.v.isnan())
    problems += [f"{name} is not contiguous" for name in zeros if not found[name].is_contiguous()]
    written = torch.stack([((found[name] != 0) & unused).any() for name, unused in zeros.items()]).tolist()
    return problems + [f"{name} is not 0 in unused rows" for name, wrong in zip(zeros, written) if wrong]


def _judge(
    inputs: Inputs, found: dict[str, Tensor], exact: dict[str, Tensor], yardsticks: dict[str, Tensor]
) -> dict[str, Error]:
    dtype, verdict = inputs.q.dtype, {}
    # Few reads from the device: each waits its turn on a card that other processes share.
    typical = torch.stack([_typical(tensor) for tensor in (*inputs[:3], inputs.d_out)]).tolist()
    norms = [(_norms(x.nan_to_num(0, 0, 0)), _distance(found[name], x), yardsticks[name]) for name, x in exact.items()]
    for name, (size, ours, plain) in zip(exact, torch.stack([torch.stack(three) for three in norms]).cpu()):
        # Where the terms of a gradient cancel, as with a single key, one rounding means one rounding of a term.
        terms = _term_size(name, inputs, typical, exact[name].numel())
        if name.startswith("d_captured"):
            terms = _captured_terms(inputs, exact, name)
        if size[0] < 1e-3 * terms[0] or (size[0] < terms[0] and _cancels_but_for_the_lse(inputs, name, terms)):
            size = terms
        if name == "d_sinks":
            size = torch.maximum(size, _sink_terms(inputs, exact))
        if name.startswith("d_captured") and dtype in (torch.float16, torch.bfloat16):
            size = torch.maximum(size, terms)
        allowed = 2 * plain + torch.finfo(dtype).eps / 2 * size
        allowed = torch.maximum(allowed, _RELATIVE.get(dtype, 0) * size) * torch.tensor([1, 2])
        unit = float(size[0]) or 1.0
        verdict[name] = Error(float(ours[0]) / unit, float(plain[0]) / unit, bool((ours <= allowed).all()))
    return verdict


def _cancels_but_for_the_lse(inputs: Inputs, name: str, terms: Tensor) -> bool:
    """Without dropout, a single key's output is its value, and then nothing is rounded."""
    if inputs.d_lse is None or not inputs.options.get("dropout"):
        return False
    return bool(run(reference.attention, inputs._replace(d_lse=None), torch.float64)[name].norm() < 1e-3 * terms[0])


def _term_size(name: str, inputs: Inputs, typical: list[float], elements: int) -> Tensor:
    """The norms that a gradient through the softmax would have if one term of each element were left standing."""
    if name not in ("dq", "dk", "d_bias"):
        return torch.zeros(2, dtype=torch.float64)
    q, k, v, d_out = typical
    term = d_out * v * inputs.v.shape[-1] ** 0.5
    if name == "d_bias":
        term *= max(1, inputs.q[..., 0].numel() / max(1, elements)) ** 0.5
    else:
        scale = inputs.options.get("scale")
        term *= abs(inputs.q.shape[-1] ** -0.5 if scale is None else scale) * (k if name == "dq" else q)
    return torch.tensor([term * elements**0.5, 4 * term], dtype=torch.float64)


def _sink_terms(inputs: Inputs, exact: dict[str, Tensor]) -> Tensor:
    """A sink's gradient is one sum over all rows and features, in which plain attention's errors can cancel by luck.

    So its rounding is that of the terms, each of which is rounded twice: in the weights, and in the output.
    """
    share = (inputs.options["sinks"].detach()[:, None] - exact["lse"]).exp().mT[..., None]
    terms = (share * exact["out"] * inputs.d_out).nan_to_num(0, 0, 0)
    return 2 * _norms(terms.movedim(-2, 0).flatten(1).norm(dim=1)).cpu()


def _captured_terms(inputs: Inputs, exact: dict[str, Tensor], name: str) -> Tensor:
    """The same for a tensor that a score function reads. A row's terms reach it as a gradient of the row's LSE does."""
    rows = (exact["out"] * inputs.d_out).nan_to_num(0, 0, 0).norm(dim=-1).mT
    signs = torch.randn((4, *rows.shape), generator=torch.Generator().manual_seed(0)).sign().to(rows.device)
    only_lse = (inputs._replace(d_out=torch.zeros_like(inputs.d_out), d_lse=rows * each) for each in signs)
    sums = torch.stack([run(reference.attention, each, torch.float64)[name] for each in only_lse])
    return 2 * _norms(sums.square().mean(0).sqrt()).cpu()


def _typical(tensor: Tensor) -> Tensor:
    return tensor.detach().double().square().nanmean().nan_to_num().sqrt()


def _distance(found: Tensor, right: Tensor) -> Tensor:
    """NaN if either holds NaN; equal infinities are at no distance."""
    assert found.shape == right.shape, f"shape {tuple(found.shape)}, not {tuple(right.shape)}"
    return _norms((found.double() - right).masked_fill(found == right, 0))


def _norms(tensor: Tensor) -> Tensor:
    """The L2 norm and the largest magnitude."""
    flat = torch.cat((tensor.flatten(), tensor.new_zeros(1))).abs()
    return torch.stack((flat.norm(), flat.max()))
