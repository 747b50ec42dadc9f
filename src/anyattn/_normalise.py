"""The caller's arguments -> `Call`. Every convention is settled here, and invalid input raises here.

It runs at every call and remembers nothing. torch.compile traces it, and before torch 2.11 cannot follow a named
tuple's properties, slices or `_replace`.
"""

from __future__ import annotations

import operator
import warnings
from functools import partial
from typing import Callable

import torch
from torch import Tensor

from ._call import MAX_ROWS, MAX_TOKENS, NO_BAND, UNLIMITED, Band, Call, Term, stats_dtype
from ._features import scales
from ._features.arguments import FLOATS, broadcastable, finite, float_tensor, integer, on_device, plain
from ._features.autocast import autocast_for
from ._features.dropout import draw_seed
from ._features.latent import is_latent
from ._features.selection import past_the_end
from ._features.sequences import Sequences
from ._features.snapshots import moved
from ._features.tracing import is_compiling, is_plainly_eager, needs_gradient
from ._features.visibility import COMPOUND, Mask, dense_term
from ._plan.select import BACKENDS
from ._score import builtins, functions
from ._score.programs import Writer
from ._score.values import Value, number

_LEAST_SOFTCAP = 1e-6  # the scale over the cap must fit float32
_CAUSAL = Band(bottom_high=0)
_STORED = FLOATS + scales.FLOAT8

# torch.jit.trace warns whenever a size is compared. Here that only ever decides whether to raise.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"anyattn\._(normalise|features)")


def normalise(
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
    score: functions.Score | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    kv_scale: tuple[float | Tensor, float | Tensor] | None = None,
    quantize: bool = False,
    deterministic: bool | None = None,
    backend: str | None = None,
    seeded: bool = False,
) -> Call:
    """With `seeded`, a valid call with dropout also draws its seed from torch's generator."""
    if seqs is not None and not isinstance(seqs, Sequences):
        raise TypeError(f"seqs is a {type(seqs).__name__}; it must be an anyattn.Sequences")
    if backend is not None and not (isinstance(backend, str) and backend in BACKENDS):
        raise ValueError(f"backend is {backend!r}; it must be None or one of {', '.join(BACKENDS)}")
    typed = _typed(q, k, v)
    q, k, v, count, columns, dim = _shaped(*typed, seqs)
    # `index` fixes a symbolic head dim: torch 2.4 cannot guard on its power, and would recompile at each call.
    scale = operator.index(dim) ** -0.5 if scale is None else finite("scale", scale)
    if softcap is not None and (softcap := finite("softcap", softcap)) < _LEAST_SOFTCAP:
        raise ValueError(f"softcap is {softcap}; it must be {_LEAST_SOFTCAP} or more, or None for no cap")
    if not 0 <= (dropout := finite("dropout", dropout)) <= 1:
        raise ValueError(f"dropout is {dropout}; it must be from 0 to 1")
    band = _band(causal, window)
    terms: tuple[Term, ...] = ()
    if isinstance(mask, Mask):
        band, terms = band.intersect(mask._band), tuple([_term(term, q, k, count, columns) for term in mask._terms])
    elif mask is not None:
        terms = (_term(dense_term(mask), q, k, count, columns),)
    if bias is not None:
        bias = broadcastable("bias", float_tensor("bias", bias, q.device), _score_shape(q, columns))
    step, captured = (None, None) if score is None else functions.score(score, q, needs_gradient, is_compiling())
    make: Callable[..., Call] = Call if seqs is None else partial(Call, **seqs._fields(q, k, count, columns))
    if isinstance(mask, Mask) and any([term.kind == "selected" for term in terms]) and is_latent(typed[1], typed[2]):
        make, v = partial(make, latent=True), k[..., : v.shape[3]]
    if kv_scale is not None:
        (k_factor, k_scale), (v_factor, v_scale) = scales.checked(kv_scale, q, count, k.shape[2])
        scale = finite("scale times the kv_scale of k", scale * k_factor)
        make = partial(make, k_scale=k_scale, v_scale=v_scale, v_factor=v_factor)
    if quantize is not False and flag("quantize", quantize):
        make = partial(make, quantize=not scales.any_needs_gradient(q, k, v, bias, sinks, captured))
    return make(
        q,
        k,
        v,
        bias=bias,
        sinks=None if sinks is None else _sinks(sinks, q),
        captured=captured,
        alibi=None if alibi is None else _slopes(alibi, q, count),
        terms=terms,
        score=step,
        band=band,
        scale=scale,
        softcap=softcap,
        dropout=dropout,
        deterministic=(
            torch.are_deterministic_algorithms_enabled()
            if deterministic is None
            else flag("deterministic", deterministic)
        ),
        backend=backend,
        seed=draw_seed(q.device) if seeded and dropout > 0 else None,
    )


