"""Descriptors for TMA, the unit that fetches a tile and fills what lies out of bounds with zeros.

A sequence ends in the middle of its tensor, where TMA would read on. So an operand is described as `WINDOW` tokens,
plus two axes whose coordinates together add any offset to the address. A kernel picks the offset that puts its
sequence's last token at the end of the window. Every descriptor starts at its tensor's own address, because TMA can
fault on one that starts in unmapped memory, whatever the coordinates.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .arguments import Job
from .records import QUAD, WINDOW, Dims, Operand, PerToken, Tiles, VectorGrid


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Operands are aligned by construction, and Triton's checks take longer than the launch."""


def of_matrix(matrix: Tensor, tiles: Tiles, rows: int, columns: int) -> Any:
    return _Descriptor(matrix, matrix.shape, matrix.stride(), [rows, columns]) if tiles.tma else None


def of_rows(x: Operand, tiles: Tiles, rows: int, dims: Dims) -> Any:
    """[high offset, low offset, window, feature]. The offset counts vectors of 8 elements, too few bytes in float8."""
    if not tiles.tma or x.pages is not None or x.data.element_size() == 1:
        return None
    shape = (WINDOW, WINDOW, WINDOW, x.data.shape[3])
    return _Descriptor(x.data, shape, (8 * WINDOW, 8, x.row, 1), [1, 1, rows, dims.main])


def of_bias(job: Job, tiles: Tiles) -> Any:
    """[batch, head, row, column]. An axis along which the bias broadcasts has one entry."""
    bias = job.params.bias
    if not tiles.tma or not isinstance(bias, VectorGrid):
        return None
    batch, heads, rows, columns = bias.data.shape
    shape = (batch if bias.batch else 1, heads if bias.head else 1, rows, columns)
    strides = (bias.batch or bias.row, bias.head or bias.row, bias.row, 1)
    return _Descriptor(bias.data, shape, strides, [1, 1, tiles.block_q, tiles.block_kv])


def of_values(x: PerToken, tiles: Tiles, count: int) -> Any:
    """[plane and head, offset in groups of 4 values, window].

    As for operands, a kernel picks the offset that makes the window end with its sequence. The window is as long as a
    row, so it starts in the row before. That is why a `PerToken` has an unused first row.
    """
    if not tiles.tma:
        return None
    shape = (x.data.shape[0] - 1, x.size // QUAD + 1, x.size)
    return _Descriptor(x.data, shape, (x.size, QUAD, 1), [1, 1, count])
