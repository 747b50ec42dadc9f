"""Descriptors for the tensor memory accelerator, which fetches a tile and fills what lies out of bounds with zeros.

To make a sequence's end a bound, tokens get two axes over the same memory: an offset, and a window as long as any
sequence, which ends at that offset. A kernel sets the offset to its sequence's end and reads the window's last part.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .arguments import Job
from .records import QUAD, Dims, Operand, PerToken, Tiles, VectorGrid


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Operands are aligned by construction, and Triton's checks take longer than the launch."""


class _Before:
    """An address some elements before a tensor. No coordinates that kernels use lead outside the tensor."""

    def __init__(self, tensor: Tensor, elements: int) -> None:
        self.tensor, self.dtype = tensor, tensor.dtype
        self._address = tensor.data_ptr() - elements * tensor.element_size()

    def data_ptr(self) -> int:
        return self._address


def of_matrix(matrix: Tensor, tiles: Tiles, rows: int, columns: int) -> Any:
    return _Descriptor(matrix, matrix.shape, matrix.stride(), [rows, columns]) if tiles.tma else None


def of_rows(x: Operand, tiles: Tiles, rows: int, dims: Dims) -> Any:
    """[batch, head, offset, window, feature]."""
    if not tiles.tma or x.pages is not None:
        return None
    shape = (x.data.shape[0], x.heads, x.size + 1, x.size, x.data.shape[3])
    strides = (x.batch, x.head, x.row, x.row, 1)
    return _Descriptor(_Before(x.data, x.size * x.row), shape, strides, [1, 1, 1, rows, dims.main])


def of_bias(job: Job, tiles: Tiles) -> Any:
    """[batch, head, row, column]. An axis along which the bias broadcasts has one entry."""
    bias = job.scene.bias
    if not tiles.tma or not isinstance(bias, VectorGrid):
        return None
    batch, heads, rows, columns = bias.data.shape
    shape = (batch if bias.batch else 1, heads if bias.head else 1, rows, columns)
    strides = (bias.batch or bias.row, bias.head or bias.row, bias.row, 1)
    return _Descriptor(bias.data, shape, strides, [1, 1, tiles.block_q, tiles.block_kv])


def of_values(x: PerToken, tiles: Tiles, count: int) -> Any:
    """[plane and head, offset in quads, window]."""
    if not tiles.tma:
        return None
    shape = (x.data.numel() // x.size, x.size // QUAD + 1, x.size)
    return _Descriptor(_Before(x.data, x.size), shape, (x.size, QUAD, 1), [1, 1, count])
