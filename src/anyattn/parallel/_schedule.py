"""What a rank computes and sends at each step. Only visible scores become blocks, and only their keys travel."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .._call import UNLIMITED, Band
from .._features.sequences import Sequences
from ._tokens import Pick, Span, Tokens, remembered, united

# Each distinct band needs a launch. With more bands than this, the patches are cut so that at most four remain.
_MOST_BANDS = 2


class Block(NamedTuple):
    """One launch: some local queries against some of the keys on this rank, packed if several sequences take part."""

    rows: Pick
    keys: Pick
    seqs: Sequences | None
    band: Band


class Step(NamedTuple):
    """The keys of rank `source` are used here, while ours are used by rank `target`."""

    source: int
    target: int
    sent: Pick
    received: int  # tokens
    blocks: list[Block]


class _Patch(NamedTuple):
    """A rectangle of one sequence's scores. Row i of `rows` sees the keys `i + low` to `i + high` of `keys`."""

    rows: Span
    keys: Span
    low: int
    high: int

    def trimmed(self, first: int = 0, end: int = UNLIMITED) -> _Patch | None:
        """The rows `first : end`, without rows that see no key or keys that no row sees. None if nothing is left."""
        (row, row_stop), (key, key_stop), low, high = self
        first, end = max(first, 0, -high), min(end, row_stop - row, key_stop - key - low)
        start, stop = max(0, first + low), min(key_stop - key, end + high)
        if low > high or first >= end or start >= stop:
            return None
        moved = first - start
        return _Patch(Span(row + first, row + end), Span(key + start, key + stop), low + moved, high + moved)

    def band(self) -> Band:
        """Its band, with the low edge counted from the top-left corner and the high edge from the bottom-right.

        Counted so, most edges are 0 whatever the patch's size, and many patches can share a launch.
        """
        rows, keys = self.rows.stop - self.rows.start, self.keys.stop - self.keys.start
        return Band(
            top_low=self.low if rows - 1 + self.low > 0 else -UNLIMITED,
            bottom_high=self.high - (keys - rows) if self.high < keys - 1 else UNLIMITED,
        )

    def cut(self) -> Iterator[_Patch]:
        """Cut where an edge enters or leaves the keys. Each edge of each piece is then 0 or absent."""
        cuts = sorted((0, -self.low, self.keys.stop - self.keys.start - self.high, UNLIMITED))
        return filter(None, map(self.trimmed, cuts, cuts[1:]))


@remembered
def ring_steps(q: Tokens, kv: Tokens, band: Band, rank: int) -> list[Step]:
    """A rank's steps: its own keys, then the others' by distance. All ranks take the distances in the same order."""
    steps = [Step(rank, rank, Pick(()), 0, _blocks(_patches(q, rank, kv, rank, band), None))]
    for distance in sorted(range(1, q.ranks), key=lambda distance: min(distance, q.ranks - distance)):
        source, target = (rank - distance) % q.ranks, (rank + distance) % q.ranks
        ours, theirs = _patches(q, rank, kv, source, band), _patches(q, target, kv, rank, band)
        received = united(patch.keys for patches in ours for patch in patches)
        sent = Pick(patch.keys for patches in theirs for patch in patches)
        count = sum(span.stop - span.start for span in received)
        steps.append(Step(source, target, sent, count, _blocks(ours, received)))
    return steps


@remembered
def gathered_blocks(q: Tokens, kv: Tokens, band: Band, rank: int) -> list[Block]:
    """The blocks of a rank's queries against the gathered keys of all ranks, in their original order."""
    return _blocks(_patches(q, rank, kv.whole(), 0, band), None)


def _patches(q: Tokens, q_rank: int, kv: Tokens, kv_rank: int, band: Band) -> list[list[_Patch]]:
    """Each sequence's visible patch, for each pair of a query part and a key part. A zigzag rank has two parts."""
    limits = [band.limits(a.stop - a.start, b.stop - b.start) for a, b in zip(q.sequences, kv.sequences)]
    found = []
    for q_runs, kv_runs in itertools.product(q.runs(q_rank), kv.runs(kv_rank)):
        patches = (
            _Patch(a.stored, b.stored, low + a.position - b.position, high + a.position - b.position).trimmed()
            for a, b, (low, high) in zip(q_runs, kv_runs, limits)
        )
        found.append([patch for patch in patches if patch is not None])
    return found


def _blocks(pairs: list[list[_Patch]], received: list[Span] | None) -> list[Block]:
    """Groups patches with the same band into launches. For another rank's keys, `received` says which were sent."""
    starts = [span.start for span in received or ()]
    arrived = list(itertools.accumulate((span.stop - span.start for span in received or ()), initial=0))

    def at_hand(keys: Span) -> Span:
        n = bisect.bisect_right(starts, keys.start) - 1
        moved = 0 if received is None else arrived[n] - starts[n]
        return Span(keys.start + moved, keys.stop + moved)

    blocks = []
    for patches in pairs:
        if len({patch.band() for patch in patches}) > _MOST_BANDS:
            patches = [piece for patch in patches for piece in patch.cut()]
        by_band = defaultdict(list)
        for patch in patches:
            by_band[patch.band()].append(patch)
        for band, alike in by_band.items():
            for launch in _without_shared_keys(alike):
                rows, keys = [patch.rows for patch in launch], [at_hand(patch.keys) for patch in launch]
                lengths = ([span.stop - span.start for span in spans] for spans in (rows, keys))
                seqs = Sequences.from_lengths(*lengths) if len(launch) > 1 else None
                blocks.append(Block(Pick(rows), Pick(keys), seqs, band))
    return blocks


def _without_shared_keys(patches: list[_Patch]) -> list[list[_Patch]]:
    """Puts patches whose keys overlap into separate launches, because packed sequences cannot share keys."""
    launches: list[list[_Patch]] = []
    for patch in patches:
        free = next((launch for launch in launches if launch[-1].keys.stop <= patch.keys.start), None)
        if free is None:
            launches.append([patch])
        else:
            free.append(patch)
    return launches
