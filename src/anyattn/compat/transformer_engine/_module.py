"""`DotProductAttention`. Its attributes have the original's names, so that its `forward` can serve that class too."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Callable

import torch
from torch import Tensor, nn

from . import _layouts, _lengths, _visibility
from ._context import context_of

# For each attn_mask_type: whether it is padded, causal, and aligned bottom-right (None if the type does not say).
_MASK_TYPES = {
    "no_mask": (False, False, None),
    "arbitrary": (False, False, None),
    "padding": (True, False, None),
    "causal": (False, True, False),
    "padding_causal": (True, True, False),
    "causal_padding": (True, True, False),
    "causal_bottom_right": (False, True, True),
    "padding_causal_bottom_right": (True, True, True),
}


class Unsupported(NotImplementedError):
    """Raised before any work is done, so that the patch can leave the call to TransformerEngine."""


class DotProductAttention(nn.Module):
    """The arguments are those of TransformerEngine 2.21, for any head dim, float dtype and device.

    FP8, `inference_params`, `score_mod` and `thd_attention_policies` raise `NotImplementedError`.
    """

    softmax_offset: Tensor
    unfused_attention: Any  # an attribute of the original class, in which older releases keep the scale

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__()
        _mask_type(attn_mask_type)
        if attention_type not in ("self", "cross"):
            raise ValueError(f"attention_type is {attention_type!r}; it must be 'self' or 'cross'")
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = num_gqa_groups or num_attention_heads
        if num_attention_heads % self.num_gqa_groups:
            raise ValueError(f"num_gqa_groups is {num_gqa_groups}; it must divide the {num_attention_heads} heads")
        dims = (kv_channels, kv_channels) if isinstance(kv_channels, int) else kv_channels
        self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v = dims
        self.softmax_scale = dims[0] ** -0.5 if softmax_scale is None else softmax_scale
        self.qkv_format, self.attn_mask_type, self.attention_type = qkv_format, attn_mask_type, attention_type
        self.window_size, self.bottom_right_diagonal = window_size, bottom_right_diagonal
        self.softcap, self.attention_dropout, self.return_max_logit = softcap, attention_dropout, return_max_logit
        self.layer_number, self.name = layer_number or 1, name
        self.deterministic = os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0"
        self.tp_group, self.tp_size = tp_group, tp_size if tp_group is None else tp_group.size()
        tracked = get_rng_state_tracker is not None and not sequence_parallel
        self.rng_states_tracker = get_rng_state_tracker() if tracked else None  # type: ignore[misc]
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        self.softmax_type = softmax_type
        device = "cuda" if torch.cuda.is_available() else "cpu"
        add_softmax_offset(self, softmax_type, torch.zeros(num_attention_heads // self.tp_size, device=device))

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        self.tp_group = tp_group

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: list[int] | None,
        cp_stream: Any,
        cp_comm_type: str = "p2p",
        load_balancing_strategy: Any = None,
    ) -> None:
        """The ranks and the stream are kept but not needed: the group knows its ranks, and overlaps on its own."""
        self.cp_group, self.cp_global_ranks, self.cp_stream = cp_group, cp_global_ranks, cp_stream
        self.cp_comm_type, self.load_balancing_strategy = cp_comm_type, load_balancing_strategy

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        drop_extra_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def forward(
        self,
        query_layer: Any = None,
        key_layer: Any = None,
        value_layer: Any = None,
        attention_mask: Tensor | tuple[Tensor, Tensor] | None = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | Tensor | None = None,
        max_seqlen_kv: int | Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: Any = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool | None = False,
        bf16_backward: bool | None = False,
        num_splits: int | None = 1,
        *,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        thd_attention_policy_dispatch: str = "auto",
        **others: Any,
    ) -> Any:
        """`None` means the constructor's value.

        `checkpoint_core_attention`, `fast_zero_fill`, `pad_between_seqs`, `bf16_backward` and `num_splits` tune the
        original's kernels and have nothing to change here: no scores are ever kept, and padding is always zeroed.
        """
        if others or inference_params is not None or fp8_output:
            _refuse({"inference_params": inference_params, "fp8_output": fp8_output, **others})
        q, k, v = query_layer, key_layer, value_layer
        if qkv_layer is not None or kv_layer is not None or q is None or k is None or v is None:
            q, k, v = _unpack(q, k, v, qkv_layer, kv_layer, qkv_interleave_dim)
        settings = self.__dict__  # older releases lack some
        layout = qkv_format or self.qkv_format
        if q.ndim < 3 or k.ndim < 3:  # before their sizes are read
            _layouts.check_ranks(q, k, v, layout)
        attn_mask_type = attn_mask_type or self.attn_mask_type
        padding, causal, bottom_right = _MASK_TYPES.get(attn_mask_type) or _mask_type(attn_mask_type)
        if bottom_right is None:
            chosen = settings.get("bottom_right_diagonal") if bottom_right_diagonal is None else bottom_right_diagonal
            bottom_right = chosen is None or bool(chosen)
        if not bottom_right:  # with equal lengths the two alignments are the same
            if padding and cu_seqlens_q is not None:
                bottom_right = cu_seqlens_q is cu_seqlens_kv
            elif not padding or isinstance(attention_mask, Tensor):
                bottom_right = q.shape[layout == "bshd"] == k.shape[layout == "bshd"]

        context = None
        if self.cp_group is not None:
            balancing = settings.get("load_balancing_strategy")
            zigzag = getattr(balancing, "value", balancing) != "no_load_balance"
            context = context_of(self.cp_group, settings.get("cp_comm_type"), zigzag)
        options = _visibility.band(causal, self.window_size if window_size is None else window_size, bottom_right)
        if layout == "thd":
            if not padding:
                raise ValueError(f"attn_mask_type is {attn_mask_type!r}; with qkv_format 'thd' it must name padding")
            slots = (cu_seqlens_q_padded, cu_seqlens_kv_padded)
            maxima = (max_seqlen_q, max_seqlen_kv)
            options["seqs"] = _lengths.packed(cu_seqlens_q, cu_seqlens_kv, *slots, *maxima)
        elif padding and cu_seqlens_q is not None and cu_seqlens_kv is not None:
            options["seqs"] = _lengths.padded(cu_seqlens_q, cu_seqlens_kv)
        elif padding:
            _visibility.pad(options, attention_mask)
        elif attn_mask_type == "arbitrary":
            _visibility.hide(options, attention_mask)

        options["scale"] = (self if "softmax_scale" in settings else self.unfused_attention).softmax_scale
        if softcap := settings.get("softcap") if softcap is None else softcap:
            options["softcap"] = softcap
        if core_attention_bias_type != "no_bias" or core_attention_bias is not None or alibi_slopes is not None:
            self_attention = self.attention_type == "self" and q.shape[:-2] == k.shape[:-2]
            aligned = bottom_right or self_attention
            _add_bias(options, core_attention_bias_type, core_attention_bias, alibi_slopes, q, aligned)
        if settings.get("softmax_type", "vanilla") != "vanilla":
            options["sinks"] = self.softmax_offset.to(q.device)
        if self.deterministic:
            options["deterministic"] = True

        if context is not None and ("bias" in options or _visibility.is_dense(options)):
            name = "core_attention_bias" if "bias" in options else "attention_mask"
            raise Unsupported(f"{name} is not supported with context parallelism; padding can come as cu_seqlens")
        if self.training and self.attention_dropout:
            tracker = self.rng_states_tracker
            with contextlib.nullcontext() if tracker is None else tracker.fork():
                out = _layouts.attend(q, k, v, layout, {**options, "dropout": self.attention_dropout}, context)
        else:
            out = _layouts.attend(q, k, v, layout, options, context)
        return (out, _layouts.max_logit(q, k, v, layout, options, context)) if settings.get("return_max_logit") else out


def add_softmax_offset(module: nn.Module, softmax_type: str, zeros: Tensor) -> None:
    """Give the module the sink logits of that `softmax_type`."""
    if softmax_type == "learnable":
        module.register_parameter("softmax_offset", nn.Parameter(zeros))
    elif softmax_type in ("vanilla", "off-by-one"):
        module.register_buffer("softmax_offset", None if softmax_type == "vanilla" else zeros, persistent=False)
    else:
        raise ValueError(f"softmax_type is {softmax_type!r}; it must be 'vanilla', 'off-by-one' or 'learnable'")


def drop_extra_state(state_dict: dict[str, Any], prefix: str) -> None:
    """TransformerEngine's checkpoints hold FP8 scaling state for attention, which has no use here."""
    for key in ("_extra_state", "fused_attention._extra_state"):
        state_dict.pop(prefix + key, None)


