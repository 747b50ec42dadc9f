"""The caller's arguments -> `Call`. Every convention is settled here, and invalid input raises here.

torch.compile traces this module and what it calls. Before torch 2.11 it cannot follow a named tuple's properties,
slices or `_replace`.
"""

from __future__ import annotations

import operator

import torch
from torch import Tensor

from ._features.arguments import FLOATS, broadcastable, finite, float_tensor, integer, on_device, plain
from ._features.autocast import autocast_for
from ._features.dropout import draw_seed
from ._features.sequences import Sequences
from ._features.visibility import Mask, as_mask, interval_table
from ._problem import MAX_ROWS, MAX_TOKENS, NO_BAND, UNLIMITED, Band, Call, Keep, Predicate, Side, stats_dtype

_LEAST_SOFTCAP = 1e-6  # the scale over the cap must fit float32
_CAUSAL = Band(bottom_high=0)


def normalise(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    seqs: Sequences | None = None,
    mask: Mask | Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    deterministic: bool | None = None,
    seeded: bool = False,
) -> Call:
    """With `seeded`, a valid call with dropout also draws its seed from torch's generator."""
    if seqs is not None and not isinstance(seqs, Sequences):
        raise TypeError(f"seqs is a {type(seqs).__name__}; it must be an anyattn.Sequences")
    q, k, v = _typed(q, k, v)
    q_shape, k_shape = _shapes(q, k, v, seqs)
    rows, columns, pages = q_shape[-3], k_shape[-3], None
    if seqs is None:
        q_side, kv_side = Side(rows), Side(columns)
    else:
        q = q.unsqueeze(0) if seqs._flat[0] else q
        k, v = (k.unsqueeze(0), v.unsqueeze(0)) if seqs._flat[1] else (k, v)
        q_side, kv_side, pages = seqs._place(q, k)
        columns = columns if pages is None else columns * pages.shape[1]
    if rows > MAX_TOKENS or columns > MAX_TOKENS:
        raise ValueError(f"q has {rows} tokens a row and k has {columns}; the limit is {MAX_TOKENS}")
    count = q_shape[0] if seqs is None or seqs._count is None else seqs._count
    if count > MAX_TOKENS or count * q_shape[-2] > MAX_ROWS:
        raise ValueError(
            f"q has {count} sequences of {q_shape[-2]} heads; the limit is {MAX_TOKENS} sequences, "
            f"and {MAX_ROWS} for their product"
        )
    if q.numel() > MAX_ROWS * q_shape[-1] or k.numel() > MAX_ROWS * q_shape[-1]:
        raise ValueError(
            f"q has shape {tuple(q_shape)} and k {tuple(k_shape)}; of tokens times heads, the limit is {MAX_ROWS}"
        )
    # `index` fixes a symbolic head dim: torch 2.4 cannot guard on its power, and would recompile at each call.
    scale = operator.index(q_shape[-1]) ** -0.5 if scale is None else finite("scale", scale)
    if softcap is not None and (softcap := finite("softcap", softcap)) < _LEAST_SOFTCAP:
        raise ValueError(f"softcap is {softcap}; it must be {_LEAST_SOFTCAP} or more, or None for no cap")
    if not 0 <= (dropout := finite("dropout", dropout)) <= 1:
        raise ValueError(f"dropout is {dropout}; it must be from 0 to 1")
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    band, deterministic = _band(causal, window), flag("deterministic", deterministic)
    intervals = None
    keeps: tuple[Keep, ...] = ()
    predicates: tuple[Predicate, ...] = ()
    if mask is not None:
        mask = as_mask(mask)
        band, keeps, predicates = band.intersect(mask._band), _keeps(mask, q, columns), mask._predicates
        if mask._intervals and count > 0 and columns > 0:
            intervals = interval_table(mask._intervals, q, q_side, kv_side, count, columns)
    if bias is not None:
        bias = broadcastable("bias", float_tensor("bias", bias, q.device), _score_shape(q, columns))
    if alibi is not None:
        alibi = _slopes(alibi, q, count)
    if sinks is not None:
        if (sinks := float_tensor("sinks", sinks, q.device)).shape != q.shape[2:3]:
            raise ValueError(f"sinks has shape {tuple(sinks.shape)}; it must be [heads] = ({q.shape[2]},)")
        sinks = sinks.to(stats_dtype(q.dtype)).contiguous()
    # By position: keywords would add half a microsecond to every call.
    return Call(
        q, k, v, q_side, kv_side, scale, band, pages, intervals, keeps, predicates, softcap, bias, alibi, sinks,
        dropout, draw_seed(q.device) if seeded and dropout > 0 else None, deterministic,
    )  # fmt: skip


