"""The tiles that are worth a trial."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anyattn._backends.protocol import MAX_BLOCK, Backend, Tiles
from anyattn._core.arrays import Array
from anyattn._core.errors import UnsupportedError
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments

_SIZES = sorted(
    size for power in range(MAX_BLOCK.bit_length()) for size in (1 << power, 3 << power)
    if size <= MAX_BLOCK
)  # fmt: skip
_FURTHEST = 4
"""The factor by which one step may change a size."""


class Candidates:
    """Walks outward from the best tiles so far, one size at a time, and gives no plan twice."""

    def __init__(self, backend: Backend, problems: Sequence[Problem]) -> None:
        self._backend = backend
        self._problem = max(problems, key=lambda it: it.queries)
        self._needed = {
            "block_q": self._problem.queries * self._problem.group,
            "block_kv": max(it.keys for it in problems),
        }
        self._asked = {Tiles()}
        self._planned = {self._as_planned(Tiles())}

    def next_to(self, best: Tiles) -> Tiles | None:
        for tiles in self._neighbours(best):
            if self.is_new(tiles):
                return tiles
        return None

    def is_new(self, tiles: Tiles) -> bool:
        """Whether no earlier candidate came to the same plan. From now on, one has."""
        if tiles in self._asked:
            return False
        self._asked.add(tiles)
        try:
            planned = self._as_planned(tiles)
        except UnsupportedError:
            return False
        is_new = planned not in self._planned
        self._planned.add(planned)
        return is_new

    def _neighbours(self, best: Tiles) -> list[Tiles]:
        """The nearest first."""
        planned, steps = self._as_planned(best), []
        for name, needed in self._needed.items():
            enough = next((size for size in _SIZES if size >= needed), MAX_BLOCK)
            centre = min(getattr(planned, name), enough)
            for size in _SIZES:
                factor = max(size / centre, centre / size)
                if size <= enough and factor <= _FURTHEST:
                    # Doublings show the trend, so they go ahead of the sizes between.
                    order = abs(math.log2(factor) - 1)
                    steps.append((order, Tiles(**vars(best) | {name: size})))
        return [tiles for _, tiles in sorted(steps, key=lambda step: step[0])]

    def _as_planned(self, tiles: Tiles) -> Tiles:
        """Planners round sizes, and shrink them to fit. Explaining reads no array."""
        problem = self._problem
        q, k, v = (Array(form, 0, None) for form in (problem.q, problem.k, problem.v))
        return self._backend.plan(problem, tiles).explain(Arguments(q, k, v)).tiles
