"""The measurement of a case, and the figures that follow from it."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import anyattn
from anyattn._core.dtypes import FLOAT32, sum_dtype
from anyattn._problem.cases import Case
from anyattn.workbench._bench import limits, timing
from anyattn.workbench._bench.contenders import OURS, Library
from anyattn.workbench._bench.race import Outcome, race
from anyattn.workbench._bench.timing import Timing
from anyattn.workbench._bench.workload import make_workload


class Best(NamedTuple):
    library: str
    form: str
    timing: Timing
    times: Sequence[float]


@dataclass(frozen=True)
class CaseResult:
    case: Case
    flops: int
    bytes_moved: int
    loop_peak: float
    peak_bytes_per_second: float
    """Both limits are 0 where they were not measured."""
    outcomes: Sequence[Outcome]

    @classmethod
    def unmeasured(cls, case: Case, fault: str) -> CaseResult:
        return cls(case, 0, 0, 0.0, 0.0, [Outcome(OURS, "attention", None, fault)])

    def with_outcomes(self, more: Iterable[Outcome]) -> CaseResult:
        return replace(self, outcomes=[*self.outcomes, *more])

    @property
    def shares(self) -> tuple[float, ...]:
        """Our rates as shares of the FMA peak and of the bandwidth, if all are known."""
        if not (self.ours and self.loop_peak and self.peak_bytes_per_second):
            return ()
        seconds = self.ours.timing.seconds
        return (
            self.flops / seconds / self.peak_flops_per_second,
            self.bytes_moved / seconds / self.peak_bytes_per_second,
        )

    @property
    def peak_flops_per_second(self) -> float:
        return self.loop_peak * FLOAT32.size / sum_dtype(self.case.dtype).size

    def best_of(self, *libraries: str) -> Best | None:
        """The fastest correct form in any of these libraries."""
        timed = [
            Best(it.library, it.form, it.timing, it.times or [it.timing.seconds])
            for it in self.outcomes
            if it.timing and it.library in libraries
        ]
        return min(timed, key=lambda best: best.timing.seconds, default=None)

    @property
    def ours(self) -> Best | None:
        return self.best_of(OURS)

    @property
    def fastest_peer(self) -> Best | None:
        return self.best_of(*{it.library for it in self.outcomes} - {OURS})

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours."""
        ours, peer = self.ours, self.fastest_peer
        if not (ours and peer):
            return None
        return statistics.median(b / a for a, b in zip(ours.times, peer.times, strict=False))


class GroupResult(NamedTuple):
    group: str
    geometric_mean: float
    worst_ratio: float
    worst_case: str
    compared: int
    """The cases that have a ratio, out of `cases`."""
    cases: int


class Pace(NamedTuple):
    threads: int
    rounds: int
    turn_share: float
    most_seconds: float


def measure(case: Case, libraries: Sequence[Library], pace: Pace, with_limits: bool) -> CaseResult:
    workload = make_workload(case)
    flops, bytes_moved = workload.flops_and_bytes()
    peaks, bandwidths = [0.0], [0.0]

    # A busy neighbour can halve one reading of a limit, and nothing can raise it.
    def measure_limits() -> None:
        if with_limits:
            timing.wait_until_idle()
            anyattn.set_num_threads(pace.threads)
            peaks.append(limits.fma_peak(pace.turn_share / 2, limits.goes_in_pairs(case.dtype)))
            bandwidths.append(limits.read_bandwidth(bytes_moved, pace.turn_share / 2))

    outcomes = race(
        workload, libraries, pace.threads, pace.rounds, measure_limits,
        turn_share=pace.turn_share, most_seconds=pace.most_seconds,
    )  # fmt: skip
    return CaseResult(case, flops, bytes_moved, max(peaks), max(bandwidths), outcomes)


def with_best_peak(results: Sequence[CaseResult]) -> list[CaseResult]:
    """The results, each held against the highest FMA peak of its kind that any of them met."""
    kinds = [limits.goes_in_pairs(result.case.dtype) for result in results]
    peaks = dict.fromkeys(kinds, 0.0)
    for kind, result in zip(kinds, results, strict=True):
        peaks[kind] = max(peaks[kind], result.loop_peak)
    return [replace(it, loop_peak=peaks[kind]) for kind, it in zip(kinds, results, strict=True)]


def summarise(results: Sequence[CaseResult]) -> list[GroupResult]:
    """The groups in which any case has a ratio."""
    summaries = []
    for group in dict.fromkeys(result.case.group for result in results):
        members = [result for result in results if result.case.group == group]
        ratios = [(it.ratio, it.case.name) for it in members if it.ratio]
        if ratios:
            mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
            summaries.append(GroupResult(group, mean, *min(ratios), len(ratios), len(members)))
    return summaries
