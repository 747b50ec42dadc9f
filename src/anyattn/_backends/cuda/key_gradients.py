"""Where tiles of keys write dK and dV: see `KeyGradients` in store.cuh."""

from __future__ import annotations

from ctypes import c_int

from torch import Tensor

from ..._call import Gradients
from ..tape import Recorder
from .structs import Pointer, Struct, fields

_TILES_A_WORKER = 4  # with fewer, the last tiles leave much of the GPU idle


class KeyGradients(Struct):
    _fields_ = fields(dk=Pointer, dv=Pointer, dk_parts=Pointer, dv_parts=Pointer, parts=c_int, heads=c_int)


class Parts:
    """Splits the query heads of each KV head into `count` parts of `heads`, so that there are enough tiles."""

    def __init__(self, gradients: Gradients, tile: int, workers: int, recorder: Recorder) -> None:
        self._recorder, self._totals = recorder, gradients[1:3]
        batch, columns, kv_heads, _ = gradients.dk.shape
        group, tiles = gradients.dq.shape[2] // kv_heads, batch * kv_heads * -(-columns // tile)
        enough = (count for count in range(1, group) if tiles * count >= _TILES_A_WORKER * workers)
        self.count = next((count for count in enough if group % count == 0), group)
        self.heads = group // self.count
        shapes = [(batch, columns, kv_heads, self.count, x.shape[3]) for x in self._totals] * (self.count > 1)
        self._parts = [recorder.buffer(shape, zeroed=True) for shape in shapes]

    def struct(self) -> KeyGradients:
        (dk, dv), (dk_parts, dv_parts) = self._totals, self._parts or (None, None)
        return KeyGradients(dk=dk, dv=dv, dk_parts=dk_parts, dv_parts=dv_parts, parts=self.count, heads=self.heads)

    def finish(self) -> None:
        """After the last launch."""
        for parts, total in zip(self._parts, self._totals):
            self._recorder.afterwards(_sum, parts, total)


def _sum(parts: Tensor, total: Tensor) -> None:
    total.copy_(parts.sum(3))
