"""`Sequences`: where the sequences of a packed, padded or paged batch lie."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Union

import torch
from torch import Tensor

from .. import _settings
from .._problem import MAX_TOKENS, Call, Side
from .arguments import integer, integer_tensor
from .tracing import is_compiling, untraced_on_old_torch

Integers = Union[Tensor, Sequence[int]]


class Sequences:
    """The sequences of a batch. Build it once a batch and pass it to every layer as `seqs=`.

    Lists and CPU tensors are validated. Tensors on a GPU are used as they are, with no synchronisation, unless
    ANYATTN_CHECK=1 is set. Contiguous int32 tensors on q's device are read in place at each call, as CUDA graphs
    need; any others are copied there once.
    """

    def __init__(self, q: Side, kv: Side, pages: Tensor | None, in_row: bool = False) -> None:
        """Private: use `from_lengths`, `from_offsets` or `from_padding`.

        `in_row` is for drop-ins whose packed operands are `[1, tokens, heads, dim]`. It saves eight views a call.
        """
        counts = {
            name: tensor.shape[0] - extra
            for name, tensor, extra in (
                ("query starts", q.starts, 1 if q.packed else 0),
                ("used query lengths", q.used, 0),
                ("key starts", kv.starts, 1 if kv.packed else 0),
                ("used key lengths", kv.used, 0),
                ("pages", pages, 0),
            )
            if tensor is not None
        }
        sizes = list(counts.values())
        if any(size != sizes[0] for size in sizes):
            raise ValueError(f"Sequences: the arguments describe different numbers of sequences: {counts}")
        self._count = sizes[0] if sizes else None
        self._q, self._kv, self._pages = q, kv, pages
        self._flat = (q.packed and not in_row, kv.packed and not in_row)  # whether q, and k and v, have rank 3
        self._placed: dict[tuple[object, ...], tuple[Side, Side, Tensor | None]] = {}

    @classmethod
    @untraced_on_old_torch
    def from_lengths(cls, q_lengths: Integers, kv_lengths: Integers | None = None) -> Sequences:
        """Sequences packed back to back in `[tokens, heads, dim]`. Keys have the queries' lengths by default."""
        q = _side_from_lengths("q_lengths", q_lengths)
        return cls(q, q if kv_lengths is None else _side_from_lengths("kv_lengths", kv_lengths), None)

    @classmethod
    @untraced_on_old_torch
    def from_offsets(
        cls,
        q_offsets: Integers,
        kv_offsets: Integers | None = None,
        *,
        q_used: Integers | None = None,
        kv_used: Integers | None = None,
        pages: Tensor | None = None,
        max_q_len: int | Tensor | None = None,
        max_kv_len: int | Tensor | None = None,
    ) -> Sequences:
        """Packed sequences: number n has the slot `offsets[n] : offsets[n + 1]` and uses its first `used[n]` tokens.

        Without `kv_offsets` the keys share the queries' offsets, and by default their used lengths and maximum.
        With `pages` (`[sequences, pages a sequence]`), k and v are `[pages, page_size, kv_heads, dim]`, and the key
        lengths come from `kv_used` or `kv_offsets`. The maxima are optional upper bounds that save empty launches.
        """
        q = _side("q", "q_offsets", q_offsets, q_used, max_q_len, packed=True)
        if pages is not None:
            if kv_used is None:
                if kv_offsets is None:
                    raise ValueError("pages needs the key lengths: pass kv_used or kv_offsets")
                kv_used = _integers("kv_offsets", kv_offsets).diff()
            return cls(q, _side("kv", "", None, kv_used, max_kv_len, packed=False), _integers("pages", pages, rank=2))
        if kv_offsets is None:
            if kv_used is None and max_kv_len is None:
                return cls(q, q, None)
            kv_offsets, kv_used = q_offsets, q_used if kv_used is None else kv_used
        return cls(q, _side("kv", "kv_offsets", kv_offsets, kv_used, max_kv_len, packed=True), None)

    @classmethod
    @untraced_on_old_torch
    def from_padding(
        cls,
        *,
        q_starts: Integers | None = None,
        q_used: Integers | None = None,
        kv_starts: Integers | None = None,
        kv_used: Integers | None = None,
        pages: Tensor | None = None,
    ) -> Sequences:
        """One sequence in each row of `[batch, len, heads, dim]`: `used[n]` tokens from `starts[n]` on.

        A missing start is 0 and a missing length runs to the row's end. `pages` is as in `from_offsets`.
        """
        q = _side("q", "q_starts", q_starts, q_used, None, packed=False)
        kv = _side("kv", "kv_starts", kv_starts, kv_used, None, packed=False)
        return cls(q, kv, None if pages is None else _integers("pages", pages, rank=2))

    def __repr__(self) -> str:
        if self._count is None:
            return "Sequences(whole rows)"
        kind = "packed" if self._q.packed else "padded"
        return f"Sequences({self._count} {kind}{'' if self._pages is None else ', paged'})"

    def _place(self, q: Tensor, k: Tensor) -> tuple[Side, Side, Tensor | None]:
        """Both sides and the page table on the device of rank-4 q and k, checked against their shapes."""
        if not self._q.packed and self._count not in (None, q.shape[0]):
            raise ValueError(f"seqs describes {self._count} sequences, but q has a batch of {q.shape[0]}")
        rows, columns = q.shape[1], k.shape[1] * (1 if self._pages is None else self._pages.shape[1])
        # Symbolic sizes cannot be keys, and checking mode looks at the values again at each call.
        key = None
        if not (is_compiling() or type(q) is not Tensor or _settings.checking()):
            key = (q.device, rows, columns, k.shape[0], torch.is_inference_mode_enabled())
            if key in self._placed:
                return self._placed[key]
        q_side = _place_side("q", self._q, rows, q.device)
        same = key is not None and self._kv is self._q and rows == columns
        kv_side = q_side if same else _place_side("k", self._kv, columns, q.device)
        if self._pages is not None and _readable(self._pages):
            _check_pages(self._pages, self._kv, k)
        placed = q_side, kv_side, _move(self._pages, q.device)
        if key is not None:
            self._placed[key] = placed
        return placed


