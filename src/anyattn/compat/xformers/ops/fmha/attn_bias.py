"""`xformers.ops.fmha.attn_bias`. A class says where its sequences lie and, in `_band`, which diagonals it keeps.

Attention reads only that description. `materialize` builds the dense form, for callers that want to look at it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ._seqinfo import Device, _GappySeqInfo, _PaddedSeqLenInfo, _SeqLenInfo, moved

B = TypeVar("B", bound="AttentionBias")
Diagonal = TypeVar("Diagonal", bound="BlockDiagonalMask")


class _Band(NamedTuple):
    """The arguments of `anyattn.masks.band`."""

    left: int | None
    right: int | None
    align: str = "bottom_right"


def _dense(band: _Band | None, rows: int, columns: int, dtype: torch.dtype, device: Device) -> Tensor:
    bias = torch.zeros(rows, columns, dtype=dtype, device=device)
    if band is None:
        return bias
    ahead = torch.arange(columns, device=device) - torch.arange(rows, device=device)[:, None]
    if band.align == "bottom_right":
        ahead -= columns - rows
    left = rows + columns if band.left is None else band.left
    return bias.masked_fill((ahead < -left) | (ahead > band.right), -torch.inf)  # type: ignore[operator]


def _at_least(least: int, **values: int) -> None:
    for name, value in values.items():
        if value < least:
            raise ValueError(f"{name} is {value}; it must be {least} or more")


def _queries(q_seqlen: Sequence[int], kv_seqlen: Sequence[int], device: Device) -> _SeqLenInfo:
    if len(q_seqlen) != len(kv_seqlen):
        raise ValueError(f"q_seqlen has {len(q_seqlen)} entries and kv_seqlen {len(kv_seqlen)}; they must pair up")
    return _SeqLenInfo.from_seqlens(q_seqlen, device=device)


class AttentionBias:
    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu") -> Tensor:
        """The additive form: 0 keeps a score and -inf hides it. Its memory is quadratic."""
        raise NotImplementedError(f"{type(self).__name__} does not define materialize")

    def to(self: B, device: Device) -> B:
        return moved(self, device) if dataclasses.is_dataclass(self) else self

    def _band(self) -> _Band | None:
        return None


# One sequence in each batch row


class _Banded(AttentionBias):
    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu") -> Tensor:
        return _dense(self._band(), shape[-2], shape[-1], dtype, device).expand(shape).contiguous()


class LowerTriangularMask(_Banded):
    """Causal, aligned top-left."""

    def __init__(self, device: Device = None) -> None:
        """It holds no tensor, so it fits any device."""

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias)

    def _band(self) -> _Band:
        return _Band(None, 0, "top_left")


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def to(self, device: Device) -> LowerTriangularMaskWithTensorBias:
        return type(self)(self._bias.to(device))

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu") -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias


class LowerTriangularFromBottomRightMask(_Banded):
    def make_local_attention(self, window_size: int) -> LowerTriangularFromBottomRightLocalAttentionMask:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)

    def _band(self) -> _Band:
        return _Band(None, 0)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    _window_size: int

    def __post_init__(self) -> None:
        _at_least(1, window_size=self._window_size)

    def _band(self) -> _Band:
        return _Band(self._window_size - 1, 0)


@dataclass
class LocalAttentionFromBottomRightMask(_Banded):
    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        _at_least(0, window_left=self.window_left, window_right=self.window_right)

    def _band(self) -> _Band:
        return _Band(self.window_left, self.window_right)


# Sequences packed in one batch row: query block n sees key block n


@dataclass
class _Blocks(AttentionBias):
    q_seqinfo: _SeqLenInfo
    k_seqinfo: Any

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu") -> Tensor:
        fitting = (self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1])
        if tuple(shape[-2:]) != fitting:
            raise ValueError(f"shape is {tuple(shape)}; for this bias it must end in {fitting}")
        keys = (torch.arange(*edges) for edges in self.k_seqinfo.intervals())
        return self._scatter(keys, shape, dtype, device)

    def _scatter(self, keys: Iterable[Tensor], shape: Sequence[int], dtype: torch.dtype, device: Device) -> Tensor:
        bias = torch.full(tuple(shape[-2:]), -torch.inf, dtype=dtype, device=device)
        for (start, stop), columns in zip(self.q_seqinfo.intervals(), keys):
            bias[start:stop, columns.to(device)] = _dense(self._band(), stop - start, len(columns), dtype, device)
        return bias.expand(shape)

    def _lengths(self) -> Iterator[tuple[int, int]]:
        for queries, keys in zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals()):
            yield queries[1] - queries[0], keys[1] - keys[0]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten(0, 1) for tensor in tensors]).unsqueeze(0)


def _row_lengths(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.shape[1] for tensor in tensors for _ in range(tensor.shape[0])]


@dataclass
class BlockDiagonalMask(_Blocks):
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls: type[Diagonal], q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Device = None
    ) -> Diagonal:
        queries = _queries(q_seqlen, q_seqlen if kv_seqlen is None else kv_seqlen, device)
        if kv_seqlen is None or list(kv_seqlen) == list(q_seqlen):
            return cls(queries, queries)
        return cls(queries, _SeqLenInfo.from_seqlens(kv_seqlen, device=device))

    @classmethod
    def from_tensor_list(cls: type[Diagonal], tensors: Sequence[Tensor]) -> tuple[Diagonal, Tensor]:
        """Join batches `[b, len, ...]` of different lengths into `[1, tokens, ...]`."""
        bias = cls.from_seqlens(_row_lengths(tensors), device=tensors[0].device)
        bias._batch_sizes = [tensor.shape[0] for tensor in tensors]
        return bias, _joined(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls: type[Diagonal],
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[Diagonal, Tensor, Tensor, Tensor | None]:
        sizes = [tensor.shape[0] for tensor in tensors_q]
        if sizes != [tensor.shape[0] for tensor in tensors_k]:
            raise ValueError("tensors_q and tensors_k must hold as many tensors, with the same batch sizes")
        if tensors_v is not None and [v.shape[:2] for v in tensors_v] != [k.shape[:2] for k in tensors_k]:
            raise ValueError("tensors_v and tensors_k must hold as many tensors, with the same batch sizes and lengths")
        bias = cls.from_seqlens(_row_lengths(tensors_q), _row_lengths(tensors_k), device=tensors_q[0].device)
        bias._batch_sizes = sizes
        return bias, _joined(tensors_q), _joined(tensors_k), None if tensors_v is None else _joined(tensors_v)

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        if self.q_seqinfo.seqstart_py != self.k_seqinfo.seqstart_py:
            raise ValueError("queries and keys have different lengths: use split_queries or split_kv")
        return self.split_queries(tensor)

    def make_causal(self) -> BlockDiagonalCausalMask:
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_causal_from_bottomright(self) -> BlockDiagonalCausalFromBottomRightMask:
        return BlockDiagonalCausalFromBottomRightMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_local_attention(self, window_size: int) -> BlockDiagonalCausalLocalAttentionMask:
        return BlockDiagonalCausalLocalAttentionMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> BlockDiagonalCausalLocalAttentionFromBottomRightMask:
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(
            self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_size
        )


class BlockDiagonalCausalMask(BlockDiagonalMask):
    def _band(self) -> _Band:
        return _Band(None, 0, "top_left")


@dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _window_size: int = 0

    def __post_init__(self) -> None:
        _at_least(1, window_size=self._window_size)
        for q_len, kv_len in self._lengths():
            if q_len - self._window_size >= kv_len:
                raise RuntimeError(f"the last of {q_len} queries sees none of {kv_len} keys through this window")

    def _band(self) -> _Band:
        return _Band(self._window_size - 1, 0, "top_left")


@dataclass
class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    def __post_init__(self) -> None:
        for n, (q_len, kv_len) in enumerate(self._lengths()):
            if kv_len < q_len:
                raise ValueError(f"block {n} has {q_len} queries and {kv_len} keys; it needs at least as many keys")

    def _band(self) -> _Band:
        return _Band(None, 0)


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_least(1, window_size=self._window_size)

    def _band(self) -> _Band:
        return _Band(self._window_size - 1, 0)


# Keys in a cache of equal slots


def _padded(
    q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], device: Device
) -> tuple[_SeqLenInfo, _PaddedSeqLenInfo]:
    queries = _queries(q_seqlen, kv_seqlen, device)
    return queries, _PaddedSeqLenInfo.from_seqlens_padded(kv_seqlen, kv_padding, device=device)


class BlockDiagonalPaddedKeysMask(_Blocks):
    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: object = None,
        *,
        device: Device = None,
    ) -> BlockDiagonalPaddedKeysMask:
        """`causal_diagonal` is unused, as in the original."""
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, device))

    def make_local_attention(self, window_left: int, window_right: int) -> BlockDiagonalLocalAttentionPaddedKeysMask:
        return BlockDiagonalLocalAttentionPaddedKeysMask(self.q_seqinfo, self.k_seqinfo, window_left, window_right)

    def make_paged(self, block_tables: Tensor, page_size: int, paged_type: type[_Paged]) -> _Paged:
        keys = dataclasses.replace(self.k_seqinfo, padding=block_tables.shape[1] * page_size)
        return paged_type(self.q_seqinfo, keys, block_tables, page_size)


@dataclass
class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    causal_diagonal: object = None

    def _band(self) -> _Band:
        return _Band(None, 0)


@dataclass
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    _window_size: int

    def __post_init__(self) -> None:
        _at_least(1, window_size=self._window_size)

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_size: int
    ) -> BlockDiagonalCausalLocalAttentionPaddedKeysMask:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, None), window_size)

    def make_paged(self, block_tables: Tensor, page_size: int, paged_type: type[Any]) -> _Paged:
        keys = dataclasses.replace(self.k_seqinfo, padding=block_tables.shape[1] * page_size)
        return paged_type(self.q_seqinfo, keys, block_tables, page_size, self._window_size)

    def _band(self) -> _Band:
        return _Band(self._window_size - 1, 0)


@dataclass
class BlockDiagonalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        _at_least(0, window_left=self.window_left, window_right=self.window_right)

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_left: int, window_right: int
    ) -> BlockDiagonalLocalAttentionPaddedKeysMask:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, None), window_left, window_right)

    def _band(self) -> _Band:
        return _Band(self.window_left, self.window_right)


# Keys anywhere in a cache; sequences may share them


class BlockDiagonalGappyKeysMask(_Blocks):
    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqstarts: Sequence[int], kv_seqlen: Sequence[int], *, device: Device = None
    ) -> BlockDiagonalGappyKeysMask:
        keys = _GappySeqInfo.from_seqlens_gappy(kv_seqstarts, kv_seqlen, False, device=device)
        return cls(_queries(q_seqlen, kv_seqlen, device), keys)

    def make_paged(
        self, block_tables: Tensor, page_size: int, notional_padding: int, paged_type: type[_Paged]
    ) -> _Paged:
        """The same keys, where sequence n's row of pages stands for the tokens from `n * notional_padding` on."""
        if notional_padding % page_size:
            raise ValueError(f"notional_padding is {notional_padding}; it must be a multiple of {page_size}")
        keys = self.k_seqinfo
        starts = [start - n * notional_padding for n, start in enumerate(keys.seqstart_py[:-1])]
        paged = _GappySeqInfo.from_seqlens_gappy(starts, keys.seqlen_py, True, device=keys.seqlen.device)
        return paged_type(self.q_seqinfo, paged, block_tables, page_size)


