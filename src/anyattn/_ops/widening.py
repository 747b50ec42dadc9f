"""A call with a float8 cache or a scale for v. To be differentiated, it runs on copies of k and v in q's dtype."""

from __future__ import annotations

from typing import Callable

from torch import Tensor

from .._call import Call, changed
from .._features import scales
from .._features.tracing import is_exporting_onnx

Attend = Callable[[Call, bool], "tuple[Tensor, Tensor | None]"]


def attend(run: Attend, call: Call, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    q, k, v = call.q, call.k, call.v
    if not (scales.any_needs_gradient(q, k, v, call.bias, call.sinks, call.captured) or is_exporting_onnx()):
        return run(call, return_lse)
    wide = {"k": k.to(q.dtype), "v": v.to(q.dtype), "v_scale": None, "v_factor": 1.0}
    out, lse = run(changed(call, wide), return_lse)
    return (out * scales.gains(call)).to(q.dtype), lse
