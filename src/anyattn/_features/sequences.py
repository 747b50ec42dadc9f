"""`Sequences`: where the sequences of a packed, padded or paged batch lie.

It keeps the user's own tensors and remembers nothing about their contents. Each call reads them anew.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any, Callable, Union

import torch
from torch import Tensor

from .._call import MAX_TOKENS, UNLIMITED, Band, Side
from . import lengths
from .arguments import integer, integer_tensor
from .marks import Frame, Marks, Settled
from .snapshots import is_capturing, moved
from .tracing import is_plainly_eager, untraced_on_old_torch

Integers = Union[Tensor, Sequence[int]]

_CPU = torch.device("cpu")
_in_graphs: list[Tensor] = []  # nothing tells when a CUDA graph that reads one of these is dropped


class Sequences:
    """The sequences of a batch. Build it once a batch and pass it to every layer as `seqs=`.

    A list is a value. A tensor is followed: each call sees what it holds then. Contiguous int32 tensors on q's device
    cost the least, since all others are converted at each call.
    """

    def __init__(
        self, q: Side, kv: Side, pages: Tensor | None, in_row: bool = False, marks: Marks | None = None
    ) -> None:
        """Private: use one of the `from_` methods.

        The sides hold tensors, `Listed` or `Derived`. `in_row` is for packed operands `[1, tokens, heads, dim]`.
        """
        self._q, self._kv, self._pages, self._marks = q, kv, pages, marks
        self._flat = (q.packed and not in_row, kv.packed and not in_row)  # whether q, and k and v, have rank 3
        self._count()

    @classmethod
    @untraced_on_old_torch
    def from_lengths(cls, q_lengths: Integers, kv_lengths: Integers | None = None) -> Sequences:
        """Sequences packed back to back in `[tokens, heads, dim]`. Keys have the queries' lengths by default."""
        q = _back_to_back("q_lengths", q_lengths)
        return cls(q, q if kv_lengths is None else _back_to_back("kv_lengths", kv_lengths), None)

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
        lengths come from `kv_used` or `kv_offsets`. The maxima are hints: a wrong one costs speed, never the result.
        """
        offsets = _integers("q_offsets", q_offsets)
        q = Side(_hint("max_q_len", max_q_len), True, offsets, _optional("q_used", q_used))
        used, hint = _optional("kv_used", kv_used), _hint("max_kv_len", max_kv_len)
        if pages is not None:
            if used is None:
                if kv_offsets is None:
                    raise ValueError("pages needs the key lengths: pass kv_used or kv_offsets")
                used = differences("kv_offsets", kv_offsets)
            return cls(q, Side(hint, False, None, used), integer_tensor("pages", pages, 2))
        if kv_offsets is not None:
            return cls(q, Side(hint, True, _integers("kv_offsets", kv_offsets), used), None)
        if used is None and max_kv_len is None:
            return cls(q, q, None)
        return cls(q, Side(hint, True, offsets, q.used if used is None else used), None)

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
        q = Side(MAX_TOKENS, False, _optional("q_starts", q_starts), _optional("q_used", q_used))
        kv = Side(MAX_TOKENS, False, _optional("kv_starts", kv_starts), _optional("kv_used", kv_used))
        return cls(q, kv, None if pages is None else integer_tensor("pages", pages, 2))

    @classmethod
    @untraced_on_old_torch
    def from_mask(cls, keep: Tensor, *, keys_only: bool = False) -> Sequences:
        """One sequence in each row of `[batch, len, heads, dim]`: the tokens where `keep` is not zero.

        `keep` is `[batch, kv_len]`, as a tokenizer gives it, and may have holes, which a window counts as tokens. The
        queries are the last `q_len` of those tokens. With `keys_only` it hides keys and leaves every query in use,
        as cross attention needs.
        """
        return marked(Marks(_keep(keep), None, bool(keys_only)))

    @classmethod
    @untraced_on_old_torch
    def from_positions(cls, positions: Tensor, *, keep: Tensor | None = None) -> Sequences:
        """Packed documents: one starts wherever the position does not go up by one.

        `positions` is `[batch or 1, len]` for operands `[batch, len, heads, dim]`, or `[tokens]` for those or for
        `[tokens, heads, dim]`. `keep`, `[batch, len]`, hides the keys where it is zero.
        """
        return marked(Marks(None if keep is None else _keep(keep), integer_tensor("positions", positions, 1, 2), True))

    def __repr__(self) -> str:
        if self._marks is not None:
            return f"Sequences(from {'a mask' if self._marks.positions is None else 'positions'})"
        if (count := self._count()) is None:
            return "Sequences(whole rows)"
        return f"Sequences({count} {'packed' if self._q.packed else 'padded'}{', paged' * (self._pages is not None)})"

    def _count(self) -> int | None:
        """Of the sequences, if any argument tells."""
        q, kv, counts = self._q, self._kv, {}
        for name, values, is_offsets in (
            ("query starts", q.starts, q.packed),
            ("used query lengths", q.used, False),
            ("key starts", kv.starts, kv.packed),
            ("used key lengths", kv.used, False),
            ("pages", self._pages, False),
        ):
            if values is not None:
                counts[name] = values.size(0) - 1 if is_offsets else values.size(0)
        sizes = list(counts.values())
        for size in sizes:
            if size < 0:
                raise ValueError("q_offsets is empty, or kv_offsets; they need one entry more than there are sequences")
            if size != sizes[0]:
                raise ValueError(f"Sequences: the arguments describe different numbers of sequences: {counts}")
        return sizes[0] if sizes else None

    def _sides(self, device: torch.device) -> tuple[Side, Side]:
        """As they are now, with contiguous int32 tensors on the device."""
        if self._marks is not None:
            raise ValueError(f"{self} has no fixed lengths, which this call needs; use from_offsets or from_padding")
        q, kv = self._q, self._kv
        starts, used = _int32(q.starts, device), _int32(q.used, device)
        kv_starts = starts if kv.starts is q.starts else _int32(kv.starts, device)
        kv_used = used if kv.used is q.used else _int32(kv.used, device)
        return Side(q.max_len, q.packed, starts, used), Side(kv.max_len, kv.packed, kv_starts, kv_used)

    def _fields(self, q: Tensor, k: Tensor, count: int, columns: int) -> dict[str, Any]:
        """Of a `Call` with rank-4 q and k. What is on the host is checked here, and the rest by the backend."""
        eager, device, pages = is_plainly_eager(), q.device, self._pages
        queries = _read("q", self._q, count, q.shape[1], device) if eager else None
        same = eager and self._kv is self._q and columns == q.shape[1]
        keys = queries if same else _read("k", self._kv, count, columns, device) if eager else None
        checked = queries is not None and keys is not None and (pages is None or _is_readable(pages, device))
        if checked and keys is not None and pages is not None:
            lengths.check_pages(pages, keys, k)
        q_side, kv_side = self._sides(device)
        return {
            "pages": _int32(pages, device),
            "q_starts": q_side.starts,
            "q_used": q_side.used,
            "kv_starts": kv_side.starts,
            "kv_used": kv_side.used,
            "q_packed": q_side.packed,
            "kv_packed": kv_side.packed,
            "max_q_len": q_side.max_len if queries is None else max(queries.lengths, default=0),
            "max_kv_len": kv_side.max_len if keys is None else max(keys.lengths, default=0),
            "checked": checked,
        }


class Listed:
    """Integers that came as a list. They cannot change, so each stream needs them uploaded only once.

    A CUDA graph cannot upload them at all, and reads the copy that its warm-up left.
    """

    def __init__(self, numbers: list[int] | Tensor) -> None:
        """A tensor must be on the CPU, and nobody else may hold it."""
        self.tensor = numbers if isinstance(numbers, Tensor) else torch.tensor(numbers, dtype=torch.int32, device="cpu")
        self._uploaded: dict[tuple[torch.device, int], Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"tensor": self.tensor, "_uploaded": {}}

    def size(self, dim: int) -> int:
        return self.tensor.size(dim)

    def on(self, device: torch.device) -> Tensor:
        if device.type != "cuda" or not is_plainly_eager():
            return moved("seqs", self.tensor, device)
        if is_capturing(device):
            earlier = [tensor for (where, _), tensor in self._uploaded.items() if where == device]
            if not earlier:
                raise ValueError("seqs was made from a list; use it once before capturing it, or give GPU tensors")
            _in_graphs.append(earlier[0])
            return earlier[0]
        key = device, torch._C._cuda_getCurrentRawStream(device.index)
        if key not in self._uploaded:
            self._uploaded[key] = moved("seqs", self.tensor, device)
        return self._uploaded[key]


class Derived:
    """Integers that each call works out from a tensor of the user's. There are `more` than that has on dim 0."""

    def __init__(self, function: Callable[[Tensor], Tensor], tensor: Tensor, more: int) -> None:
        self._function, self.tensor, self._more = function, tensor, more

    def size(self, dim: int) -> int:
        return self.tensor.size(dim) + self._more

    def on(self, device: torch.device) -> Tensor:
        return self._function(moved("seqs", self.tensor, device))