def _mask_type(name: str) -> tuple[bool, bool, bool | None]:
    found = _MASK_TYPES.get(str(name).replace(",", "_"))
    if found is None:
        raise ValueError(f"attn_mask_type is {name!r}; it must be one of {', '.join(_MASK_TYPES)}")
    return found


def _refuse(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise Unsupported(f"anyattn's DotProductAttention does not support {name}")


def _unpack(q: Any, k: Any, v: Any, qkv: Tensor | None, kv: Tensor | None, dim: int) -> tuple[Tensor, ...]:
    if qkv is not None and q is k is v is kv is None and qkv.shape[dim] == 3:
        return qkv.unbind(dim)
    if kv is not None and q is not None and k is v is qkv is None and kv.shape[dim] == 2:
        return q, *kv.unbind(dim)
    raise ValueError(
        "pass query_layer, key_layer and value_layer; or query_layer and kv_layer; or qkv_layer alone, where the"
        f" last two hold their 2 and 3 parts on dim {dim}"
    )


def _add_bias(
    options: dict[str, Any], kind: str, bias: Tensor | None, slopes: Tensor | None, q: Tensor, bottom_right: bool
) -> None:
    if kind == "alibi" and bias is None:
        if not bottom_right:
            raise Unsupported("core_attention_bias_type 'alibi' in cross attention needs a bottom-right diagonal")
        options["alibi"] = _default_slopes(q.shape[-2], q.device) if slopes is None else slopes
    elif kind in ("pre_scale_bias", "post_scale_bias") and bias is not None and slopes is None:
        if q.dim() == 3:
            raise Unsupported("core_attention_bias is not supported with qkv_format 'thd'")
        if kind == "pre_scale_bias" and "softcap" in options:
            raise Unsupported("core_attention_bias_type 'pre_scale_bias' is not supported together with softcap")
        options["bias"] = bias if kind == "post_scale_bias" else bias * options["scale"]
    else:
        raise ValueError(
            f"core_attention_bias_type is {kind!r}; it must be 'pre_scale_bias' or 'post_scale_bias' with"
            " core_attention_bias, 'alibi' with or without alibi_slopes, or 'no_bias' with neither"
        )


def _default_slopes(heads: int, device: torch.device) -> Tensor:
    """The slopes of the ALiBi paper.

    For a power of two of heads they are a geometric series. Further heads take every other slope of the series for the
    next power of two.
    """
    base = 1 << (heads.bit_length() - 1)
    head = torch.arange(heads, device=device, dtype=torch.float32)
    return torch.exp2(torch.where(head < base, 2 * head + 2, 2 * (head - base) + 1) * (-4 / base))
