"""Checks an answer at any length: plain attention is computed for sampled rows and keys, a few rows at a time.

The output, dQ and the bias gradient are sampled on every head. A key's gradient needs every row that sees it, so dK and
dV are sampled on one KV head. A sink's gradient needs every row too, and is sampled on that head's query heads.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .operands import Pattern, draw, widened
from .timing import start_autograd
from .workloads import Workload

Samples = dict[str, Tensor]  # float64, on the CPU

_SLAB_SCORES = {"cuda": 1 << 26, "cpu": 1 << 21}
_FLOAT_LIMITS = {"float32": 5e-6, "float64": 1e-10}
_QUANTIZED_LIMIT = 0.045
_WRONG = 0.1  # no rounding explains this much


class Error(NamedTuple):
    """Relative L2 distances from float64."""

    found: float
    allowed: float


class Referee:
    """Holds what float64 gives for a workload, and how far from it an answer may be."""

    def __init__(self, work: Workload, device: torch.device) -> None:
        start_autograd(device)
        inputs, d_out = draw(work, device)
        inputs = list(widened(work, inputs))
        if device.type not in _SLAB_SCORES:  # others may lack float64
            inputs, d_out = [tensor.cpu() for tensor in inputs], d_out.cpu()
        self._exact = _Plain(work, inputs, d_out, torch.float64).samples()
        self._allowed = dict.fromkeys(self._exact, _FLOAT_LIMITS.get(work.dtype, 0.0))
        if work.quantize:
            self._allowed["out"] = _QUANTIZED_LIMIT
        elif work.dtype not in _FLOAT_LIMITS or work.scale is not None:  # the fixed limits are for scores of size 1
            rounding = torch.finfo(work.torch_dtype).eps / 2
            for name, plain in _Plain(work, inputs, d_out, work.torch_dtype).samples().items():
                self._allowed[name] = max(self._allowed[name], 2 * _distance(plain, self._exact[name]) + rounding)

    def judge(self, samples: Samples) -> dict[str, Error]:
        """The samples of a forward pass alone will do, for a peer that has no backward."""
        names = ["out"] if list(samples) == ["out"] else self._exact
        return {name: Error(_distance(samples[name], self._exact[name]), self._allowed[name]) for name in names}


def verdict(errors: dict[str, Error]) -> str:
    if all(error.found <= error.allowed for error in errors.values()):
        return "ok"
    return "inaccurate" if all(error.found <= max(error.allowed, _WRONG) for error in errors.values()) else "wrong"


def report(errors: dict[str, Error]) -> dict[str, Any]:
    """The verdict and the errors, as JSON."""
    return {"status": verdict(errors), "errors": {name: error._asdict() for name, error in errors.items()}}


def _distance(found: Tensor, exact: Tensor) -> float:
    # With one key a sequence, dQ and dK are exactly zero; the operands are of size 1.
    distance = float((found - exact).norm() / (exact.norm() or math.sqrt(exact.numel())))
    return math.inf if math.isnan(distance) else distance


def _places(work: Workload) -> tuple[list[int], list[int]]:
    """The sampled batch rows, and the sampled queries of each: random ones and the ends of sequences."""
    draws = random.Random(0)
    batches = {0, work.batch - 1, *draws.sample(range(work.batch), min(work.batch, 16 if work.bias else 2))}
    ends = list(itertools.accumulate(work.q_lengths))[:16] if work.packed else []
    tokens = {0, work.rows - 1, *draws.sample(range(work.rows), min(work.rows, 96)), *ends, *(end - 1 for end in ends)}
    return sorted(batches), sorted(token for token in tokens if 0 <= token < work.rows)


def _sampled_keys(work: Workload) -> list[int]:
    return _places(work._replace(queries=None))[1]


def take(work: Workload, results: Sequence[Tensor]) -> Samples:
    """The samples of an output and its gradients. A result that is not finite somewhere gives NaN."""
    batches, tokens = _places(work)
    samples = {}
    for name, result in zip(("out", *work.gradients), results):
        tensor = result.detach() if result.dim() == 4 else result.detach()[None]
        if name == "dbias":
            sample = tensor[0][:, tokens]
        elif name == "dsinks":
            sample = tensor[0, -(work.heads // work.kv_heads) :]
        else:
            sample = tensor[-1, _sampled_keys(work), -1] if name in ("dk", "dv") else tensor[:, tokens][batches]
        samples[name] = sample.cpu().double() + (0.0 if tensor.isfinite().all() else math.nan)
    return samples


class _Sequence(NamedTuple):
    """One of those in a batch row."""

    number: int
    rows: range
    columns: slice


class _Plain:
    """Attention as one would first write it, with every operation in one dtype."""

    def __init__(self, work: Workload, inputs: Sequence[Tensor], d_out: Tensor, dtype: torch.dtype) -> None:
        self.work, self.dtype, self.device = work, dtype, d_out.device
        self.pattern = Pattern(work, self.device)
        self.q, self.k, self.v, self.d_out = (
            t.detach()[None] if t.dim() == 3 else t.detach() for t in (*inputs[:3], d_out)
        )
        learned = {name: tensor.detach() for name, tensor in zip(work.learned, inputs[3:])}
        self.bias, self.sinks = learned.get("bias"), learned.get("sinks")
        self.batches, self.tokens = _places(work)

    def samples(self) -> Samples:
        with torch.enable_grad():
            found = {**self._rows(), **(self._keys() if self.work.trains else {})}
        return {name: tensor.detach().cpu().double() for name, tensor in found.items()}

    def _rows(self) -> Samples:
        work, heads = self.work, slice(0, self.work.heads)
        sizes = {"out": work.out_dim, "dq": work.dim} if work.trains else {"out": work.out_dim}
        every = range(work.batch) if work.bias else self.batches  # the bias gradient is a sum over the batch
        found = {name: self._zeros(len(every), len(self.tokens), work.heads, size) for name, size in sizes.items()}
        d_bias = self._zeros(work.heads, len(self.tokens), work.columns if work.bias else 0)
        for sequence in self._sequences():
            columns, rows = sequence.columns, [token for token in self.tokens if token in sequence.rows]
            for batches in self._slabs(every, work.heads * max(len(rows), work.dim), columns) if rows else ():
                k, v = (self._cache(tensor, batches, sequence).to(self.dtype) for tensor in (self.k, self.v))
                for slab in self._slabs(rows, work.heads, columns):
                    q, d_out = (tensor[:, slab][batches].to(self.dtype) for tensor in (self.q, self.d_out))
                    leaves = {"q": q, **self._learned(len(batches), heads, slab, columns)}
                    wanted = [leaves[name].requires_grad_(work.trains) for name in ("q", "bias") if name in leaves]
                    out = self._attend(batches, heads, slab, columns, k=k, v=v, **leaves)
                    results = [out.detach(), *(torch.autograd.grad(out, wanted, d_out) if work.trains else ())]
                    first, start = every.index(batches[0]), self.tokens.index(slab[0])
                    places = slice(start, start + len(slab))
                    for total, part in zip(found.values(), results):
                        total[first : first + len(batches), places] = part
                    for part in results[2:]:
                        d_bias[:, places, columns] += part.double().sum(0)
        found = {name: tensor[[every.index(batch) for batch in self.batches]] for name, tensor in found.items()}
        return {**found, "dbias": d_bias} if work.bias and work.trains else found

    def _keys(self) -> Samples:
        work, group, keys = self.work, self.work.heads // self.work.kv_heads, _sampled_keys(self.work)
        heads, d_sinks = slice(work.heads - group, work.heads), self._zeros(group)
        for batch in range(0 if work.sinks else work.batch - 1, work.batch):  # the last one's dK and dV are kept
            dk, dv = self._zeros(work.columns, work.dim), self._zeros(work.columns, work.out_dim)
            k, v = (tensor[batch, None, :, -1:].to(self.dtype) for tensor in (self.k, self.v))
            for _, all_rows, whole in self._sequences():
                needed = work.sinks or any(whole.start <= key < whole.stop for key in keys)
                for slab in self._slabs(all_rows, group, whole) if needed else ():
                    rows = slice(slab[0], slab[-1] + 1)
                    later = all_rows.stop - rows.stop if work.mask == "causal" else 0
                    columns = slice(whole.start, whole.stop - later)
                    q, d_out = (tensor[batch, None, rows, heads].to(self.dtype) for tensor in (self.q, self.d_out))
                    leaves = {"k": k[:, columns], "v": v[:, columns], **self._learned(1, heads, slab, columns)}
                    wanted = [leaves[name].requires_grad_() for name in ("k", "v", "sinks") if name in leaves]
                    parts = torch.autograd.grad(self._attend([batch], heads, slab, columns, q, **leaves), wanted, d_out)
                    for total, part in zip((dk, dv), parts):
                        total[columns] += part[0, :, 0]
                    for part in parts[2:]:
                        d_sinks += part
        found = {"dk": dk[keys], "dv": dv[keys], **({"dsinks": d_sinks} if work.sinks else {})}
        if work.latent:
            found["dk"][:, : work.out_dim] += found.pop("dv")
        return found

    def _learned(self, batch: int, heads: slice, rows: list[int], columns: slice) -> dict[str, Tensor]:
        """Copies of the parts of the bias and the sinks that these scores use."""
        parts = {}
        if self.bias is not None:
            parts["bias"] = self.bias[:, heads, rows, columns].expand(batch, -1, -1, -1)
        if self.sinks is not None:
            parts["sinks"] = self.sinks[heads]
        return {name: part.to(self.dtype, copy=True) for name, part in parts.items()}

    def _attend(
        self,
        batches: list[int],
        heads: slice,
        rows: list[int],
        columns: slice,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        head, column = (torch.arange(part.start, part.stop, device=self.device) for part in (heads, columns))
        row = torch.tensor(rows, device=self.device)[:, None]
        scale = self.work.dim**-0.5 if self.work.scale is None else self.work.scale
        scores = torch.einsum("brkgd,bckd->bkgrc", q.unflatten(2, (k.shape[2], -1)), k).flatten(1, 2) * scale
        scores = self.pattern.score_steps()(scores, head[:, None, None], row, column)
        visible = self.pattern.visibility()(row, column)
        if self.pattern.unpadded is not None:
            visible = visible & self.pattern.unpadded[batches][..., columns]
        if self.work.chosen:
            group = self.work.heads // self.work.kv_heads
            lists = self.pattern.indices[:, heads.start // group : heads.stop // group, rows][batches].long()
            listed = lists.new_zeros((*lists.shape[:3], len(column)), dtype=torch.bool).scatter_(-1, lists, True)
            visible = visible & listed.repeat_interleave(group, 1)
        scores = (scores if bias is None else scores + bias).masked_fill(~visible, -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
        weights = scores.softmax(-1)[..., : len(column)]
        return torch.einsum("bkgrc,bckd->brkgd", weights.unflatten(1, (k.shape[2], -1)), v).flatten(2, 3)

    def _sequences(self) -> Iterator[_Sequence]:
        count = len(self.work.lengths) if self.work.packed else 1
        rows, columns = (offsets[: count + 1].tolist() for offsets in (self.pattern.q_offsets, self.pattern.offsets))
        return (_Sequence(n, range(*rows[n : n + 2]), slice(*columns[n : n + 2])) for n in range(count))

    def _slabs(self, items: Sequence[int], each: int, columns: slice) -> Iterator[list[int]]:
        """Splits items, of which each stands for that many rows of scores, into parts that fit in memory."""
        size = max(1, _SLAB_SCORES[self.device.type] // (each * (columns.stop - columns.start)))
        return (list(items[start : start + size]) for start in range(0, len(items), size))

    def _cache(self, tensor: Tensor, batches: list[int], sequence: _Sequence) -> Tensor:
        if not self.work.page_size:
            return tensor[:, sequence.columns][batches]
        pages = self.pattern.pages[[sequence.number] if self.work.packed else batches]
        return tensor[pages.long()].flatten(1, 2)[:, : self.work.lengths[sequence.number]]

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self.device)