def marked(marks: Marks) -> Sequences:
    return Sequences(Side(), Side(), None, marks=marks)


def settled(
    seqs: Sequences, shape: tuple[int, int, int], window: Any, bare: bool, device: torch.device
) -> Sequences | None:
    """Those from a mask or positions as they are now, for calls with this batch, q_len, kv_len and window.

    It waits for the GPU once, to spare each layer of a model that work. None if each row is one whole sequence.
    """
    left, right = (None, None) if window is None else window
    band = Band(-UNLIMITED, UNLIMITED, -UNLIMITED if left is None else -left, UNLIMITED if right is None else right)
    marks = Settled(seqs._marks, Frame(*shape, band, bare, device))  # type: ignore[arg-type]
    return None if marks.is_trivial() else marked(marks)


def differences(name: str, offsets: Integers) -> Listed | Derived:
    """The lengths between offsets."""
    if isinstance(offsets, Tensor):
        return Derived(_differences, integer_tensor(name, offsets, 1), -1)
    numbers = _numbers(name, offsets)
    return Listed(_numbers(f"the differences of {name}", list(map(operator.sub, numbers[1:], numbers))))


def _differences(offsets: Tensor) -> Tensor:
    return offsets[1:] - offsets[:-1]


def _running_sums(sizes: Tensor) -> Tensor:
    return torch.nn.functional.pad(sizes.cumsum(0), (1, 0))


