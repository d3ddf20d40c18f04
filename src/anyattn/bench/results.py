"""The measurement of a case, and the figures that follow from it."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import anyattn
from anyattn.bench import limits
from anyattn.bench.contenders import OURS, Library
from anyattn.bench.race import Outcome, race
from anyattn.bench.timing import Timing, wait_until_idle
from anyattn.bench.variants import workload_of
from anyattn.cases import Case
from anyattn.dtypes import FLOAT32, sum_dtype


class Best(NamedTuple):
    library: str
    form: str
    timing: Timing


@dataclass(frozen=True)
class CaseResult:
    case: Case
    flops: int
    bytes_moved: int
    float32_peak: float
    peak_bytes_per_second: float
    outcomes: Sequence[Outcome]

    @property
    def peak_flops_per_second(self) -> float:
        return self.float32_peak * FLOAT32.size / sum_dtype(self.case.dtype).size

    def best_of(self, *libraries: str) -> Best | None:
        """The fastest correct form in any of these libraries."""
        timed = [
            Best(it.library, it.form, it.timing)
            for it in self.outcomes
            if it.timing and it.library in libraries
        ]
        return min(timed, key=lambda best: best.timing.seconds, default=None)

    @property
    def ours(self) -> Best | None:
        return self.best_of(OURS.name)

    @property
    def fastest_peer(self) -> Best | None:
        return self.best_of(*{it.library for it in self.outcomes} - {OURS.name})

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours."""
        ours, peer = self.ours, self.fastest_peer
        return peer.timing.seconds / ours.timing.seconds if ours and peer else None


class GroupResult(NamedTuple):
    group: str
    geometric_mean: float
    worst_ratio: float
    worst_case: str
    compared: int
    """The cases that have a ratio, out of `cases`."""
    cases: int


def measure(
    case: Case, peers: Sequence[Library], threads: int, rounds: int, turn_share: float
) -> CaseResult:
    workload = workload_of(case)
    flops, bytes_moved = workload.flops_and_bytes()
    peaks, bandwidths = [], []

    # A busy neighbour can halve one reading of a limit, and nothing can raise it.
    def measure_limits() -> None:
        wait_until_idle()
        anyattn.set_num_threads(threads)
        peaks.append(limits.fma_peak(turn_share / 2))
        bandwidths.append(limits.read_bandwidth(bytes_moved, turn_share / 2))

    outcomes = race(
        workload, [OURS, *peers], threads, rounds, measure_limits, turn_share=turn_share
    )
    return CaseResult(case, flops, bytes_moved, max(peaks), max(bandwidths), outcomes)


def with_best_peak(results: Sequence[CaseResult]) -> list[CaseResult]:
    """The results, each held against the highest FMA peak that any of them met."""
    peak = max((result.float32_peak for result in results), default=0.0)
    return [replace(result, float32_peak=peak) for result in results]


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