class BlockDiagonalCausalWithOffsetGappyKeysMask(BlockDiagonalGappyKeysMask):
    def _band(self) -> _Band:
        return _Band(None, 0)


@dataclass
class BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask(BlockDiagonalGappyKeysMask):
    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        _at_least(0, window_left=self.window_left, window_right=self.window_right)

    @classmethod
    def from_seqlens_local_gappy(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        window_left: int,
        window_right: int,
        device: Device = None,
    ) -> BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask:
        keys = _GappySeqInfo.from_seqlens_gappy(kv_seqstarts, kv_seqlen, False, device=device)
        return cls(_queries(q_seqlen, kv_seqlen, device), keys, window_left, window_right)

    def _band(self) -> _Band:
        return _Band(self.window_left, self.window_right)


# Keys in pages


@dataclass
class _Paged(_Blocks):
    block_tables: Tensor
    page_size: int

    def __post_init__(self) -> None:
        room, longest = self.block_tables.shape[1] * self.page_size, max(self.k_seqinfo.seqlen_py, default=0)
        if longest > room:
            raise ValueError(f"a sequence reaches key {longest}, but a row of block_tables has room for {room}")

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu") -> Tensor:
        """Whatever `shape[-1]` is, the result has a column for each slot up to the last page that is named."""
        tables, size, keys = self.block_tables.cpu().long(), self.page_size, self.k_seqinfo
        slots = (tables[..., None] * size + torch.arange(size)).flatten(1)
        starts = [0] * len(keys.seqlen_py) if hasattr(keys, "padding") else keys.seqstart_py
        used = (row[start:stop] for row, start, stop in zip(slots, starts, keys.seqlen_py))
        return self._scatter(used, (*shape[:-1], (int(tables.max()) + 1) * size), dtype, device)