def _back_to_back(name: str, sizes: Integers) -> Side:
    if isinstance(sizes, Tensor):
        return Side(MAX_TOKENS, True, Derived(_running_sums, integer_tensor(name, sizes, 1), 1))
    return Side(MAX_TOKENS, True, _integers(name, [0, *itertools.accumulate(_numbers(name, sizes))]))


def _integers(name: str, values: Integers) -> Tensor | Listed:
    return integer_tensor(name, values, 1) if isinstance(values, Tensor) else Listed(_numbers(name, values))


def _optional(name: str, values: Integers | None) -> Any:
    return None if values is None else _integers(name, values)


def _keep(keep: Tensor) -> Tensor:
    """Tokenizers give integers. Floats are refused, since in an additive mask zero means the opposite."""
    if not isinstance(keep, Tensor) or keep.is_floating_point() or keep.is_complex():
        raise TypeError(f"keep is {getattr(keep, 'dtype', type(keep).__name__)}; it must be a bool or integer tensor")
    if keep.dim() != 2:
        raise ValueError(f"keep has shape {tuple(keep.shape)}; it must be [batch, length]")
    return keep


def _numbers(name: str, values: Sequence[int]) -> list[int]:
    try:
        numbers = [operator.index(value) for value in values]
    except TypeError as error:
        raise TypeError(f"{name} must be an integer tensor or a list of integers: {error}") from None
    low, high = min([0, *numbers]), max([0, *numbers])
    if low < 0 or high > MAX_TOKENS:
        raise ValueError(f"{name} holds {low if low < 0 else high}; its values must be from 0 to {MAX_TOKENS}")
    return numbers


def _hint(name: str, length: int | Tensor | None) -> int:
    if isinstance(length, Tensor):
        length = int(length) if is_plainly_eager() and type(length) is Tensor and length.is_cpu else None
    return MAX_TOKENS if length is None else integer(name, length, 0)


def _tensor(values: Any, device: torch.device) -> Any:
    if values is None:
        return None
    return moved("seqs", values, device) if isinstance(values, Tensor) else values.on(device)


def _int32(values: Any, device: torch.device) -> Any:
    if values is None:
        return None
    tensor = _tensor(values, device)
    if tensor.dtype is torch.int64:  # a bad value must not wrap round to a good one
        tensor = tensor.clamp(-1, MAX_TOKENS + 1)
    return (tensor if tensor.dtype is torch.int32 else tensor.int()).contiguous()


def _is_readable(values: Any, device: torch.device) -> bool:
    """The host holds the values that the call will use. A CUDA graph reads a user's tensor again at each replay."""
    if values is None or type(values) is Listed:
        return True
    tensor = values if isinstance(values, Tensor) else values.tensor
    return tensor.is_cpu and type(tensor) is Tensor and not is_capturing(device)


def _read(name: str, side: Side, count: int, size: int, device: torch.device) -> lengths.Extents | None:
    if not (_is_readable(side.starts, device) and _is_readable(side.used, device)):
        return None
    return lengths.read(
        name, Side(size, side.packed, _tensor(side.starts, _CPU), _tensor(side.used, _CPU)), count, size
    )
