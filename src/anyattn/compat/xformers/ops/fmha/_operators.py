"""The values of `op=`. Each named a kernel for the same function, so here one only chooses the layout of the LSE."""

from __future__ import annotations

from types import ModuleType

from .common import AttentionBwOpBase, AttentionFwOpBase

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
cutlass_blackwell = _family("cutlass_blackwell")
flash = _family("flash")
flash3 = _family("flash3")
ck = _family("ck")
ck_splitk = _family("ck_splitk", backward=False)
triton_splitk = _family("triton_splitk", backward=False)

ALL_FW_OPS = [cutlass.FwOp, flash.FwOp, flash3.FwOp, triton_splitk.FwOp]
ALL_BW_OPS = [cutlass.BwOp, flash.BwOp, flash3.BwOp]
