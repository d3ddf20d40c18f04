"""The benchmark's results as text."""

from __future__ import annotations

import bisect
import itertools
import statistics
from collections.abc import Collection, Iterator, Sequence

from tabulate import tabulate

from anyattn.workbench._bench.contenders import OURS, OWN_NAMES
from anyattn.workbench._bench.race import Measurement
from anyattn.workbench._bench.timing import format_rounds, format_seconds

_FEWEST_FOR_DISTRIBUTION = 20
# Below this, a call's time is mostly Python's.
_NOTABLE_SECONDS = 100e-6
_RATIO_EDGES = (0.8, 1.0, 1.25, 1.5, 2.0, 3.0, 5.0)


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], sides: str) -> str:
    """`sides` has `<` or `>` for each column, as in a format."""
    align = ["left" if it == "<" else "right" for it in sides[: len(rows[0])]]
    return tabulate(rows, headings, "plain", disable_numparse=True, colalign=align)


def group_tables(
    results: Sequence[Measurement], libraries: Collection[str], rounds: int
) -> Iterator[str]:
    """A table for each group, with a column for each of its rivals among `libraries`."""
    for (group, rivals), run in itertools.groupby(
        results, lambda result: (result.case.group, result.case.rivals)
    ):
        members, peers = list(run), [name for name in rivals if name in libraries]
        headings = [group, "B,Hq,Hkv,Sq,Sk,D", OURS, "GFLOP/s", "FMA peak", "bandwidth"]
        headings += [*peers, "ratio", "fastest peer"] if peers else []
        rows = [_row(it, peers)[: len(headings)] for it in members]
        notes = [f"  ! {it.case.name}: {note}" for it in members for note in _notes(it, rounds)]
        yield "\n".join([table(headings, rows, f"<<{'>' * (5 + len(peers))}<"), *notes])


def _row(result: Measurement, peers: Sequence[str]) -> list[str]:
    return [
        result.case.name,
        result.case.shape_text,
        _time_cell(result, OURS),
        f"{result.flops / result.ours.seconds / 1e9:.1f}" if result.ours.times else "-",
        *(f"{share:.0%}" if share else "-" for share in result.shares),
        *(_time_cell(result, name) for name in peers),
        f"{result.ratio:.2f}x" if result.ratio else "-",
        str(result.fastest_peer or "-"),
    ]


def _notes(result: Measurement, rounds: int) -> Iterator[str]:
    yield from (f"{it}: {it.fault}" for it in result.outcomes if it.fault)
    if 0 < (taken := max(len(it.times) for it in result.outcomes)) < rounds:
        yield f"--max-seconds left time for {taken} of {rounds} rounds"
    if result.shares[0] > 1:
        yield "above the measured FMA peak, so the machine was busy"


def _time_cell(result: Measurement, library: str) -> str:
    if best := result.best_of(library):
        return format_rounds(best.times)
    return next((it.status for it in result.outcomes if it.library == library), "-")


def brief_text(result: Measurement) -> str:
    ratio = f" {result.ratio:.2f}x" if result.ratio else ""
    return " ".join([result.case.name, *_time_cell(result, OURS).split()]) + ratio


def summary_text(results: Sequence[Measurement]) -> str:
    """A row for each group in which any case has a ratio."""
    rows = []
    for group in dict.fromkeys(result.case.group for result in results):
        members = [result for result in results if result.case.group == group]
        if ratios := sorted((it.ratio, it.case.name) for it in members if it.ratio):
            mean, (worst, name) = statistics.geometric_mean(it for it, _ in ratios), ratios[0]
            if len(ratios) < len(members):
                name += f" (only {len(ratios)} of {len(members)} cases)"
            rows.append([group, f"{mean:.2f}x", f"{worst:.2f}x", name])
    return table(["group", "geometric mean", "worst", ""], rows, "<>><") if rows else ""


def distribution_text(results: Sequence[Measurement]) -> str:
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
        f"{format_seconds(it.ours.seconds)}, against {peer}"
        for it in sorted(results, key=lambda it: it.ratio or 0)
        if it.ratio and it.ratio < 1 and it.ours.seconds > _NOTABLE_SECONDS
        if (peer := it.fastest_peer) and peer.library not in OWN_NAMES
    ]
    if losses or lines:
        count = len(losses) or "none"
        lines.append(f"Cases above {format_seconds(_NOTABLE_SECONDS)} that a peer wins: {count}")
    return "\n".join(lines + losses)
