"""Checks an answer at any length: plain attention is computed for sampled rows and keys, a few rows at a time.

The output, dQ and the bias gradient are sampled on every head. A key's gradient needs every row that sees it, so dK and
dV are sampled on one KV head.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .operands import Pattern, draw
from .timing import start_autograd
from .workloads import Workload

Samples = dict[str, Tensor]  # float64, on the CPU

_SLAB_SCORES = {"cuda": 1 << 26, "cpu": 1 << 21}
_FLOAT_LIMITS = {"float32": 5e-6, "float64": 1e-10}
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
        if device.type not in _SLAB_SCORES:  # others may lack float64
            inputs, d_out = [tensor.cpu() for tensor in inputs], d_out.cpu()
        self._exact = _Plain(work, inputs, d_out, torch.float64).samples()
        self._allowed = dict.fromkeys(self._exact, _FLOAT_LIMITS.get(work.dtype, 0.0))
        if work.dtype not in _FLOAT_LIMITS or work.scale is not None:  # the fixed limits are for scores of size 1
            rounding = torch.finfo(work.torch_dtype).eps / 2
            for name, plain in _Plain(work, inputs, d_out, work.torch_dtype).samples().items():
                self._allowed[name] = max(self._allowed[name], 2 * _distance(plain, self._exact[name]) + rounding)

    def judge(self, samples: Samples) -> dict[str, Error]:
        return {
            name: Error(_distance(samples[name], exact), self._allowed[name]) for name, exact in self._exact.items()
        }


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
    """The sampled batch rows, and the sampled tokens of each: random ones and the ends of sequences."""
    draws = random.Random(0)
    batches = {0, work.batch - 1, *draws.sample(range(work.batch), work.batch if work.bias else min(work.batch, 2))}
    ends = list(itertools.accumulate(work.lengths))[:16] if work.packed else []
    tokens = {0, work.rows - 1, *draws.sample(range(work.rows), min(work.rows, 96)), *ends, *(end - 1 for end in ends)}
    return sorted(batches), sorted(token for token in tokens if 0 <= token < work.rows)


def take(work: Workload, results: Sequence[Tensor]) -> Samples:
    """The samples of an output and its gradients. A result that is not finite somewhere gives NaN."""
    batches, tokens = _places(work)
    samples = {}
    for name, result in zip(("out", "dq", "dk", "dv", "dbias"), results):
        tensor = result.detach() if result.dim() == 4 else result.detach()[None]
        if name == "dbias":
            sample = tensor[0][:, tokens]
        else:
            sample = tensor[-1, tokens, -1] if name in ("dk", "dv") else tensor[:, tokens][batches]
        samples[name] = sample.cpu().double() + (0.0 if tensor.isfinite().all() else math.nan)
    return samples


class _Plain:
    """Attention as one would first write it, with every operation in one dtype."""

    def __init__(self, work: Workload, inputs: Sequence[Tensor], d_out: Tensor, dtype: torch.dtype) -> None:
        self.work, self.dtype, self.device = work, dtype, d_out.device
        self.pattern = Pattern(work, self.device)
        self.q, self.k, self.v, self.d_out = (
            t.detach()[None] if work.packed else t.detach() for t in (*inputs[:3], d_out)
        )
        self.bias = inputs[3].detach()[0] if work.bias else None
        self.batches, self.tokens = _places(work)

    def samples(self) -> Samples:
        with torch.enable_grad():
            found = {**self._rows(), **(self._keys() if self.work.trains else {})}
        return {name: tensor.detach().cpu().double() for name, tensor in found.items()}

    def _rows(self) -> Samples:
        work, heads = self.work, slice(0, self.work.heads)
        outs, dqs, d_bias = [], [], self._zeros(work.heads, len(self.tokens), work.columns if work.bias else 0)
        for batch in self.batches:
            for columns, rows in self._sequences():
                k, v = (self._cache(tensor, batch, columns).to(self.dtype) for tensor in (self.k, self.v))
                for slab in self._slabs(rows, work.heads, columns):
                    q = self.q[batch, slab].to(self.dtype).requires_grad_(work.trains)
                    bias = [] if self.bias is None else [self.bias[:, slab, columns].to(self.dtype).requires_grad_()]
                    outs.append(self._attend(q, k, v, batch, heads, slab, columns, *bias))
                    if work.trains:
                        dq, *rest = torch.autograd.grad(outs[-1], [q, *bias], self.d_out[batch, slab].to(self.dtype))
                        dqs.append(dq)
                        if rest:
                            d_bias[:, [self.tokens.index(row) for row in slab], columns] += rest[0]
        joined = {name: torch.cat(parts) for name, parts in (("out", outs), ("dq", dqs)) if parts}
        found = {name: tensor.unflatten(0, (len(self.batches), -1)) for name, tensor in joined.items()}
        return {**found, "dbias": d_bias} if work.bias else found

    def _keys(self) -> Samples:
        work = self.work
        heads = slice(work.heads - work.heads // work.kv_heads, work.heads)
        dk, dv = self._zeros(work.columns, work.dim), self._zeros(work.columns, work.out_dim)
        k, v = (tensor[-1, :, -1:].to(self.dtype) for tensor in (self.k, self.v))
        for sequence, _ in self._sequences():
            for slab in self._slabs(range(sequence.start, sequence.stop), heads.stop - heads.start, sequence):
                rows = slice(slab[0], slab[-1] + 1)
                columns = slice(sequence.start, rows.stop) if work.mask == "causal" else sequence
                q, d_out = (tensor[-1, rows, heads].to(self.dtype) for tensor in (self.q, self.d_out))
                leaves = [tensor[columns].requires_grad_() for tensor in (k, v)]
                bias = None if self.bias is None else self.bias[heads, rows, columns].to(self.dtype)
                out = self._attend(q, leaves[0], leaves[1], -1, heads, slab, columns, bias)
                for total, part in zip((dk, dv), torch.autograd.grad(out, leaves, d_out)):
                    total[columns] += part[:, 0]
        return {"dk": dk[self.tokens], "dv": dv[self.tokens]}

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        batch: int,
        heads: slice,
        rows: list[int],
        columns: slice,
        bias: Tensor | None = None,
    ) -> Tensor:
        head, column = (torch.arange(part.start, part.stop, device=self.device) for part in (heads, columns))
        row = torch.tensor(rows, device=self.device)[:, None]
        scale = self.work.dim**-0.5 if self.work.scale is None else self.work.scale
        scores = torch.einsum("rkgd,ckd->kgrc", q.unflatten(1, (k.shape[1], -1)), k).flatten(0, 1) * scale
        scores = self.pattern.score_steps()(scores, head[:, None, None], row, column)
        visible = self.pattern.visibility()(row, column)
        if self.pattern.unpadded is not None:
            visible = visible & self.pattern.unpadded[batch, 0, :, columns]
        scores = (scores if bias is None else scores + bias).masked_fill(~visible, -math.inf)
        return torch.einsum("kgrc,ckd->rkgd", scores.softmax(-1).unflatten(0, (k.shape[1], -1)), v).flatten(1, 2)

    def _sequences(self) -> Iterator[tuple[slice, list[int]]]:
        """The columns and the sampled rows of each sequence in a batch row that has any."""
        lengths = self.work.lengths if self.work.packed else self.work.lengths[:1]
        for length, stop in zip(lengths, itertools.accumulate(lengths)):
            if rows := [token for token in self.tokens if stop - length <= token < stop]:
                yield slice(stop - length, stop), rows

    def _slabs(self, rows: Sequence[int], heads: int, columns: slice) -> Iterator[list[int]]:
        size = max(1, _SLAB_SCORES[self.device.type] // (heads * (columns.stop - columns.start)))
        return (list(rows[start : start + size]) for start in range(0, len(rows), size))

    def _cache(self, tensor: Tensor, batch: int, columns: slice) -> Tensor:
        return (tensor[self.pattern.pages[batch].long()].flatten(0, 1) if self.work.page_size else tensor[batch])[
            columns
        ]

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self.device)
