"""From the gradient of a strip's final scores to those of `scale * q.k`, the bias and the captured tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._score.algebra import ONE
from ..._score.borrowing import check_leaves
from ..._score.evaluate import in_dtype
from .places import accumulate
from .strips import Strip


def through_score(strip: Strip, scaled: Tensor, d_final: Tensor, d_bias: Any, d_captured: Any) -> Tensor:
    """Returns the first, and adds the others to the two totals, either of which may be None."""
    call, rules, found = strip.group.call, strip.group.rules, None
    if not rules.is_traced:
        return _by_autograd(strip, scaled, d_final, d_bias, d_captured)
    for source, slope in rules.slopes:
        if source.op == "bias" and d_bias is None:
            continue
        part, (*offset, factor) = d_final, strip.evaluate([*source.arguments, slope], d_final.dtype, score=scaled)
        if slope is not ONE:  # that of a hidden score may be anything
            part = (d_final * factor).masked_fill_(d_final == 0, 0)
        if source.op == "score":
            found = part
        elif source.op == "bias":
            strip.add_to(d_bias, part)
        else:
            part = part.sum_to_size(offset[0].shape)
            accumulate(d_captured, offset[0].flatten(), part.flatten(), call.deterministic)
    return torch.zeros_like(d_final) if found is None else found


def _by_autograd(strip: Strip, scaled: Tensor, d_final: Tensor, d_bias: Any, d_captured: Any) -> Tensor:
    call: Any = strip.group.call
    inputs = {"score": scaled}
    if d_bias is not None:
        inputs["bias"] = strip.read(call.bias)
    if d_captured is not None:
        inputs["captured"] = call.captured
    with own_autograd():
        leaves = {name: in_dtype(x.detach(), scaled.dtype).clone().requires_grad_() for name, x in inputs.items()}
        unseen = d_final == 0
        known = {**leaves, "score": leaves["score"].masked_fill(unseen, 0)}
        (final,) = strip.evaluate([strip.group.rules.score], scaled.dtype, **known)
        if not final.requires_grad:
            return torch.zeros_like(d_final)
        check_leaves(final, list(leaves.values()))
        parts = torch.autograd.grad(final.expand_as(scaled), list(leaves.values()), d_final, allow_unused=True)
    found = {name: part for name, part in zip(leaves, parts) if part is not None}
    if "bias" in found:
        strip.add_to(d_bias, found["bias"])
    if "captured" in found:
        d_captured += found["captured"]
    return found["score"] if "score" in found else torch.zeros_like(d_final)


@contextlib.contextmanager
def own_autograd() -> Iterator[None]:
    """Also inside an operator or inference mode, and without the caller's hooks for checkpointing or offloading."""
    with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):  # torch.func forbids hooks, and then the caller has none either
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x))
        yield
