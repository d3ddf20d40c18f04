"""The benchmark's results as text."""

from __future__ import annotations

import bisect
import itertools
import statistics
from collections.abc import Collection, Sequence

from anyattn._problem.cases import Case
from anyattn.workbench._bench.contenders import OURS, OWN_NAMES
from anyattn.workbench._bench.results import CaseResult, GroupResult
from anyattn.workbench._bench.ring import RingTimings
from anyattn.workbench._bench.startup import NewVariant, Startup
from anyattn.workbench._bench.timing import Timing, format_seconds

_SHAPE_TITLE = "B,Hq,Hkv,Sq,Sk,D"
_TIME_WIDTH = 14
_FEWEST_FOR_DISTRIBUTION = 20
# Below this, a call's time is mostly Python's.
_NOTABLE_SECONDS = 100e-6
_RATIO_EDGES = (0.8, 1.0, 1.25, 1.5, 2.0, 3.0, 5.0)


def tables_text(results: Sequence[CaseResult], libraries: Collection[str], rounds: int) -> str:
    """A table for each group, with a column for each of its rivals among `libraries`."""
    cases, tables = [result.case for result in results], []
    for (group, rivals), members in itertools.groupby(
        results, lambda result: (result.case.group, result.case.rivals)
    ):
        table = Table(cases, [name for name in rivals if name in libraries])
        tables.append(
            "\n".join([table.heading(group), *(table.rows(it, rounds) for it in members)])
        )
    return "\n\n".join(tables)


class Table:
    """Columns wide enough for all of `cases`, so that the tables of a run line up."""

    def __init__(self, cases: Sequence[Case], peers: Sequence[str]) -> None:
        self._peers = peers
        self._name_width = max(len(text) for case in cases for text in (case.name, case.group))
        self._shape_width = max(len(_SHAPE_TITLE), *(len(case.shape_text) for case in cases))

    def heading(self, group: str) -> str:
        ours = [OURS, "GFLOP/s", "FMA peak", "bandwidth"]
        return self._line(group, _SHAPE_TITLE, ours, self._peers, "ratio", "fastest peer")

    def rows(self, result: CaseResult, rounds: int = 0) -> str:
        """The case's row, then a line for each form that was wrong, failed or was cut short."""
        rates = ["-"] * 3
        if result.ours:
            rates[0] = f"{result.flops / result.ours.timing.seconds / 1e9:.1f}"
            rates[1:] = [f"{share:.0%}" for share in result.shares] or rates[1:]
        peer = result.fastest_peer
        row = self._line(
            result.case.name,
            result.case.shape_text,
            [_time_cell(result, OURS), *rates],
            [_time_cell(result, name) for name in self._peers],
            f"{result.ratio:.2f}x" if result.ratio else "-",
            f"{peer.library} {peer.form}" if peer else "-",
        )
        faults = [f"  ! {it.library} {it.form}: {it.fault}" for it in result.outcomes if it.fault]
        if 0 < (taken := max(it.rounds for it in result.outcomes)) < rounds:
            faults.append(f"  ! --max-seconds left time for {taken} of {rounds} rounds")
        if result.shares and result.shares[0] > 1:
            faults.append("  ! above the measured FMA peak, so the machine was busy")
        return "\n".join([row, *faults])

    def _line(
        self, name: str, shape: str, ours: list[str], peers: Sequence[str], ratio: str, form: str
    ) -> str:
        cells = [name.ljust(self._name_width), shape.ljust(self._shape_width)]
        cells += map(str.rjust, ours, (_TIME_WIDTH, 7, 8, 9))
        if self._peers:
            cells += [*(cell.rjust(_TIME_WIDTH) for cell in peers), ratio.rjust(6), form]
        return "  ".join(cells)


def _time_cell(result: CaseResult, library: str) -> str:
    best = result.best_of(library)
    if best:
        return _timing_text(best.timing)
    return next((it.status for it in result.outcomes if it.library == library), "-")


