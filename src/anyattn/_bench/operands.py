"""A workload's tensors and the meaning of its options. Every process draws the same ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from .. import masks
from .._api import explain
from .._features.sequences import Sequences
from .._plan.plan import Plan
from .workloads import PATTERNS, Workload

# (q, k, v, *the workload's learned tensors) -> the output, all in the layout of `anyattn.attention`.
Attend = Callable[..., Tensor]

BLOCK = 128
_BLOCK_DENSITY = 0.25
_SPAN_PERIOD, _SPAN_START, _SPAN_STOP = 1024, 100, 380  # an image of 280 tokens in every 1024
_IMAGE_WIDTH, _RADIUS = 128, 6  # of the mask "nearby"
_DRAWN_AT_ONCE = 1 << 24


def draw(work: Workload, device: torch.device) -> tuple[list[Tensor], Tensor]:
    """The arguments of an `Attend`, and an upstream gradient for its output."""
    generator = torch.Generator(device).manual_seed(0)
    shapes = _shapes(work)
    *inputs, d_out = (
        torch.randn(shape, generator=generator, device=device, dtype=work.torch_dtype)
        for shape in (*shapes, (*shapes[0][:-1], work.out_dim))
    )
    if work.normalised:
        for tensor in inputs[:2]:
            tensor *= work.dim**0.5 / torch.linalg.vector_norm(tensor, dim=-1, keepdim=True)
    if work.float8:
        scaled = zip(inputs[1:3], _kv_scale(work, device))
        inputs[1:3] = [tensor.div_(scale[:, None]).to(torch.float8_e4m3fn) for tensor, scale in scaled]
    return _arguments(work, [tensor.requires_grad_(work.trains) for tensor in inputs]), d_out


def leaves(work: Workload, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """The inputs that a step differentiates by."""
    return [*inputs[:2], *inputs[3:]] if work.latent else inputs


def widened(work: Workload, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """The inputs, with the values that a float8 cache stands for in its place."""
    if not work.float8:
        return inputs
    scaled = zip(inputs[1:3], _kv_scale(work, inputs[0].device))
    return [inputs[0], *(tensor.to(work.torch_dtype).mul_(scale[:, None]) for tensor, scale in scaled), *inputs[3:]]


def _kv_scale(work: Workload, device: torch.device) -> tuple[Tensor, Tensor]:
    """Powers of two, so that `widened` is exact in any dtype. They differ between heads, and between k and v."""
    k_scale, v_scale = (torch.tensor([2.0 ** -(3 + (h + n) % 3) for h in range(work.kv_heads)]) for n in (0, 1))
    return k_scale.to(device), v_scale.to(device)


def _choices(work: Workload, device: torch.device) -> Tensor:
    """`[batch, kv_heads, rows, listed]` keys in random order. A GPU draws its own, since a CPU would take seconds."""
    generator = torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(1)
    like: Any = {"generator": generator, "device": generator.device, "dtype": torch.float64}  # which has no ties
    count, slab = work.batch * work.kv_heads * work.rows, max(1, _DRAWN_AT_ONCE // work.columns)
    lists = [
        torch.rand(min(slab, count - done), work.columns, **like).topk(work.listed).indices.int()
        for done in range(0, count, slab)
    ]
    return torch.cat(lists).view(work.batch, work.kv_heads, work.rows, -1).to(device)


def _shapes(work: Workload) -> list[tuple[int, ...]]:
    """Of the inputs that have memory of their own."""
    batch = () if work.packed else (work.batch,)
    cache = (len(work.lengths) * _pages_each(work), work.page_size) if work.page_size else (*batch, work.columns)
    learned = {"bias": (1, work.heads, work.rows, work.columns), "sinks": (work.heads,)}
    return [
        (*batch, work.rows, work.heads, work.dim),
        *((*cache, work.kv_heads, n) for n in ([work.dim] if work.latent else [work.dim, work.out_dim])),
        *(learned[name] for name in work.learned),
    ]


def _arguments(work: Workload, stored: list[Tensor]) -> list[Tensor]:
    return [*stored[:2], stored[1][..., : work.out_dim], *stored[2:]] if work.latent else stored


def _offsets(lengths: Tensor, device: torch.device) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int().to(device)


def _nearby(row: Tensor, column: Tensor) -> Tensor:
    down, across = row // _IMAGE_WIDTH - column // _IMAGE_WIDTH, row % _IMAGE_WIDTH - column % _IMAGE_WIDTH
    return (down.abs() <= _RADIUS) & (across.abs() <= _RADIUS)


def _pages_each(work: Workload) -> int:
    return -(-max(work.lengths) // (work.page_size or 1))


class Pattern:
    """The small tensors that describe a workload's sequences, mask and ALiBi slopes."""

    def __init__(self, work: Workload, device: torch.device) -> None:
        self.work = work
        generator = torch.Generator().manual_seed(0)
        lengths = torch.tensor(work.lengths)
        self.lengths = lengths.int().to(device)
        self.offsets = _offsets(lengths, device)
        self.q_offsets = _offsets(torch.tensor(work.q_lengths), device) if work.queries else self.offsets
        self.slopes = (2 ** (-8 * torch.arange(1, work.heads + 1) / work.heads)).to(device)
        if work.packed:
            self.document = torch.repeat_interleave(lengths).int().to(device)
        self.unpadded = None  # [batch, 1, 1, keys]
        if work.padded:
            used = torch.randint((work.columns + 1) // 2, work.columns + 1, (work.batch, 1, 1, 1), generator=generator)
            self.unpadded = (torch.arange(work.columns) < used).to(device)
        if work.mask == "spans":
            stored = torch.arange(work.columns)
            inside = (stored % _SPAN_PERIOD >= _SPAN_START) & (stored % _SPAN_PERIOD < _SPAN_STOP)
            self.span = torch.where(inside, stored // _SPAN_PERIOD, -1).int().to(device)
        if work.mask == "blocks":
            count = -(-work.columns // BLOCK)
            chosen = torch.rand(count, count, generator=generator) < _BLOCK_DENSITY
            self.layout = (chosen | torch.eye(count, dtype=torch.bool)).to(device)
        if work.page_size:
            pages = torch.randperm(len(lengths) * _pages_each(work), generator=generator)
            self.pages = pages.view(len(lengths), -1).int().to(device)
        if work.chosen:
            self.indices = _choices(work, device)

    def options(self) -> dict[str, Any]:
        """The keywords of `anyattn.attention`, the learned tensors aside."""
        work = self.work
        options: dict[str, Any] = {"causal": work.mask == "causal"}
        if work.packed:
            keys: dict[str, Any] = {}
            if work.page_size:
                keys.update(kv_used=self.lengths, pages=self.pages, max_kv_len=max(work.lengths))
            options["seqs"] = Sequences.from_offsets(self.q_offsets, max_q_len=max(work.q_lengths), **keys)
        elif work.page_size:
            options["seqs"] = Sequences.from_padding(kv_used=self.lengths, pages=self.pages)
        if work.mask == "spans":
            options["mask"] = masks.spans(self.span, left=work.window)
        elif work.window is not None:
            options["window"] = (work.window, None)
        if work.mask == "blocks":
            options["mask"] = masks.blocks(self.layout, BLOCK)
        if work.mask == "prefix":  # a quarter of the stored tokens, which a packed sequence may start after
            first = self.offsets[:-1] if work.packed else 0
            options["mask"] = masks.prefix(work.columns // 4 - first)
        if work.mask == "nearby":
            options["mask"] = masks.predicate(lambda batch, head, row, column: _nearby(row, column))
        if work.padded:
            options["mask"] = self.unpadded
        if work.chosen:
            options["mask"] = masks.selected(self.indices)
        if work.alibi:
            options["alibi"] = self.slopes
        if work.float8:
            options["kv_scale"] = _kv_scale(work, self.lengths.device)
        plain = "softcap", "scale", "deterministic", "dropout", "quantize"
        return {**options, **{name: value for name in plain if (value := getattr(work, name))}}

    def plan(self, backend: str | None = None, card: str | None = None, dropout: float = 0.0) -> Plan:
        """anyattn's plan, on this device or on a card that is absent. It allocates no operands."""
        one = self.lengths.new_zeros((), dtype=self.work.torch_dtype).requires_grad_(self.work.trains)
        q, k, v, *learned = _arguments(self.work, [one.expand(shape) for shape in _shapes(self.work)])
        if self.work.float8:
            k, v = (one.to(torch.float8_e4m3fn).expand(tensor.shape) for tensor in (k, v))
        options = {"dropout": dropout, **self.options(), **dict(zip(self.work.learned, learned))}
        return explain(q, k, v, **options, backend=backend, device=card)

    def visibility(self) -> Callable[[Tensor, Tensor], Tensor]:
        """(row, column) -> whether that stored query sees that stored key, padding and lists aside. It compiles."""
        mask, window, diagonal = self.work.mask, self.work.window, self._diagonal()
        prefix = self.work.columns // 4
        document, span, layout = (getattr(self, name, None) for name in ("document", "span", "layout"))

        def visible(row: Tensor, column: Tensor) -> Tensor:
            position = diagonal(row)
            keep = position >= column if mask in ("causal", "spans", "prefix") else row + column >= 0
            if mask == "prefix":
                keep = keep | (column < prefix)
            if mask == "nearby":
                keep = _nearby(row, column)
            if window is not None:
                keep = keep & (position - window <= column)
            if span is not None:
                keep = keep | ((span[position] == span[column]) & (span[column] >= 0))
            if layout is not None:
                keep = keep & layout[row // BLOCK, column // BLOCK]
            return keep if document is None else keep & (document[position] == document[column])

        return visible

    def score_steps(self) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
        """(scaled score, head, row, column) -> the score after the soft cap and ALiBi."""
        softcap, slopes = self.work.softcap, self.slopes if self.work.alibi else None
        diagonal = self._diagonal()

        def stepped(score: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
            if softcap is not None:
                score = softcap * torch.tanh(score / softcap)
            return score if slopes is None else score - slopes[head].to(score.dtype) * (diagonal(row) - column).abs()

        return stepped

    def _diagonal(self) -> Callable[[Tensor], Tensor]:
        """row -> the column of that query's own key. A sequence's last query has its last key."""
        if self.work.packed and self.work.queries:
            shifts = (self.offsets - self.q_offsets)[1:].repeat_interleave(self.q_offsets.diff().long())
            return lambda row: row + shifts[row]
        shift = self.work.columns - self.work.rows
        return lambda row: row + shift if shift else row


def forward_flop(work: Workload) -> int:
    """The FLOPs of the forward pass, counting only visible scores. A training step counts 3.5 times as many."""
    if work.chosen:
        scores = work.batch * work.rows * work.listed
    elif work.padded:
        unpadded: Any = Pattern(work, torch.device("cpu")).unpadded
        scores = work.rows * int(unpadded.sum())
    elif work.mask in PATTERNS:
        visible, columns = Pattern(work, torch.device("cpu")).visibility(), torch.arange(work.columns)
        slabs = torch.arange(work.rows).split(BLOCK)
        scores = work.batch * sum(int(visible(rows[:, None], columns).sum()) for rows in slabs)
    else:
        scores = 0
        for queries, length in zip(work.q_lengths, work.lengths):
            position = torch.arange(length - queries, length)
            first = 0 * position if work.window is None else (position - work.window).clamp(min=0)
            scores += int(((position + 1 if work.mask == "causal" else length) - first).sum())
    return 2 * (work.dim + work.out_dim) * work.heads * scores
