"""The values of `op=`. Each named a kernel for the same function, so here one only chooses the layout of the LSE."""

from __future__ import annotations

from types import ModuleType
from typing import ClassVar, Optional

import torch


class AttentionOpBase:
    NAME: ClassVar[str]
    SUPPORTED_DEVICES: ClassVar[set[str]] = {"cuda", "cpu", "mps"}
    SUPPORTED_DTYPES: ClassVar[set[torch.dtype]] = {torch.float16, torch.bfloat16, torch.float32}
    SUPPORTED_MAX_K: ClassVar[float] = float("inf")
    VARLEN_LSE_PACKED: ClassVar[bool] = True

    @classmethod
    def is_available(cls) -> bool:
        return True


class AttentionFwOpBase(AttentionOpBase):
    pass


class AttentionBwOpBase(AttentionOpBase):
    pass


AttentionOp = tuple[Optional[type[AttentionFwOpBase]], Optional[type[AttentionBwOpBase]]]

COMMON = ("AttentionOp", "AttentionOpBase", "AttentionFwOpBase", "AttentionBwOpBase")
FAMILIES: dict[str, ModuleType] = {}


def _family(name: str, *, backward: bool = True, lse_packed: bool = True) -> ModuleType:
    FAMILIES[name] = module = ModuleType(f"{__package__}.{name}")
    bases = {"FwOp": AttentionFwOpBase, **({"BwOp": AttentionBwOpBase} if backward else {})}
    for stage, base in bases.items():
        fields = {"NAME": f"{name}{stage[0]}@anyattn", "VARLEN_LSE_PACKED": lse_packed}
        # A qualified name that leads back to the class lets a module that stores its `op` be pickled.
        fields.update(__module__=__name__, __qualname__=f"{name}.{stage}")
        setattr(module, stage, type(stage, (base,), fields))
    vars(module)["__all__"] = list(bases)
    return module


cutlass = _family("cutlass", lse_packed=False)
flash = _family("flash")
flash3 = _family("flash3")
ck = _family("ck")
ck_splitk = _family("ck_splitk", backward=False)
triton_splitk = _family("triton_splitk", backward=False)


def wants_packed_lse(op: object) -> bool:
    """Check `op`, an operator or a pair of them, and read the forward one's layout."""
    stages = op if isinstance(op, (tuple, list)) and len(op) == 2 else (op,)
    for stage in stages:
        # By name, since an installed xformers may have made it before the patch.
        if stage is not None and not any(base.__name__ == "AttentionOpBase" for base in getattr(stage, "__mro__", ())):
            raise ValueError(f"op is {op!r}; it must be None, an operator class of xformers or a pair of them")
    return getattr(stages[0], "VARLEN_LSE_PACKED", True)