def _typed(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q = float_tensor("q", q, None)
    device = q.device
    k, v = float_tensor("k", k, device, _STORED), float_tensor("v", v, device, _STORED)
    if (dtype := autocast_for(q)) is not None:
        q, k, v = (x if x.dtype == torch.float64 or x.dtype in scales.FLOAT8 else x.to(dtype) for x in (q, k, v))
    if (dtype := k.dtype) != v.dtype or (dtype != q.dtype and dtype not in scales.FLOAT8):
        raise TypeError(
            f"q, k and v have dtypes {q.dtype}, {k.dtype} and {v.dtype}; "
            "they must have the same, unless k and v have the same float8"
        )
    return q, k, v


def _shaped(q: Tensor, k: Tensor, v: Tensor, seqs: Sequences | None) -> tuple[Tensor, Tensor, Tensor, int, int, int]:
    """q, k and v at rank 4, the number of sequences, the keys in a row and the head dim, once all of them fit."""
    (q_flat, kv_flat), pages = ((False, False), None) if seqs is None else (seqs._flat, seqs._pages)
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if len(q_shape) != 4 - q_flat or not len(k_shape) == len(v_shape) == 4 - kv_flat:
        for name, shape, flat in (("q", q_shape, q_flat), ("k", k_shape, kv_flat), ("v", v_shape, kv_flat)):
            layout = "[tokens, heads, dim] with packed seqs" if flat else "[batch, len, heads, dim]"
            layout = "[pages, page_size, heads, dim]" if pages is not None and name != "q" else layout
            if len(shape) != 4 - flat:
                raise ValueError(f"{name} has shape {tuple(shape)}; it must be {layout}")
    batch, rows, heads, dim = (1, *q_shape) if q_flat else q_shape
    kv_batch, size, kv_heads, key_dim = (1, *k_shape) if kv_flat else k_shape
    v_batch, v_size, v_heads, value_dim = (1, *v_shape) if kv_flat else v_shape
    if kv_batch != v_batch or size != v_size or kv_heads != v_heads:
        raise ValueError(f"k has shape {tuple(k_shape)} and v {tuple(v_shape)}; only their last dims may differ")
    if dim != key_dim:
        raise ValueError(f"q has head dim {dim} and k {key_dim}; they must be equal")
    if dim == 0 or value_dim == 0:
        raise ValueError(f"q has head dim {dim} and v {value_dim}; both must be 1 or more")
    if heads != 0 and (kv_heads == 0 or heads % kv_heads != 0):
        raise ValueError(f"q has {heads} heads and k {kv_heads}; q's must be a multiple of k's (heads are dim -2)")
    if pages is None and batch != kv_batch:
        raise ValueError(f"q has a batch of {batch} and k of {kv_batch}; they must be equal")
    count, columns = None if seqs is None else seqs._count(), size if pages is None else size * pages.shape[1]
    if seqs is None or count is None:
        count = batch
    elif batch != (1 if seqs._q.packed else count):
        raise ValueError(f"seqs describes {count} sequences, but q has a batch of {batch}")
    if rows > MAX_TOKENS or columns > MAX_TOKENS:
        raise ValueError(f"q has {rows} tokens a row and k has {columns}; the limit is {MAX_TOKENS}")
    if count > MAX_TOKENS or count * heads > MAX_ROWS:
        raise ValueError(
            f"q has {count} sequences of {heads} heads; the limit is {MAX_TOKENS} sequences, "
            f"and {MAX_ROWS} for their product"
        )
    if batch * rows * heads > MAX_ROWS or kv_batch * size * kv_heads > MAX_ROWS:
        raise ValueError(
            f"q has shape {tuple(q_shape)} and k {tuple(k_shape)}; of tokens times heads, the limit is {MAX_ROWS}"
        )
    if kv_flat:
        k, v = k.unsqueeze(0), v.unsqueeze(0)
    return q.unsqueeze(0) if q_flat else q, k, v, count, columns, dim


def flag(name: str, value: object) -> bool:
    if value is True or value is False:
        return value
    if hasattr(value, "__len__") or value not in (False, True):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    return True if value else False  # noqa: SIM210 (torch.compile must branch on a symbolic flag)


def _band(causal: bool, window: tuple[int | None, int | None] | None) -> Band:
    causal = flag("causal", causal)
    if window is None:
        return _CAUSAL if causal else NO_BAND
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}; it must be a pair (left, right), with None for no limit")
    left, right = _edge(window[0]), _edge(window[1])
    return Band(-UNLIMITED, UNLIMITED, -left, 0 if causal else right)


def _edge(edge: int | None) -> int:
    return UNLIMITED if edge is None else min(integer("an edge of window (None is no limit)", edge, 0), UNLIMITED)


def _score_shape(q: Tensor, columns: int, block_q: int = 1, block_kv: int = 1) -> tuple[int, int, int, int]:
    batch, rows, heads, _ = q.shape
    return batch, heads, (rows + block_q - 1) // block_q, (columns + block_kv - 1) // block_kv


