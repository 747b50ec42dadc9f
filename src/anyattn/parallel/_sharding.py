"""`Sharding`: cutting whole tensors into each rank's tokens, and joining them again."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._call import MAX_TOKENS
from .._features.arguments import integer
from .._features.sequences import Sequences
from ._link import Link
from ._order import joined
from ._request import check_layout
from ._tokens import Span, Tokens, indices


class Sharding:
    """How one batch is split over a group. Lengths that do not divide are padded at their end.

    Args:
        lengths: one number, the length of every row of a dense batch; or the lengths of packed sequences.
        group: the ranks that share the tokens, or None for all.
        layout: "contiguous" or "zigzag", as in `attention`.

    Attributes:
        seqs: what to pass to `attention`. It hides the padding.
    """

    def __init__(
        self, lengths: int | Sequence[int] | Tensor, *, group: dist.ProcessGroup | None, layout: str = "contiguous"
    ) -> None:
        check_layout(layout)
        self._link = link = Link(group)
        given = lengths.tolist() if isinstance(lengths, Tensor) else lengths
        packed = isinstance(given, Iterable)
        used = [integer("lengths", length, 0) for length in (given if packed else [given])]  # type: ignore[union-attr]
        multiple = 2 * link.ranks if layout == "zigzag" else 1
        offsets = tuple(itertools.accumulate((length + -length % multiple for length in used), initial=0))
        if offsets[-1] > MAX_TOKENS:
            raise ValueError(f"lengths sum to {offsets[-1]} with their padding; the limit is {MAX_TOKENS}")
        local = -(-offsets[-1] // link.ranks)
        spans = [Span(start, start + length) for start, length in zip(offsets, used)]
        self._tokens = Tokens(layout, link.ranks, local, tuple(spans), offsets if packed else None)
        self._real = indices(spans)  # where each of the caller's tokens lies in the padded row
        self._positions = indices([Span(0, length) for length in used])
        source = torch.full((local * link.ranks,), -1, device="cpu")
        source[self._real] = torch.arange(len(self._real), device="cpu")
        self._source = source[indices(self._tokens.held(link.rank))]
        self.seqs: Sequences | None = None
        if packed:
            self.seqs = Sequences.from_offsets(offsets, q_used=None if offsets[-1] == len(self._real) else used)
        elif len(source) > len(self._real):
            self.seqs = Sequences.from_padding(q_used=used, kv_used=used)

    def shard(self, tensor: Tensor, dim: int, fill: float = 0) -> Tensor:
        """This rank's tokens of a whole tensor that has its tokens on `dim`, with `fill` in the padding."""
        _check_size(tensor, dim, len(self._real), "the lengths sum to")
        source = self._source.to(tensor.device)
        padding = (source < 0).view(-1, *[1] * (tensor.dim() - 1 - dim % tensor.dim()))
        return tensor.index_select(dim, source.clamp(min=0)).masked_fill(padding, fill)

    def unshard(self, tensor: Tensor, dim: int) -> Tensor:
        """The whole tensor, without padding or a gradient, from each rank's part. Every rank must call it."""
        _check_size(tensor, dim, self._tokens.local, "each rank holds")
        row = joined(self._link.gather(tensor.detach().movedim(dim, 0).unsqueeze(0)), self._tokens)[0]
        return row[self._real.to(tensor.device)].movedim(0, dim).contiguous()

    def positions(self, device: torch.device | str | None = None) -> Tensor:
        """The position of each local token inside its sequence, for rotary embeddings; 0 in padding."""
        return self.shard(self._positions, 0).to(device)


def _check_size(tensor: Tensor, dim: int, size: int, source: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor is a {type(tensor).__name__}; it must be a tensor")
    if not -tensor.dim() <= integer("dim", dim) < tensor.dim():
        raise ValueError(f"dim is {dim}, but the tensor has shape {tuple(tensor.shape)}")
    if tensor.shape[dim] != size:
        raise ValueError(f"the tensor has {tensor.shape[dim]} tokens on dim {dim}, but {source} {size}")
