"""Holds results against float64: whole where that is quick, otherwise at sampled rows."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn.workbench._bench.accuracy import error_bound, relative_error
from anyattn.workbench._bench.workload import SCALES, Workload

MOST_SCORES = 1 << 22

_ROWS = 32
_FEWEST_PLACES = 6
_MOST_PLACES = 64
_MOST_HEADS = 1024
_MOST_WIDENED = 1 << 25
"""Elements of K and V that the rows spread over the heads may cost."""
_OPTIONS_OF_ANY_ROW = {"causal", "window", "mask", *SCALES}

_Place = tuple[slice, slice, slice]


class Check:
    def __init__(self, workload: Workload) -> None:
        self._workload, self._places = workload, _sampled_places(workload)
        if self._places:
            self._shape = (*workload.q.shape[:3], workload.v.shape[3])
            self._exact = _joined([_part(workload, place).exact() for place in self._places])
        else:
            self._exact = workload.exact()
        out = np.dtype(np.float32) if workload.is_quantised else workload.q.dtype
        # Rounding a score moves its weight in proportion to the score's size.
        growth = workload.score_deviation if out.itemsize > 2 else 1
        self.bound = error_bound(out, self._exact) * growth

    @property
    def is_sampled(self) -> bool:
        return bool(self._places)

    def error(self, result: NDArray[Any]) -> float:
        if not self._places:
            return relative_error(result, self._exact)
        if result.shape != self._shape or not np.isfinite(result).all():
            return math.inf
        places, exact = self._places, self._exact
        # A row that was never written is likely to be zeros. So is one that sees no key, and
        # those come first.
        if len(blank := np.argwhere(~result.any(axis=3))):
            last = _place(*blank[blank[:, 2].argmax()].tolist())
            places, exact = [*places, last], _joined([exact, _part(self._workload, last).exact()])
        return relative_error(_joined([result[place] for place in places]), exact)


def _sampled_places(workload: Workload) -> list[_Place]:
    """Runs of rows from the very first to the very last, and a row a head; none to check all."""
    if type(workload) is not Workload or workload.options.keys() - _OPTIONS_OF_ANY_ROW:
        return []
    (batch, heads, queries, head_size), (keys, value_size) = workload.q.shape, workload.v.shape[2:]
    # Widening a head's K and V costs about as much as a run of rows does.
    if batch * heads * keys * (queries + _ROWS) <= MOST_SCORES:
        return []
    count = min(max(MOST_SCORES // (2 * _ROWS * keys), _FEWEST_PLACES), _MOST_PLACES)
    last = (batch - 1, heads - 1, max(queries - _ROWS, 0))
    random = np.random.default_rng(0)
    drawn = random.integers(0, last, (count - 2, 3), endpoint=True).tolist()
    runs = [_place(b, h, row, _ROWS) for b, h, row in sorted({(0, 0, 0), last, *map(tuple, drawn)})]
    count = min(batch * heads, _MOST_HEADS, _MOST_WIDENED // (keys * (head_size + value_size)))
    return runs + [
        _place(index // heads, index % heads, int(random.integers(queries)))
        for index in (step * batch * heads // count for step in range(count))
    ]


def _place(entry: int, head: int, row: int, rows: int = 1) -> _Place:
    return slice(entry, entry + 1), slice(head, head + 1), slice(row, row + rows)


def _part(workload: Workload, place: _Place) -> Workload:
    (entry, head, rows), q, k, v = place, workload.q, workload.k, workload.v
    kv_head = head.start // (q.shape[1] // k.shape[1])
    kv_place = (entry, slice(kv_head, kv_head + 1))
    options = {**workload.options, "q_offset": k.shape[2] - q.shape[2] + rows.start}
    if "mask" in options:
        options["mask"] = np.broadcast_to(options["mask"], (*q.shape[:3], k.shape[2]))[place]
    return replace(workload, q=q[place], k=k[kv_place], v=v[kv_place], options=options)


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate([part.ravel() for part in parts])