def _term(term: Term, q: Tensor, k: Tensor, sequences: int, columns: int) -> Term:
    """With its tensors checked, on q's device and at their full rank."""
    kind, tensors, numbers, _ = term
    if kind == "predicate" or kind in COMPOUND:
        visible = _visible(term, builtins.Place(q), q, k, sequences, columns)
        return functions.on_device(Writer().term("predicate", visible), q.device)
    if kind == "tensor":
        name = "mask" if numbers[0] == 1 and numbers[1] == 1 else "the block layout of mask"
        shape = _score_shape(q, columns, numbers[0], numbers[1])
        tensor = broadcastable(name, on_device(name, tensors[0], q.device), shape)
        return term if tensor is tensors[0] else Term(kind, (tensor,), numbers)
    if kind == "selected":
        return Term(kind, (_indices(tensors[0], q, k.shape[2], columns),))
    batch, rows, placed = q.shape[0], q.shape[1], []
    for n, given in enumerate(tensors):
        tensor = given if given.dim() == 2 or kind in ("prefix", "chunks") else given.unsqueeze(0)
        lines, size = tensor.shape[0], tensor.shape[-1]
        if kind in ("prefix", "chunks") and size != sequences:
            name = "prefix length" if kind == "prefix" else "chunk offset"
            raise ValueError(f"the {name} has {size} entries; it needs one a sequence, {sequences}")
        if kind == "spans" and (size != columns or not (lines == 1 or lines == sequences)):
            raise ValueError(f"spans: ids has shape {tuple(given.shape)}; it needs one entry a key, {columns} a row")
        if kind == "intervals" and (size != rows or not (lines == 1 or lines == batch)):
            name = "stop" if n else "start"
            raise ValueError(f"intervals: {name} has shape {tuple(given.shape)}; it must fit {(batch, rows)}")
        placed.append(moved("a tensor of mask", plain("a tensor of mask", tensor), q.device))
    return Term(kind, tuple([_runs(placed[0])] if kind == "spans" else placed), numbers)


def _indices(indices: Tensor, q: Tensor, kv_heads: int, columns: int) -> Tensor:
    (lines, heads, size, count), batch, rows = indices.shape, q.shape[0], q.shape[1]
    if 1 != lines != batch or 1 != heads != kv_heads or size != rows:
        raise ValueError(
            f"masks.selected: indices has shape {tuple(indices.shape)}; it must be "
            f"[batch or 1, kv_heads or 1, q_len, k], with a batch of {batch}, {kv_heads} KV heads and {rows} queries"
        )
    indices = plain("the indices of mask", indices)
    if count == 0:  # backends get no empty tensor
        return torch.full((1, 1, rows, 1), -1, dtype=torch.int32, device=q.device)
    if columns == 0 and is_plainly_eager() and not indices.is_meta and (indices >= 0).any():  # no backend will look
        line, head, row, slot = (indices >= 0).nonzero()[0].tolist()
        raise past_the_end(int(indices[line, head, row, slot]), line, row, 0)
    return moved("the indices of mask", indices, q.device)


def _runs(ids: Tensor) -> Tensor:
    """Numbers the spans, and the tokens outside them, in order."""
    return ((ids != torch.cat((ids[:, :1], ids[:, :-1]), 1)) | (ids < 0)).cumsum(1, dtype=torch.int32)


def _visible(term: Term, at: builtins.Place, q: Tensor, k: Tensor, sequences: int, columns: int) -> Value:
    kind, _, _, function = term
    if kind == "predicate":
        return functions.predicate(function, at, is_compiling())
    if kind == "selected":
        raise ValueError("masks.selected combines by & only, not by | or ~; for a union, put both sets in its indices")
    if kind not in COMPOUND:
        checked = _term(term, q, k, sequences, columns)
        return number(False) if any([x.numel() == 0 for x in checked.tensors]) else builtins.MASKS[kind](checked, at)
    shown = []
    for mask in function:
        parts = [builtins.in_band(mask._band, at), *[_visible(x, at, q, k, sequences, columns) for x in mask._terms]]
        shown.append(number(True) if (whole := builtins.all_of(parts)) is None else whole)
    return shown[0].logical_not() if kind == "none" else shown[0] | shown[1]


def _sinks(sinks: Tensor, q: Tensor) -> Tensor:
    if (sinks := float_tensor("sinks", sinks, q.device)).dim() != 1 or sinks.shape[0] != q.shape[2]:
        raise ValueError(f"sinks has shape {tuple(sinks.shape)}; it must be [heads] = ({q.shape[2]},)")
    return (sinks if sinks.dtype is (wide := stats_dtype(q.dtype)) else sinks.to(wide)).contiguous()


def _slopes(alibi: Tensor, q: Tensor, sequences: int) -> Tensor:
    alibi, heads = float_tensor("alibi", alibi, q.device), q.shape[2]
    if alibi.dim() not in (1, 2) or alibi.shape[-1] != heads or (alibi.dim() == 2 and 1 != alibi.shape[0] != sequences):
        raise ValueError(
            f"alibi has shape {tuple(alibi.shape)}; it must be [heads] or [sequences, heads] = {sequences, heads}"
        )
    if alibi.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi requires a gradient, but slopes get none; detach it, or pass learned slopes as bias")
    return (alibi if alibi.dim() == 2 else alibi[None]).to(stats_dtype(q.dtype)).contiguous()
