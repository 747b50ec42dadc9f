"""FlashAttention's spelling of the options."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ... import attention
from .._float8 import kv_scale, widened
from .._numbers import real, truth, whole

Scores = tuple[Any, Any, Any, Any]  # softmax_scale, causal, window_size and softcap


def attend(q: Tensor, k: Tensor, v: Tensor, scores: Scores, **options: Any) -> Any:
    try:
        return attention(widened(q), k, v, **translated(scores), **options)
    except (TypeError, ValueError) as error:
        raise theirs(error) from error


def translated(scores: Scores) -> dict[str, Any]:
    scale, causal, window_size, softcap = scores
    softcap = real("softcap", softcap)
    return {
        "scale": real("softmax_scale", scale),
        "causal": truth("causal", causal),
        "window": _window(window_size),
        "softcap": None if softcap is None or softcap <= 0 else softcap,
    }


def _window(window_size: Any) -> tuple[int | None, int | None] | None:
    if window_size is None:
        return None
    if not hasattr(window_size, "__len__") or getattr(window_size, "ndim", 1) != 1 or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}; it must be a pair (left, right), with -1 for no limit")
    left, right = whole("window_size[0]", window_size[0]), whole("window_size[1]", window_size[1])
    left, right = None if left is None or left < 0 else left, None if right is None or right < 0 else right
    return None if left is None and right is None else (left, right)


def probability(dropout_p: Any) -> float:
    """Callers have passed 1e-30 to make the original return its LSE. No weight is dropped at that rate."""
    value = real("dropout_p", dropout_p)
    return 0.0 if value is None or 0 < value < 2**-25 else value


def fa2_lse(lse: Tensor) -> Tensor:
    """It carries no gradient, and is +inf in a row that sees no key."""
    return lse.detach().nan_to_num(nan=float("nan"), posinf=float("inf"), neginf=float("inf"))


def unbind(name: str, joined: Tensor, count: int, heads: Any = None) -> tuple[Tensor, ...]:
    """The parts of `[..., count, heads, dim]`; or q, k and v from `[batch, len, heads + 2 * kv_heads, dim]`."""
    if heads is not None and joined.dim() == 4:
        heads = whole("num_heads_q", heads)
        kv_heads, odd = divmod(joined.shape[2] - heads, 2)
        if odd or min(heads, kv_heads) < 1:
            raise RuntimeError(f"{name} has {joined.shape[2]} heads; they must be num_heads_q, {heads}, and pairs")
        return tuple(joined.split([heads, kv_heads, kv_heads], 2))
    if joined.dim() < 4 or joined.shape[-3] != count:
        raise RuntimeError(f"{name} has shape {tuple(joined.shape)}; it must be [..., {count}, heads, dim]")
    return joined.unbind(-3)


def descaled(
    qv: Tensor | None, q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None
) -> Any:
    """The `kv_scale` for these."""
    if q_descale is None and k_descale is None and v_descale is None:
        return None
    if qv is not None:  # the two parts of a score would need a scale each
        raise NotImplementedError("anyattn's flash_attn does not take q_descale, k_descale or v_descale with qv")
    try:
        return kv_scale(("q_descale", q_descale), ("k_descale", k_descale), ("v_descale", v_descale))
    except (TypeError, ValueError) as error:
        raise theirs(error) from error


def theirs(error: Exception) -> RuntimeError:
    """The error with the original's type, and its names for the scales."""
    message = str(error).replace("the kv_scale of k", "q_descale or k_descale")
    return RuntimeError(message.replace("the kv_scale of v", "v_descale"))


def refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"anyattn's flash_attn does not take {name}; it must be None")
