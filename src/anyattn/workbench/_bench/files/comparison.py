"""Pairs the rows of two results files by problem."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from tabulate import tabulate

from anyattn._core.errors import InputError
from anyattn._problem.cases import DTYPES, parse_problem
from anyattn.workbench._bench.files.results import Result, describing

_SHORTEST, _LONGEST = 1e-6, 1e12
"""Microseconds."""


class Pair(NamedTuple):
    problem: str
    tag: str
    microseconds: tuple[float, float]

    @property
    def speedup(self) -> float:
        """The first file's time over the second's."""
        return self.microseconds[0] / self.microseconds[1]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What `compare` found. `str()` gives the command's table."""

    labels: tuple[str, str]
    pairs: tuple[Pair, ...]
    unmatched: tuple[tuple[str, ...], tuple[str, ...]]
    """The problems with a good time in only the first file, and in only the second."""

    def __str__(self) -> str:
        rows = [
            (it.problem, *(f"{time:,.1f}" for time in it.microseconds), f"{it.speedup:.2f}x")
            for it in self.pairs
        ]
        headings = ("problem", *(f"{it} (us)" for it in self.labels), "speedup")
        mean = statistics.geometric_mean(it.speedup for it in self.pairs)
        lines = [
            tabulate(rows, headings, disable_numparse=True, colalign=("left", *["right"] * 3)),
            f"problems: {len(rows)}; geometric mean of the speedups: {mean:.2f}x",
        ]
        for label, problems in zip(self.labels, self.unmatched, strict=True):
            lines += [f"only in {label}: {', '.join(problems)}"] if problems else []
        return "\n".join(lines)


def side_by_side(
    labels: tuple[str, str], first: Sequence[Result], second: Sequence[Result]
) -> Comparison:
    one, other = _fastest_by_problem(first), _fastest_by_problem(second)
    pairs = tuple(
        Pair(problem, tag, (time, other[problem][0]))
        for problem, (time, tag) in one.items()
        if problem in other
    )
    if not pairs:
        raise InputError(f"no problem is ok and has a time in both {labels[0]} and {labels[1]}")
    unmatched = (
        tuple(it for it in one if it not in other),
        tuple(it for it in other if it not in one),
    )
    return Comparison(labels=labels, pairs=pairs, unmatched=unmatched)


def _fastest_by_problem(rows: Iterable[Result]) -> dict[str, tuple[float, str]]:
    fastest: dict[str, tuple[float, str]] = {}
    for row in rows:
        if row.ok and row.mean_microseconds and _SHORTEST <= row.mean_microseconds <= _LONGEST:
            problem, entry = _problem_of(row), (row.mean_microseconds, row.tag)
            fastest[problem] = min(entry, fastest.get(problem, entry))
    return fastest


def _problem_of(row: Result) -> str:
    """Tools name a problem in their own ways, so this comes from its sizes where there are any."""
    with suppress(InputError):
        named = describing(parse_problem(row.name, dtype=DTYPES.get(row.dtype)))
        row = replace(row, dtype=row.dtype if row.dtype in DTYPES else named.dtype)
        if not row.M:
            sizes = ("B", "M", "N", "K1", "K2", "heads", "kv_heads")
            row = replace(row, **{name: getattr(named, name) for name in sizes})
    lengths = (row.B, row.M, row.N, row.K1, row.K2)
    group = row.heads // row.kv_heads if row.heads and row.kv_heads else 1
    stem = "x".join(map(str, lengths)) if all(lengths) else row.name
    words = (
        f"{stem}x{row.dtype}",
        f"group={group}" * (group > 1),
        "causal" * row.causal,
        row.options,
    )
    return " ".join(filter(None, words))