def brief_text(result: CaseResult) -> str:
    ratio = f" {result.ratio:.2f}x" if result.ratio else ""
    return " ".join(_time_cell(result, OURS).split()) + ratio


def _timing_text(timing: Timing) -> str:
    return f"{format_seconds(timing.seconds)} {f'~{timing.spread:.0%}':>4}"


def summary_text(groups: Sequence[GroupResult]) -> str:
    lines = [f"{'group':<10}{'geometric mean':>16}{'worst':>9}"]
    for it in groups:
        partial = "" if it.compared == it.cases else f" (only {it.compared} of {it.cases} cases)"
        lines.append(
            f"{it.group:<10}{it.geometric_mean:>15.2f}x{it.worst_ratio:>8.2f}x  "
            f"{it.worst_case}{partial}"
        )
    return "\n".join(lines)


def distribution_text(results: Sequence[CaseResult]) -> str:
    """How the ratios are spread, if they are many, and the notable cases that a peer wins."""
    ratios = sorted(it.ratio for it in results if it.ratio)
    lines = []
    if len(ratios) >= _FEWEST_FOR_DISTRIBUTION:
        lower, median, upper = statistics.quantiles(ratios)
        lines.append(
            f"{len(ratios)} ratios: geometric mean {statistics.geometric_mean(ratios):.2f}x, "
            f"worst {ratios[0]:.2f}x, quartiles {lower:.2f}x {median:.2f}x {upper:.2f}x, "
            f"best {ratios[-1]:.2f}x"
        )
        bins = [bisect.bisect(_RATIO_EDGES, ratio) for ratio in ratios]
        labels = [f"under {_RATIO_EDGES[0]:.2f}x", *(f"from {it:.2f}x" for it in _RATIO_EDGES)]
        for index, label in enumerate(labels):
            lines.append(f"{label:>13} {bins.count(index):>3} {'#' * bins.count(index)}".rstrip())
    losses = [
        f"  {it.ratio:.2f}x  {it.case.name} ({it.case.shape_text}): "
        f"{format_seconds(ours.timing.seconds)}, against {peer.library} {peer.form}"
        for it in sorted(results, key=lambda it: it.ratio or 0)
        if (ours := it.ours) and (peer := it.fastest_peer) and peer.library not in OWN_NAMES
        if ours.timing.seconds > max(peer.timing.seconds, _NOTABLE_SECONDS)
    ]
    if losses or lines:
        count = len(losses) or "none"
        lines.append(f"Cases above {format_seconds(_NOTABLE_SECONDS)} that a peer wins: {count}")
    return "\n".join(lines + losses)


def startup_text(startup: Startup) -> str:
    extra = startup.extra_bytes
    rows = {
        "first call, compiling": format_seconds(startup.compiling_seconds),
        "first call, kernel cached": format_seconds(startup.cached_seconds),
        f"extra memory, causal, {startup.tokens:,} tokens": (
            "skipped: this system does not report peak memory"
            if extra is None
            else f"{extra / 1e6:.1f} MB, output included"
        ),
    }
    return _listing("startup", rows)


def new_variant_text(measured: NewVariant) -> str:
    rows = {
        "new variant, as the first call": format_seconds(measured.first_seconds),
        "another, in the same process": format_seconds(measured.next_seconds),
    }
    return _listing("compile", rows)


def ring_text(measured: RingTimings) -> str:
    def line(name: str, alone: str, ring: str, ratio: str) -> str:
        return f"{name:<38}{alone:>{_TIME_WIDTH}}  {ring:>{_TIME_WIDTH}}  {ratio:>6}"

    rows = [
        line(name, _timing_text(alone), _timing_text(ring), f"{alone.seconds / ring.seconds:.2f}x")
        for name, (alone, ring) in measured.passes.items()
    ]
    title = f"ring, causal, {measured.tokens:,} tokens"
    return "\n".join([line(title, "one rank", "two ranks", "ratio"), *rows])


def _listing(title: str, rows: dict[str, str]) -> str:
    return "\n".join([title, *(f"{name:<38}{value}" for name, value in rows.items())])
