"""`xformers.ops.fmha.common`: a call as a value, and the operator classes that run one."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, Optional

import torch
from torch import Tensor

from ..... import explain
from ...._numbers import real
from . import _functions, attn_bias
from ._translate import translate

__all__ = ["AttentionBwOpBase", "AttentionFwOpBase", "AttentionOp", "AttentionOpBase", "Context", "Gradients", "Inputs"]


@dataclasses.dataclass
class Inputs:
    query: Tensor
    key: Tensor
    value: Tensor
    attn_bias: Any = None
    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    is_partial: bool = False

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def scale_float(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    @property
    def nbytes(self) -> int:
        return sum(x.untyped_storage().nbytes() for x in (self.query, self.key, self.value))

    def get_output_dtype(self) -> torch.dtype:
        widened = torch.promote_types(self.query.dtype, torch.float32)
        return self.output_dtype or (widened if self.is_partial else self.query.dtype)

    def get_qkv_in_bmghk(self) -> tuple[Tensor, ...]:
        return tuple(x[(slice(None),) * 2 + (None,) * (5 - x.dim())] for x in (self.query, self.key, self.value))

    def normalize_bmhk(self) -> tuple[int, ...]:
        """Give operands of rank 3 a dim of heads. Returns the shape of the output before that."""
        shape, bias = (*self.query.shape[:-1], self.value.shape[-1]), self.attn_bias
        if self.query.dim() == 3:
            self.query, self.key, self.value = (x.unsqueeze(2) for x in (self.query, self.key, self.value))
            if isinstance(bias, Tensor):
                self.attn_bias = bias.unsqueeze(1)
            elif isinstance(bias, attn_bias.LowerTriangularMaskWithTensorBias):
                self.attn_bias = bias.add_bias(bias._bias.unsqueeze(1))
        return shape

    def validate_inputs(self) -> None:
        """Raise what the call would raise, without running it."""
        _functions.refuse_quantised(self.key, self.value)
        try:
            q, k, v, options = translate(self.query, self.key, self.value, self.attn_bias)
            explain(q, k, v, **options, scale=real("scale", self.scale), dropout=real("p", self.p))
        except TypeError as error:
            raise ValueError(str(error)) from None


@dataclasses.dataclass
class Context:
    lse: Tensor
    out: Tensor
    op_bw: Any = None
    rng_state: Any = None
    qkv_share_storage: bool = False


@dataclasses.dataclass
class Gradients:
    dq: Tensor
    dk: Tensor
    dv: Tensor
    db: Tensor | None = None


class AttentionOpBase:
    NAME: ClassVar[str]
    OPERATOR_CATEGORY = "memory_efficient_attention"
    CUDA_MINIMUM_COMPUTE_CAPABILITY = (0, 0)
    SUPPORTED_DEVICES: ClassVar[set[str]] = {"cuda", "cpu", "mps"}
    SUPPORTED_DTYPES: ClassVar[set[torch.dtype]] = {torch.float16, torch.bfloat16, torch.float32}
    SUPPORTED_MIN_K, SUPPORTED_MAX_K = 1, float("inf")
    SUPPORTED_ATTN_BIAS_TYPES = (
        type(None),
        Tensor,
        *(getattr(attn_bias, name) for name in attn_bias.__all__ if name.endswith(("Mask", "TensorBias"))),
    )
    SUPPORTS_BMGHK = SUPPORTS_CUSTOM_SCALE = SUPPORTS_DIFFERENT_VALUE_EMBED = True
    SUPPORTS_DROPOUT = SUPPORTS_OUTPUT_DTYPE = SUPPORTS_PARTIAL = True
    VARLEN_LSE_PACKED: ClassVar[bool] = True

    @classmethod
    def is_available(cls) -> bool:
        return True

    @classmethod
    def supports(cls, d: Inputs) -> bool:
        return not cls.not_supported_reasons(d)

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        try:
            Inputs.validate_inputs(d)  # d may be an installed xformers' own
        except (ValueError, NotImplementedError) as error:
            return [str(error)]
        return []

    @classmethod
    def shape_not_supported_reasons(cls, Mq: int, Mkv: int, K: int, Kv: int) -> list[str]:
        return [] if min(K, Kv) >= 1 else [f"the head dims are {K} and {Kv}; both must be 1 or more"]


class AttentionFwOpBase(AttentionOpBase):
    @classmethod
    def apply(cls, inp: Inputs, needs_gradient: bool) -> tuple[Tensor, Context | None]:
        call = inp.query, inp.key, inp.value, inp.attn_bias, inp.p, inp.scale
        if not needs_gradient:
            return _functions.memory_efficient_attention_forward(*call, output_dtype=inp.get_output_dtype()), None
        forward = _functions.memory_efficient_attention_forward_requires_grad
        out, lse = forward(*call, op=cls, output_dtype=inp.get_output_dtype())
        return out, Context(lse, out)


class AttentionBwOpBase(AttentionOpBase):
    SUPPORTS_ATTN_BIAS_GRAD = True

    @classmethod
    def apply(cls, ctx: Context, inp: Inputs, grad: Tensor) -> Gradients:
        learned = isinstance(inp.attn_bias, Tensor) and inp.attn_bias.requires_grad
        call = inp.query, inp.key, inp.value, inp.attn_bias, inp.p, inp.scale
        return Gradients(*_functions.gradients(grad, ctx.out, ctx.lse, *call, of_bias=learned))


AttentionOp = tuple[Optional[type[AttentionFwOpBase]], Optional[type[AttentionBwOpBase]]]
