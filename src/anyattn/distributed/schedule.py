"""Where each rank's tokens lie, what it computes and how far its keys travel.

Every rank works out the same answer, from the lengths and from what a `mask_mod` leaves in sight.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from anyattn._core.checks import shown
from anyattn._core.errors import InputError


class Span(NamedTuple):
    """Consecutive tokens."""

    start: int
    stop: int
    held_at: int
    """The first one's index in the tensor that holds them."""

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def held(self) -> slice:
        return slice(self.held_at, self.held_at + self.length)

    def clipped(self, start: int, stop: int) -> Span | None:
        start, stop = max(start, self.start), min(stop, self.stop)
        return Span(start, stop, self.held_at + start - self.start) if start < stop else None


def check_order(order: object) -> None:
    if not isinstance(order, str) or order not in ("contiguous", "zigzag"):
        raise InputError(f'order must be "contiguous" or "zigzag", got {shown(order)}')


def even_lengths(total: int, ranks: int) -> list[int]:
    return [total // ranks + (rank < total % ranks) for rank in range(ranks)]


def spans_of(lengths: Sequence[int], order: str) -> list[list[Span]]:
    """Each rank's spans, none of them empty, for shards of these lengths.

    In zigzag order a shard's first half, rounded up, counts from the sequence's start and its
    second half from the end.
    """
    front, back = 0, sum(lengths)
    spans = []
    for length in lengths:
        late = length // 2 if order == "zigzag" else 0
        early = length - late
        halves = (Span(front, front + early, 0), Span(back - late, back, early))
        spans.append([half for half in halves if half.length])
        front, back = front + early, back - late
    return spans


class Band(NamedTuple):
    """Query i sees no key outside `i + lowest` to `i + highest`."""

    lowest: int
    highest: int

    def keys_seen(self, queries: Span, keys: Span) -> Span | None:
        return keys.clipped(queries.start + self.lowest, queries.stop + self.highest)

    def queries_seeing(self, queries: Span, keys: Span) -> Span | None:
        return queries.clipped(keys.start - self.highest, keys.stop - self.lowest)


class Sight(NamedTuple):
    """All that a `mask_mod` may show of one span of keys to one span of queries."""

    first_query: int
    stop_query: int
    first_key: int
    stop_key: int


class Parcel(NamedTuple):
    """Keys that other ranks see."""

    keys: Span
    hops: int
    """How far along the ring the last rank that sees them is."""


class Schedule:
    def __init__(
        self,
        q_lengths: tuple[int, ...],
        k_lengths: tuple[int, ...],
        order: str,
        band: Band,
        sights: tuple[Sight, ...] | None = None,
    ) -> None:
        self._band = band
        self._queries = spans_of(q_lengths, order)
        self.keys = spans_of(k_lengths, order)
        self._starts = [
            sorted(span.start for spans in it for span in spans)
            for it in (self._queries, self.keys)
        ]
        by_spans = {self._spans_at(it.first_query, it.first_key): it for it in sights or ()}
        self._sights = None if sights is None else by_spans
        self.parcels = [list(self._parcels_of(owner)) for owner in range(len(k_lengths))]
        self.steps = 1 + max((it.hops for owned in self.parcels for it in owned), default=0)

    def visiting(self, rank: int, step: int) -> list[Parcel]:
        """The parcels that a rank holds during a step."""
        owner = (rank - step) % len(self.parcels)
        return [parcel for parcel in self.parcels[owner] if parcel.hops >= step]

    def blocks(self, rank: int, keys: Span) -> Iterator[tuple[Span, Span]]:
        """The rank's queries that see any of `keys`, with the keys that they see."""
        for queries in self._queries[rank]:
            if block := self._in_sight(queries, keys):
                seeing, seen = self._band.queries_seeing(*block), self._band.keys_seen(*block)
                if seeing and seen:
                    yield seeing, seen

    def _in_sight(self, queries: Span, keys: Span) -> tuple[Span, Span] | None:
        if self._sights is None:
            return queries, keys
        sight = self._sights.get(self._spans_at(queries.start, keys.start))
        if sight is None:
            return None
        seeing, seen = queries.clipped(*sight[:2]), keys.clipped(*sight[2:])
        return (seeing, seen) if seeing and seen else None

    def _spans_at(self, query: int, key: int) -> tuple[int, ...]:
        return tuple(map(bisect_right, self._starts, (query, key)))

    def _parcels_of(self, owner: int) -> Iterator[Parcel]:
        ranks = len(self.keys)
        for keys in self.keys[owner]:
            uses = [
                Parcel(seen, hops)
                for hops in range(1, ranks)
                for _, seen in self.blocks((owner + hops) % ranks, keys)
            ]
            if uses:
                first = min(use.keys for use in uses)
                yield Parcel(first._replace(stop=max(use.keys.stop for use in uses)), uses[-1].hops)


# Planning is quadratic in the ranks, and every layer of a model asks for the same.
schedule_for = lru_cache(maxsize=32)(Schedule)