class PagedBlockDiagonalPaddedKeysMask(_Paged):
    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device = None,
    ) -> PagedBlockDiagonalPaddedKeysMask:
        device = block_tables.device if device is None else device
        return cls(*_padded(q_seqlen, block_tables.shape[1] * page_size, kv_seqlen, device), block_tables, page_size)


class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(PagedBlockDiagonalPaddedKeysMask):
    def _band(self) -> _Band:
        return _Band(None, 0)


@dataclass
class PagedBlockDiagonalCausalLocalPaddedKeysMask(PagedBlockDiagonalPaddedKeysMask):
    _window_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_least(1, window_size=self._window_size)

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        window_size: int,
        *,
        device: Device = None,
    ) -> PagedBlockDiagonalCausalLocalPaddedKeysMask:
        device = block_tables.device if device is None else device
        sides = _padded(q_seqlen, block_tables.shape[1] * page_size, kv_seqlen, device)
        return cls(*sides, block_tables, page_size, window_size)

    def _band(self) -> _Band:
        return _Band(self._window_size - 1, 0)


class PagedBlockDiagonalGappyKeysMask(_Paged):
    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device = None,
    ) -> PagedBlockDiagonalGappyKeysMask:
        device = block_tables.device if device is None else device
        keys = _GappySeqInfo.from_seqlens_gappy(kv_seqstarts, kv_seqlen, True, device=device)
        return cls(_queries(q_seqlen, kv_seqlen, device), keys, block_tables, page_size)


class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(PagedBlockDiagonalGappyKeysMask):
    def _band(self) -> _Band:
        return _Band(None, 0)


VARLEN_BIASES = (
    BlockDiagonalMask,
    BlockDiagonalGappyKeysMask,
    BlockDiagonalPaddedKeysMask,
    PagedBlockDiagonalPaddedKeysMask,
    PagedBlockDiagonalGappyKeysMask,
)

__all__ = ["VARLEN_BIASES", "_GappySeqInfo", "_PaddedSeqLenInfo", "_SeqLenInfo"]
__all__ += [name for name in dir() if name.endswith(("Mask", "Bias"))]
