"""`Case`, a printable description of one call, and the tensors drawn from it. All padding holds NaN."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn import masks
from anyattn._features.sequences import Sequences

STORAGES = ("dense", "packed", "tail", "gaps", "padded", "paged", "packed_paged")
MASKS = (
    "top_left",
    "off_diagonal",
    "prefix",
    "chunks",
    "spans",
    "intervals",
    "blocks",
    "predicate",
    "either",
    "neither",
)
SELECTIONS = ("selected", "selected_by_head")  # masks that not every backend takes
STRIDES = ("contiguous", "heads_first", "sequence_first", "misaligned", "wider", "spaced")


# Each takes its tensors first. Their shapes are named as in `Case`.
SCORES = {
    "table": (lambda table, s, b, h, i, j: s + table[h, (i - j).clamp(-4, 4)], ["h9"]),
    "temperature": (lambda heat, shift, s, b, h, i, j: s * heat[h].sigmoid() + shift[b, j] * heat[0], ["h", "bk"]),
    "curved": (lambda s, b, h, i, j: torch.where((i + j) % 5 == 0, -s, s / (1 + (s * 0.25) ** 2).sqrt()), []),
    "hiding": (lambda s, b, h, i, j: s.masked_fill((i % 7 == 3) | (j % 3 == 0), -torch.inf), []),
}


class Score(NamedTuple):
    """A score function whose tensors can be replaced."""

    function: Any
    tensors: list[Tensor]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*self.tensors, *arguments)


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    options: dict[str, Any]  # for `attention`; bias and sinks get gradients where they require them
    d_out: Tensor
    d_lse: Tensor | None = None


@dataclasses.dataclass(frozen=True)
class Case:
    """`bias` and `bool_mask` name a shape: "bhqk" in full, "1h1k" broadcast over batch and queries, "qk" at rank 2."""

    name: str
    q_lens: tuple[int, ...] = (37, 37)  # all equal for dense storage
    kv_lens: tuple[int, ...] | None = None
    storage: str = "dense"
    page_size: int = 16
    heads: int = 2
    kv_heads: int = 2
    dim: int = 64
    value_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    masks: tuple[str, ...] = ()
    block_size: tuple[int, int] = (5, 8)  # of the mask "blocks"
    bool_mask: str | None = None
    bias: str | None = None
    bias_grad: bool = True
    scale: float | None = None
    softcap: float | None = None
    alibi: str | None = None  # "h" or "bh"
    score: str | None = None  # one of `SCORES`
    score_grad: bool = True
    sinks: bool = False
    dropout: float = 0.0
    deterministic: bool = False
    lse_grad: bool = False
    data: str = "normal"  # see `_shape_data`
    strides: str = "contiguous"
    upstream: str = "contiguous"  # one of STRIDES, or "sum"
    latent: bool = False  # v is the first columns of k
    cache: torch.dtype | None = None  # the float8 of k and v. Only the forward pass is then checked
    kv_scale: str | None = None  # "numbers", or the shape of two tensors: "", "h" or "bh", by sequence and KV head
    seed: int = 0

    def at(self, **changes: Any) -> Case:
        """The same case with other fields, such as `dim=512, dtype=torch.float16`."""
        return dataclasses.replace(self, **changes)

    def __str__(self) -> str:
        fields = [(field.name, getattr(self, field.name), field.default) for field in dataclasses.fields(self)]
        return f"Case({', '.join(f'{name}={value!r}' for name, value, default in fields if value != default)})"

    def draw(self, device: torch.device | str = "cpu") -> Inputs:
        """The same values on every device. Lengths live on the device too."""
        return _Drawing(self, torch.device(device)).inputs()


class _Side(NamedTuple):
    starts: list[int]
    live: Tensor  # bool [batch, tokens] or [tokens]


class _Drawing:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device, self.generator = case, device, torch.Generator().manual_seed(case.seed)
        self.kv_lens = case.q_lens if case.kv_lens is None else case.kv_lens
        q_storage = {"paged": "dense" if len(set(case.q_lens)) == 1 else "padded", "packed_paged": "packed"}
        self.q_side = _side(q_storage.get(case.storage, case.storage), case.q_lens, 1)
        self.kv_side = _side("paged" if "paged" in case.storage else case.storage, self.kv_lens, case.page_size)
        batch = len(case.q_lens) if self.q_side.live.dim() == 2 else 1
        self.sizes = {"b": batch, "h": case.heads, "q": self.q_side.live.shape[-1], "k": self.kv_side.live.shape[-1]}

    def inputs(self) -> Inputs:
        case, q_live, kv_live = self.case, self.q_side.live, self.kv_side.live
        value_dim = case.value_dim or case.dim
        q, d_out = (self.normal(*q_live.shape, case.heads, dim) for dim in (case.dim, value_dim))
        k, v = (self.normal(*kv_live.shape, case.kv_heads, dim) for dim in (case.dim, value_dim))
        q, k, v = _shape_data(case, q, k, v)
        k, v = (k, v) if case.kv_scale is None else ((16 * k).clamp(-448, 448), 32 * v)
        q[~q_live], d_out[~q_live], k[~kv_live], v[~kv_live] = (torch.nan,) * 4
        pages = None
        if "paged" in case.storage:
            k, v, pages = self.paged(k, v)
        q = self.strided(q, case.strides, 1)
        k, v = (self.strided(tensor, case.strides, n, case.cache) for n, tensor in enumerate((k, v), 2))
        v = k[..., :value_dim] if case.latent else v
        d_out = self.strided(d_out, case.upstream, 1)
        d_lse = None
        if case.lse_grad:
            d_lse = self.normal(*q_live.shape, case.heads).masked_fill(~q_live[..., None], torch.nan).mT
            d_lse = d_lse.to(self.device, torch.promote_types(case.dtype, torch.float32))
        return Inputs(q, k, v, self.options(pages), d_out, d_lse)

    def options(self, pages: Tensor | None) -> dict[str, Any]:
        case, device = self.case, self.device
        names = ("causal", "window", "scale", "softcap", "dropout", "deterministic")
        options = {name: getattr(case, name) for name in names if getattr(case, name) != getattr(Case, name)}
        if case.storage != "dense":
            options["seqs"] = self.sequences(pages)
        parts: list[Any] = [self.mask(name) for name in case.masks]
        if case.bool_mask is not None:
            keep = self.normal(*self.shape(case.bool_mask)) > -0.5
            if keep.dim() > 1 and keep.shape[-2] > 1:
                keep[..., 1::5, :] = False
            parts.append(keep.to(device))
        if parts:
            options["mask"] = functools.reduce(operator.and_, parts)
        if case.bias is not None:
            bias = self.normal(*self.shape(case.bias))
            if case.data == "infinite_bias":
                bias = bias.masked_fill(bias < -0.5, -torch.inf)
                bias[..., :1, :] = -torch.inf
            options["bias"] = bias.to(device, case.dtype).requires_grad_(case.bias_grad)
        if case.alibi is not None:
            shape = (len(case.q_lens), case.heads) if case.alibi == "bh" else (case.heads,)
            options["alibi"] = (self.normal(*shape).abs() / 8).to(device)
        if case.score is not None:
            function, shapes = SCORES[case.score]
            tensors = [
                self.normal(*self.shape(letters))
                .to(device, torch.promote_types(case.dtype, torch.float32))
                .requires_grad_(case.score_grad)
                for letters in shapes
            ]
            options["score"] = Score(function, tensors)
        if case.kv_scale == "numbers":
            options["kv_scale"] = 0.07, 0.03
        elif case.kv_scale is not None:
            shape = [{"b": len(case.q_lens), "h": case.kv_heads}[letter] for letter in case.kv_scale]
            options["kv_scale"] = tuple((self.normal(*shape).sigmoid() / size).to(device) for size in (8, 16))
        if case.sinks:
            options["sinks"] = (self.normal(case.heads) + 2).to(device, case.dtype).requires_grad_()
        return options

    def sequences(self, pages: Tensor | None) -> Sequences:
        storage = self.case.storage
        q_used, kv_used = self.integers(self.case.q_lens), self.integers(self.kv_lens)
        q_starts, kv_starts = self.integers(self.q_side.starts), self.integers(self.kv_side.starts)
        if storage == "packed":
            return Sequences.from_lengths(self.case.q_lens, self.case.kv_lens)
        if storage == "tail":
            return Sequences.from_offsets(q_starts, kv_starts)
        if storage == "gaps":
            return Sequences.from_offsets(q_starts, kv_starts, q_used=q_used, kv_used=kv_used)
        if storage == "packed_paged":
            return Sequences.from_offsets(q_starts, kv_used=kv_used, pages=pages)
        if storage == "paged" and self.q_side.live.all():
            return Sequences.from_padding(kv_used=kv_used, pages=pages)
        return Sequences.from_padding(
            q_starts=q_starts, q_used=q_used, kv_starts=kv_starts, kv_used=kv_used, pages=pages
        )

    def mask(self, name: str) -> masks.Mask:
        batch, heads, rows, columns = self.shape("bhqk")
        longest = max(self.kv_lens, default=0)
        if name == "top_left":
            return masks.band(None, 0, align="top_left")
        if name == "off_diagonal":
            return masks.band(None, -3)
        if name == "prefix":
            return masks.prefix(self.integers([length // 3 for length in self.kv_lens]))
        if name == "chunks":
            return masks.chunks(longest // 3 + 1, offset=2)
        if name == "spans":
            runs = (self.normal(batch, columns) > 1.2).cumsum(1)
            return masks.spans(runs.masked_fill(runs % 2 == 0, -1).to(self.device), left=longest // 4)
        if name == "intervals":
            start = torch.randint(-2, longest // 2 + 1, (batch, rows), generator=self.generator)
            stop = start + torch.randint(-2, longest + 1, (batch, rows), generator=self.generator)
            return masks.intervals(start.to(self.device), stop.to(self.device))
        if name == "blocks":
            size = self.case.block_size
            layout = self.normal(1, heads, -(-rows // size[0]), -(-columns // size[1])) > 0
            return masks.blocks(layout.to(self.device), size)
        if name in SELECTIONS:
            return masks.selected(self.indices(name == "selected_by_head").to(self.device))
        if name == "either":
            return masks.band(2, 1) | (self.mask("chunks") & self.mask("top_left")) | self.mask("spans")
        if name == "neither":
            return ~(self.mask("intervals") & self.mask("blocks")) & ~(self.mask("prefix") & self.mask("predicate"))
        assert name == "predicate", name
        return masks.predicate(lambda b, h, row, column: (b + h + row + 2 * column) % 3 != 0)

    def indices(self, by_head: bool) -> Tensor:
        """With repeats, negative entries and empty lists. Those of padding lie far past the end."""
        live, count = self.q_side.live.view(self.sizes["b"], -1), max(self.kv_lens, default=0) // 3 + 2
        lengths = torch.zeros(live.shape, dtype=torch.int64)
        lengths[live] = torch.tensor(self.kv_lens).repeat_interleave(torch.tensor(self.case.q_lens))
        shape = (len(live), self.case.kv_heads if by_head else 1, live.shape[1], count)
        indices = torch.randint(1 << 20, shape, generator=self.generator) % (lengths[:, None, :, None] + 2) - 2
        indices[:, -1, 2::7] = -1
        return indices.masked_fill(~live[:, None, :, None], 1 << 30).to(torch.int32 if by_head else torch.int64)

    def paged(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Rows cut into shuffled pages. The entries of unused pages are -1."""
        size = self.case.page_size
        live = self.kv_side.live.unflatten(1, (-1, size)).any(2)
        order = torch.randperm(live.numel(), generator=self.generator)
        k, v = (tensor.unflatten(1, (-1, size)).flatten(0, 1)[order] for tensor in (k, v))
        return k, v, order.argsort().view(live.shape).masked_fill(~live, -1).to(self.device, torch.int32)

    def strided(self, tensor: Tensor, strides: str, offset: int, dtype: torch.dtype | None = None) -> Tensor:
        # From `empty`, so that hostile memory puts guard bands around it.
        tensor = torch.empty(tensor.shape, dtype=dtype or self.case.dtype, device=self.device).copy_(tensor)
        dim = tensor.shape[-1]
        if strides == "sum":  # the gradient that `.sum()` sends: every stride is 0
            return tensor.new_ones(()).expand(tensor.shape)
        if strides == "heads_first":
            return tensor.transpose(-2, -3).contiguous().transpose(-2, -3)
        if strides == "sequence_first":
            return tensor.transpose(0, 1).contiguous().transpose(0, 1)
        if strides == "misaligned":
            return tensor.new_full((tensor.numel() + offset,), torch.nan)[offset:].view(tensor.shape).copy_(tensor)
        if strides == "wider":
            return tensor.new_full((*tensor.shape[:-1], dim + 8), torch.nan)[..., :dim].copy_(tensor)
        if strides == "like_keys":  # v then has the strides of a view of k, but its own memory
            return tensor.new_full((*tensor.shape[:-1], self.case.dim), torch.nan)[..., :dim].copy_(tensor)
        if strides == "spaced":
            return tensor.new_full((*tensor.shape[:-1], 2 * dim), torch.nan)[..., ::2].copy_(tensor)
        assert strides == "contiguous", strides
        return tensor

    def shape(self, letters: str) -> list[int]:
        return [self.sizes.get(letter) or int(letter.isdigit() and letter) for letter in letters]

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def integers(self, values: tuple[int, ...] | list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def _side(storage: str, lengths: tuple[int, ...], page_size: int) -> _Side:
    used, longest = torch.tensor(lengths, dtype=torch.int64)[:, None], max(lengths, default=0)
    if storage in ("packed", "tail", "gaps"):
        slots = [length + (n % 3 + 1 if storage == "gaps" else 0) for n, length in enumerate(lengths)]
        starts = list(itertools.accumulate(slots, initial=0))
        live = torch.zeros(starts[-1] + (2 if storage == "tail" else 0), dtype=torch.bool)
        for start, length in zip(starts, lengths):
            live[start : start + length] = True
        return _Side(starts, live)
    assert storage != "dense" or len(set(lengths)) <= 1, "dense sequences have one length"
    size = {"dense": longest, "padded": longest + 3, "paged": (longest // page_size + 1) * page_size}[storage]
    starts = [
        (size - length) // (1 + n % 2) if storage == "padded" and n % 3 != 2 else 0 for n, length in enumerate(lengths)
    ]
    place = torch.arange(size) - torch.tensor(starts, dtype=torch.int64)[:, None]
    return _Side(starts, (place >= 0) & (place < used))


def _shape_data(case: Case, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if case.data == "offset":  # a common part in the keys and values, as real models have
        return q, k + 8, v + 8
    if case.data == "rms":
        return *(x / x.square().mean(-1, keepdim=True).sqrt() for x in (q, k)), v  # type: ignore[return-value]
    if case.data == "very_negative":
        q, k = q / 8, k / 8
        q[..., 0], k[..., 0] = 1, -120 * case.dim**0.5
        return q, k, v
    gain = {"normal": 1, "infinite_bias": 1, "logits_50": 4, "logits_2500": 25}[case.data]
    return q * gain, k * gain, v
