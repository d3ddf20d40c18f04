"""Where each rank's tokens lie in the whole sequence."""

from __future__ import annotations

from collections.abc import Sequence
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