def _typed(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
        if tensor.dtype not in FLOATS:
            raise TypeError(f"{name} has dtype {tensor.dtype}; it must be float16, bfloat16, float32 or float64")
    q, k, v = plain("q", q), plain("k", k), plain("v", v)
    if not q.device == k.device == v.device:
        on_device("k", k, q.device)
        on_device("v", v, q.device)
    if (dtype := autocast_for(q)) is not None:
        q, k, v = (tensor if tensor.dtype == torch.float64 else tensor.to(dtype) for tensor in (q, k, v))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v have dtypes {q.dtype}, {k.dtype} and {v.dtype}; they must have the same")
    return q, k, v


def _shapes(q: Tensor, k: Tensor, v: Tensor, seqs: Sequences | None) -> tuple[torch.Size, torch.Size]:
    """Those of q and k, once all three fit each other."""
    q_packed, kv_packed = (False, False) if seqs is None else seqs._flat
    paged = seqs is not None and seqs._pages is not None
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    for name, shape, packed in (("q", q_shape, q_packed), ("k", k_shape, kv_packed), ("v", v_shape, kv_packed)):
        if len(shape) != (3 if packed else 4):
            layout = "[tokens, heads, dim] with packed seqs" if packed else "[batch, len, heads, dim]"
            layout = "[pages, page_size, heads, dim]" if paged and name != "q" else layout
            raise ValueError(f"{name} has shape {tuple(shape)}; it must be {layout}")
    heads, kv_heads, dim = q_shape[-2], k_shape[-2], q_shape[-1]
    if k_shape[0] != v_shape[0] or k_shape[-3] != v_shape[-3] or kv_heads != v_shape[-2]:
        raise ValueError(f"k has shape {tuple(k_shape)} and v {tuple(v_shape)}; only their last dims may differ")
    if dim != k_shape[-1]:
        raise ValueError(f"q has head dim {dim} and k {k_shape[-1]}; they must be equal")
    if dim == 0 or v_shape[-1] == 0:
        raise ValueError(f"q has head dim {dim} and v {v_shape[-1]}; both must be 1 or more")
    if heads != 0 and (kv_heads == 0 or heads % kv_heads != 0):
        raise ValueError(f"q has {heads} heads and k {kv_heads}; q's must be a multiple of k's (heads are dim -2)")
    if not (q_packed or paged) and q_shape[0] != k_shape[0]:
        raise ValueError(f"q has a batch of {q_shape[0]} and k of {k_shape[0]}; they must be equal")
    return q_shape, k_shape


def flag(name: str, value: object) -> bool:
    if value is not True and value is not False and (hasattr(value, "__len__") or value not in (False, True)):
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


def _keeps(mask: Mask, q: Tensor, columns: int) -> tuple[Keep, ...]:
    keeps = []
    for tensor, block_q, block_kv in mask._keeps:
        name = "mask" if block_q == 1 and block_kv == 1 else "the block layout of mask"
        tensor = broadcastable(name, on_device(name, tensor, q.device), _score_shape(q, columns, block_q, block_kv))
        keeps.append(Keep(tensor, block_q, block_kv))
    return tuple(keeps)


def _slopes(alibi: Tensor, q: Tensor, sequences: int) -> Tensor:
    alibi, heads = float_tensor("alibi", alibi, q.device), q.shape[2]
    if alibi.dim() not in (1, 2) or alibi.shape[-1] != heads or (alibi.dim() == 2 and 1 != alibi.shape[0] != sequences):
        raise ValueError(
            f"alibi has shape {tuple(alibi.shape)}; it must be [heads] or [sequences, heads] = {sequences, heads}"
        )
    if alibi.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi requires a gradient, but slopes get none; detach it, or pass learned slopes as bias")
    return (alibi if alibi.dim() == 2 else alibi[None]).to(stats_dtype(q.dtype)).contiguous()