def extents(side: Side, count: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The first token and the length of each sequence as int64, clamped to rows of `size` tokens."""
    starts = torch.zeros(count, dtype=torch.int64, device=device) if side.starts is None else side.starts.long()
    starts = starts.clamp(0, size)
    starts, lengths = (starts[:-1], starts.diff()) if side.packed else (starts, size - starts)
    return starts, (lengths if side.used is None else torch.minimum(lengths, side.used)).clamp(min=0)


def in_use(side: Side, count: int, size: int, device: torch.device) -> Tensor:
    """Which stored tokens belong to a sequence: bool `[batch, size]`."""
    (starts, lengths), stored = extents(side, count, size, device), torch.arange(size, device=device)
    if not side.packed:
        return (stored >= starts[:, None]) & (stored < (starts + lengths)[:, None])
    return (stored < (starts + lengths)[owners(starts, stored)])[None] & (stored >= starts[0])


def owners(starts: Tensor, tokens: Tensor) -> Tensor:
    """The packed sequence in whose slot each token lies."""
    return (torch.searchsorted(starts.contiguous(), tokens, right=True) - 1).clamp(min=0)


def check_placed(call: Call) -> None:
    """What `Sequences` could not check while a call was being traced."""
    for name, side, size in (("q", call.q_side, call.q.shape[1]), ("k", call.kv_side, call.columns)):
        if _checkable(side):
            check_side(name, side, size)
    if call.pages is not None and _readable(call.pages):
        _check_pages(call.pages, call.kv_side, call.k)


def _readable(tensor: Tensor) -> bool:
    """Whether the values are to be looked at on the host."""
    if is_compiling() or type(tensor) is not Tensor:
        return False
    return tensor.is_cpu or (_settings.checking() and not tensor.is_meta)


def _checkable(side: Side) -> bool:
    readable = [_readable(tensor) for tensor in (side.starts, side.used) if tensor is not None]
    return len(readable) > 0 and all(readable)


def _integers(name: str, values: Integers, rank: int = 1) -> Tensor:
    if not isinstance(values, Tensor):
        try:
            numbers = [operator.index(value) for value in values]
        except TypeError as error:
            raise TypeError(f"{name} must be an integer tensor or a list of integers: {error}") from None
        _check_range(name, min([0, *numbers]), max([0, *numbers]))
        values = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    values = integer_tensor(name, values, rank)
    # Unused entries of a page table are often -1.
    if rank == 1 and _readable(values) and values.numel():
        _check_range(name, int(values.min()), int(values.max()))
    return values


def _check_range(name: str, low: int, high: int) -> None:
    if low < 0 or high > MAX_TOKENS:
        raise ValueError(f"{name} holds {low if low < 0 else high}; its values must be from 0 to {MAX_TOKENS}")


def _side_from_lengths(name: str, values: Integers) -> Side:
    offsets = torch.nn.functional.pad(_integers(name, values).cumsum(0), (1, 0))
    return _side("", name, offsets, None, None, packed=True)


def _side(
    prefix: str, name: str, starts: Integers | None, used: Integers | None, max_len: int | Tensor | None, packed: bool
) -> Side:
    first = _integers(name, starts) if packed or starts is not None else None  # type: ignore[arg-type]
    if packed and first is not None and first.shape[0] == 0:
        raise ValueError(f"{name} is empty; it needs one entry more than there are sequences")
    if isinstance(max_len, Tensor):
        max_len = int(max_len) if _readable(max_len) else None
    lengths = None if used is None else _integers(f"{prefix}_used", used)
    return Side(MAX_TOKENS if max_len is None else integer(f"max_{prefix}_len", max_len, 0), packed, first, lengths)


def _move(tensor: Tensor | None, device: torch.device) -> Tensor | None:
    if tensor is None:
        return None
    return tensor.to(device, torch.int32, non_blocking=device.type == "cuda").contiguous()


def _place_side(name: str, side: Side, size: int, device: torch.device) -> Side:
    max_len = min(side.max_len, size)
    if _checkable(side):
        max_len = check_side(name, side, size)
    return Side(max_len, side.packed, _move(side.starts, device), _move(side.used, device))


def check_side(name: str, side: Side, size: int) -> int:
    """Raise unless the sequences fit `size` tokens; return the longest one's length."""
    starts = torch.zeros(1, dtype=torch.int64, device="cpu") if side.starts is None else side.starts.cpu().long()
    if starts.numel() and int(starts.max()) > size:
        raise ValueError(f"seqs reaches token {int(starts.max())} of {name}, which has {size}")
    lengths = starts.diff() if side.packed else size - starts
    if (lengths < 0).any():
        n = int((lengths < 0).nonzero()[0])
        raise ValueError(f"seqs: offsets of {name} must not decrease, but {starts[n + 1]} follows {starts[n]}")
    if side.used is not None:
        room, lengths = torch.broadcast_tensors(lengths, side.used.cpu())
        if (lengths > room).any():
            n = int((lengths > room).nonzero()[0])
            raise ValueError(f"seqs: sequence {n} uses {lengths[n]} tokens of {name}, but has room for {room[n]}")
    longest = int(lengths.max()) if lengths.numel() else 0
    if longest > side.max_len:
        raise ValueError(f"seqs: the stated maximum length of {name} is {side.max_len}, but a sequence has {longest}")
    return longest


def _check_pages(pages: Tensor, side: Side, k: Tensor) -> None:
    page_size, cpu = k.shape[1], torch.device("cpu")
    side = side._replace(starts=_move(side.starts, cpu), used=_move(side.used, cpu))
    starts, lengths = extents(side, pages.shape[0], pages.shape[1] * page_size, cpu)
    first = torch.arange(pages.shape[1], device=cpu) * page_size
    read = pages.cpu()[(first < (starts + lengths)[:, None]) & (first + page_size > starts[:, None])]
    bad = read[(read < 0) | (read >= k.shape[0])]
    if bad.numel():
        raise ValueError(f"seqs: pages names page {int(bad[0])}, but k has pages 0 to {k.shape[0] - 1}")
