"""Where tiles of keys write dK and dV: see `KeyGradients` in store.cuh."""

from __future__ import annotations

from ctypes import c_int, c_int64

from ..._call import Gradients
from ..tape import Recorder
from .compiler import Build, Family, Macros, loaded
from .structs import Pointer, Struct, fields

_TILES_A_WORKER = 4  # with fewer, the last tiles leave much of the GPU idle
_SUMS_A_BLOCK = 1024


class KeyGradients(Struct):
    _fields_ = fields(dk=Pointer, dv=Pointer, dk_parts=Pointer, dv_parts=Pointer, parts=c_int, heads=c_int)


class SumParts(Struct):
    _fields_ = fields(to=KeyGradients, rows=c_int64)


def build(family: Family, operands: Macros) -> Build:
    return Build(family, "sum_parts", operands, SumParts)


def parts_of_heads(gradients: Gradients, tile: int, workers: int) -> int:
    """Into how many parts to split the query heads of a KV head, so that there are enough tiles of keys."""
    batch, columns, kv_heads, _ = gradients.dk.shape
    group, tiles = gradients.dq.shape[2] // kv_heads, batch * kv_heads * -(-columns // tile)
    enough = (count for count in range(1, group) if tiles * count >= _TILES_A_WORKER * workers)
    return next((count for count in enough if group % count == 0), group)


class Parts:
    """Each KV head has `count` parts, and each of those `heads` query heads, or a share of one head's queries."""

    def __init__(self, gradients: Gradients, count: int, recorder: Recorder, all_written: bool = False) -> None:
        self._recorder, self._totals = recorder, gradients[1:3]
        batch, columns, kv_heads, _ = gradients.dk.shape
        self.count, self.heads = count, max(1, gradients.dq.shape[2] // kv_heads // count)
        shapes = [(batch, columns, kv_heads, count, x.shape[3]) for x in self._totals] * (count > 1)
        self._parts = [recorder.buffer(shape, zeroed=not all_written) for shape in shapes]

    def struct(self) -> KeyGradients:
        (dk, dv), (dk_parts, dv_parts) = self._totals, self._parts or (None, None)
        return KeyGradients(dk=dk, dv=dv, dk_parts=dk_parts, dv_parts=dv_parts, parts=self.count, heads=self.heads)

    def finish(self, family: Family, operands: Macros) -> None:
        if self._parts:
            kernel = loaded(build(family, operands), self._recorder.device.index, 0)
            parameters = SumParts(to=self.struct(), rows=self._totals[0][..., 0].numel())
            blocks = -(-max(x.numel() for x in self._totals) // _SUMS_A_BLOCK)
            self._recorder.launch(kernel, blocks, parameters.field())
