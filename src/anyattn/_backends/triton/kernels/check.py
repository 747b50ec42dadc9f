"""Finds invalid lengths and pages, which the other kernels only clamp, and reports them as `faults.py` describes."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ... import faults
from ..arguments import Job
from ..launch import launch
from ..records import Operand, Pages, SideLayout
from ..tile.sequence import extent


class _Checking(NamedTuple):
    block: int = 1024
    warps: int = 4
    stages: int = 1


@triton.jit
def _fits(side: SideLayout, n: tl.tensor) -> tl.tensor:
    start = n * 0
    end = start + side.whole
    if side.offsets is not None:
        start, end = tl.load(side.offsets + n), tl.load(side.offsets + n + 1)
    if side.starts is not None:
        start = tl.load(side.starts + n)
    fits = (start >= 0) & (start <= end) & (end <= side.whole)
    if side.used is not None:
        fits &= (tl.load(side.used + n) >= 0) & (tl.load(side.used + n) <= end - start)
    return fits


@triton.jit
def check_sequence(
    q: SideLayout, kv: SideLayout, pages: Pages, page_size: tl.tensor, report: tl.tensor, spec: tl.constexpr
) -> None:
    n = tl.program_id(0)
    what = tl.where(_fits(q, n), tl.where(_fits(kv, n), 0, 2), 1)
    if pages is not None:
        keys = extent(kv, n)
        end = tl.where(keys.length > 0, tl.cdiv(keys.start + keys.length, page_size), 0)
        for first in range(keys.start // page_size, end, spec.block):
            entries = first + tl.arange(0, spec.block)
            named = tl.load(pages.table + n.to(tl.int64) * pages.width + entries, mask=entries < end, other=0)
            missing = (tl.min(named, 0) < 0) | (tl.max(named, 0) >= pages.total)
            what = tl.where(missing & (what == 0), 3, what)
    if what != 0:
        tl.store(report, 8 * n.to(tl.int64) + what)


def run(job: Job, k: Operand) -> None:
    params, report = job.params, faults.memory()
    job.recorder.lasting.add(report)
    facts = (_Checking(),)
    launch(check_sequence, job.recorder, params.q.sequences, facts, params.q, params.kv, k.pages, k.size, report)
