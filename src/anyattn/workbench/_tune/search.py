"""Looks for the fastest correct tiles until the time is up."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anyattn._backends.protocol import MAX_BLOCK, Backend, Tiles
from anyattn._backends.records.model import tiles_text
from anyattn._core.arrays import Array
from anyattn._core.errors import UnsupportedError
from anyattn._problem.cases import Case
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments
from anyattn.workbench._bench.contenders import set_up
from anyattn.workbench._bench.oracle import Check
from anyattn.workbench._bench.race import failure
from anyattn.workbench._bench.timing import time_once, time_turn
from anyattn.workbench._bench.variants import make_workload

_SIZES = sorted(
    size for power in range(MAX_BLOCK.bit_length()) for size in (1 << power, 3 << power)
    if size <= MAX_BLOCK
)  # fmt: skip
_FURTHEST = 4
"""The factor by which one step may change a size."""

Calls = Sequence[Callable[[], Any]]
"""One for each problem."""

ROUNDS = 15
LEAST_NOISE = 0.02
"""Runs that agree within one process still differ by this much between processes."""

_TURN_SHARE = 0.4


@dataclass
class Findings:
    best: Tiles = field(default_factory=Tiles)
    verdict: Verdict | None = None
    """None if nothing looked faster than the default."""
    tried: int = 0
    rejected: dict[Tiles, str] = field(default_factory=dict)
    ran_out_of_time: bool = False


def search(
    trials: Trials,
    candidates: Candidates,
    first: Tiles | None,
    deadline: float,
    say: Callable[[str], None],
) -> Findings:
    """Raises `WrongOutput` if the default is wrong. `deadline` is by `time.monotonic`."""
    start = time.monotonic()
    default = trials.checked_calls(Tiles())
    a_round = 2 * time_once(lambda: turn(default))
    longest_trial = time.monotonic() - start + 2 * a_round
    found, best_calls, best_speedup = Findings(), default, 1 + LEAST_NOISE
    tiles = first if first and candidates.is_new(first) else candidates.next_to(found.best)
    while tiles:
        start = time.monotonic()
        if start + longest_trial + ROUNDS * a_round > deadline:
            found.ran_out_of_time = True
            break
        found.tried += 1
        try:
            calls = trials.checked_calls(tiles)
            speedup = rough_speedup(default, calls)
            if speedup > best_speedup:  # One lucky reading would hide every true gain after it.
                speedup = min(speedup, rough_speedup(default, calls))
        except Exception as error:  # Each compiler has errors of its own for tiles that do not fit.
            found.rejected[tiles] = failure(error)
            say(f"{tiles_text(tiles)}: {found.rejected[tiles]}")
        else:
            say(f"{tiles_text(tiles)}: {speedup:.2f}x")
            if speedup > best_speedup:
                found.best, best_calls, best_speedup = tiles, calls, speedup
        longest_trial = max(longest_trial, time.monotonic() - start)
        tiles = candidates.next_to(found.best)
    if best_calls is not default:
        found.verdict = judge(default, best_calls)
    return found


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
        plan = self._backend.stage or self._backend.plan
        return plan(problem, tiles).explain(Arguments(q, k, v)).tiles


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
    def __init__(self, cases: Sequence[Case], backend: Backend, threads: int) -> None:
        self._backend, self._threads = backend, threads
        self._workloads = [make_workload(case) for case in cases]
        self._checks = [Check(workload) for workload in self._workloads]

    def checked_calls(self, tiles: Tiles) -> Calls:
        calls = []
        for workload, check in zip(self._workloads, self._checks, strict=True):
            runnable = set_up(workload.with_options(tiles=tiles), self._backend, self._threads)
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
