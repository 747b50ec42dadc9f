"""`attention` and `explain`."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any, Literal, overload

import torch
from torch import Tensor

from . import _ops, _settings
from ._call import Call, split
from ._device import CARDS, describe
from ._features import lengths
from ._features.sequences import Sequences
from ._features.tracing import COMPILES_FUNCTIONS, is_compiling, outside_the_graph, untraced_on_old_torch
from ._features.visibility import COMPOUND, Mask
from ._normalise import flag, normalise
from ._ops import widening
from ._plan import select
from ._plan.plan import Plan
from ._problem import problem_of
from ._score.functions import Score
from ._score.programs import untraced


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Any) -> Tensor: ...
@overload
def attention(q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Any) -> Any: ...
@untraced_on_old_torch  # type: ignore[misc]
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    seqs: Sequences | None = None,
    mask: Mask | Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Tensor | None = None,
    score: Score | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    kv_scale: tuple[float | Tensor, float | Tensor] | None = None,
    quantize: bool = False,
    deterministic: bool | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention in linear memory, forward and backward.

    A score is `scale * q.k`, then the soft cap, then `bias` and ALiBi, then `score`, then the mask. A row that sees no
    key gives zeros and an LSE of -inf.

    Args:
        q: `[batch, q_len, heads, dim]`, or `[tokens, heads, dim]` with packed `seqs`. Any strides.
        k: like q, with `kv_heads` heads. Query head h reads KV head `h // (heads // kv_heads)`. It may be float8.
        v: like k, with any last dim.
        causal: hide later keys, aligned bottom-right inside each sequence.
        window: `(left, right)` keys on each side of that diagonal, inclusive; `None` is unlimited.
        seqs: where packed, padded or paged sequences lie.
        mask: a value from `anyattn.masks`, or a bool tensor (True keeps) shaped like `bias`.
        bias: added to the scores; broadcasts to `[batch, heads, q_len, kv_len]`. It may require a gradient.
        scale: `dim ** -0.5` by default.
        softcap: c in `c * tanh(score / c)`.
        alibi: slopes `[heads]` or `[sequences, heads]`; adds `-slope * distance from the diagonal`.
        score: `score(score, batch, head, row, column)` gives a new score. Tensors that it reads get gradients.
        sinks: `[heads]`, one more logit in each row's denominator. It may require a gradient.
        dropout: the probability of dropping a weight, drawn from torch's generator.
        kv_scale: what k and v are to be multiplied by: numbers, or tensors that broadcast to `[sequences, kv_heads]`.
        quantize: allow eight-bit products, in large calls that need no gradient.
        deterministic: identical bits on every run. The default is torch's own switch.
        return_lse: also return each row's log-sum-exp, `[batch, heads, q_len]` or `[heads, tokens]`, with a gradient.
        backend: "hopper", "mma", "triton" or "blocked", to raise rather than use another.

    Returns:
        A contiguous tensor in q's layout with v's last dim, or that and the LSE.
    """
    # Sequences that are marked token by token are applied to the finished call.
    marks = seqs._marks if isinstance(seqs, Sequences) else None
    batched = (q, k, v) if marks is None else marks.with_batch(q, k, v)
    compiles_functions = (score is not None or isinstance(mask, Mask)) and _compiles_functions(mask, score)
    call = (_normalise_while_compiling if compiles_functions else normalise)(
        batched[0],
        batched[1],
        batched[2],
        causal=causal,
        window=window,
        seqs=seqs if marks is None else None,
        mask=mask,
        bias=bias,
        scale=scale,
        softcap=softcap,
        alibi=alibi,
        score=score,
        sinks=sinks,
        dropout=dropout,
        kv_scale=kv_scale,
        quantize=quantize,
        deterministic=deterministic,
        backend=backend,
        seeded=True,
    )
    attend = outside_the_graph(_ops.attend) if compiles_functions and not _fits_a_graph(call) else _ops.attend
    if kv_scale is not None or k.dtype is not q.dtype:
        attend = partial(widening.attend, attend)
    return_lse = return_lse is not False and flag("return_lse", return_lse)
    out, lse = attend(call, return_lse) if marks is None else marks.attend(call, attend, return_lse)
    if q.dim() == 3:
        out, lse = out.squeeze(0), None if lse is None else lse.squeeze(0)
    return out if lse is None else (out, lse)


def _compiles_functions(mask: object, score: object) -> bool:
    kinds = [term.kind for term in mask._terms] if isinstance(mask, Mask) else []
    return is_compiling() and (score is not None or any([kind == "predicate" or kind in COMPOUND for kind in kinds]))


def _normalise_while_compiling(*operands: Tensor, **options: Any) -> Call:
    if COMPILES_FUNCTIONS and _fits_a_graph(call := normalise(*operands, **options)):
        return call
    return outside_the_graph(normalise)(*operands, **options)


def _fits_a_graph(call: Call) -> bool:
    return COMPILES_FUNCTIONS and untraced(split(call)[1]) is None


_OPTIONS = frozenset(inspect.signature(attention).parameters)


def explain(
    q: Tensor, k: Tensor, v: Tensor, *, device: str | None = None, return_lse: bool = False, **options: Any
) -> Plan:
    """The plan that `attention` would follow with these arguments. It runs no attention kernel.

    `device` names a card, such as "v100" or "h100", to plan for in place of q's. Meta tensors will do then.
    """
    flag("return_lse", return_lse)
    if unknown := sorted(options.keys() - _OPTIONS):
        raise TypeError(f"explain() got an unexpected keyword argument {unknown[0]!r}")
    card = None if device is None else CARDS.get(str(device).lower())
    if device is not None and card is None:
        raise ValueError(f"device is {device!r}; it must be one of {', '.join(CARDS)}")
    if isinstance(seqs := options.get("seqs"), Sequences) and (marks := seqs._marks) is not None:
        del options["seqs"]
        call = marks.calls(normalise(*marks.with_batch(q, k, v), **options))[0]
    else:
        call = normalise(q, k, v, **options)
    if not call.checked and _settings.checking() and not q.is_meta:
        lengths.read_call(call)
    bias_needs_grad = call.bias is not None and call.bias.requires_grad and torch.is_grad_enabled()
    facts = describe(q.device) if card is None else card
    return select.plan(problem_of(call, facts, bias_needs_grad), call.backend, bool(options.get("quantize")))
