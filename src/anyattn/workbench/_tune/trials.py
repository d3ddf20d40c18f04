"""Checks and times one choice of tiles on some problems."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anyattn._backends.protocol import Tiles
from anyattn._problem.cases import Case
from anyattn.workbench._bench.contenders import Library
from anyattn.workbench._bench.oracle import Check
from anyattn.workbench._bench.timing import time_turn
from anyattn.workbench._bench.workload import make_workload

Calls = Sequence[Callable[[], Any]]
"""One for each problem."""

ROUNDS = 15
LEAST_NOISE = 0.02
"""Runs that agree within one process still differ by this much between processes."""

_TURN_SHARE = 0.4


class Verdict(NamedTuple):
    speedup: float
    """The geometric mean over the problems."""
    noise: float
    slows_one: bool
    """Whether any problem lost more than its own noise."""

    @property
    def is_win(self) -> bool:
        return self.speedup > 1 + self.noise and not self.slows_one


class Trials:
    def __init__(self, cases: Sequence[Case], ours: Library, threads: int) -> None:
        self._ours, self._threads = ours, threads
        self._workloads = [make_workload(case) for case in cases]
        self._checks = [Check(workload) for workload in self._workloads]

    def checked_calls(self, tiles: Tiles) -> Calls:
        calls = []
        for workload, check in zip(self._workloads, self._checks, strict=True):
            (contender,) = self._ours.contenders(workload.with_options(tiles=tiles), self._threads)
            runnable = contender.set_up()
            check.passed(runnable)
            calls.append(runnable.call)
        return calls


def turn(calls: Calls) -> list[float]:
    return [time_turn(call, _TURN_SHARE) for call in calls]


def rough_speedup(default: Calls, candidate: Calls) -> float:
    return statistics.geometric_mean(_round(default, candidate))


def judge(default: Calls, candidate: Calls) -> Verdict:
    """A fresh measurement: the best of many rough ones is as likely lucky as fast."""
    rounds = [
        # Each goes first in turn, in case that matters.
        _round(default, candidate) if number % 2 else [1 / it for it in _round(candidate, default)]
        for number in range(ROUNDS)
    ]
    quartiles = [statistics.quantiles(ratios) for ratios in zip(*rounds, strict=True)]
    speedups = [median for _, median, _ in quartiles]
    noises = [max((high - low) / 2 / median, LEAST_NOISE) for low, median, high in quartiles]
    return Verdict(
        statistics.geometric_mean(speedups),
        statistics.mean(noises),
        any(speedup * (1 + noise) < 1 for speedup, noise in zip(speedups, noises, strict=True)),
    )


def _round(first: Calls, second: Calls) -> list[float]:
    """Each problem's ratio of times, taken back to back, since a machine's speed drifts."""
    times = map(turn, zip(first, second, strict=True))
    return [before / after for before, after in times]
