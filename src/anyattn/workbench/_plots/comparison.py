"""anyattn's speed beside each peer's, case by case."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from anyattn._core.errors import InputError
from anyattn.workbench._bench.files.results import Result
from anyattn.workbench._bench.files.sheets import Path
from anyattn.workbench._plots.canvas import COLOURS, label, picture, read_inputs

_MOST_BARS = 40


def peer_chart(files: Path | Iterable[Path], output: Path) -> int:
    """Draws results of `bench(peers=True)` as PNG or SVG, and returns how many it drew.

    Each case gets a bar for each library. Past 40 cases, each is one point, in order of ratio.
    """
    read = read_inputs(files, output)
    rows = [row for each in read.values() for row in each if _is_compared(row)]
    if not rows:
        raise InputError(f"no row of {', '.join(read)} has a peer's time; run bench with --peers")
    bars = len(rows) <= _MOST_BARS
    with picture(output, 8, 1.4 + 0.42 * len(rows) if bars else 4.4) as axes:
        (_draw_bars if bars else _draw_points)(axes, rows)
        machines = dict.fromkeys(f"{row.machine}, threads: {row.threads}" for row in rows)
        axes.set_title(label("; ".join(machines), 90), loc="left", fontweight="bold")
    return len(rows)


def _is_compared(row: Result) -> bool:
    return bool(row.ok and row.mean_microseconds and row.peer_microseconds)


def _speeds(row: Result) -> dict[str, float]:
    """Over the fastest peer's."""
    fastest = min(row.peer_microseconds.values())
    times = {"anyattn": row.mean_microseconds or 0, **row.peer_microseconds}
    return {name: fastest / time for name, time in times.items()}


def _draw_bars(axes: Any, rows: Sequence[Result]) -> None:
    speeds = [_speeds(row) for row in rows]
    libraries = list(dict.fromkeys(name for each in speeds for name in each))
    height = 0.84 / max(map(len, speeds))
    for name, colour in zip(libraries, COLOURS, strict=False):
        places, widths = zip(
            *(
                (index + (list(each).index(name) - (len(each) - 1) / 2) * height, each[name])
                for index, each in enumerate(speeds)
                if name in each
            ),
            strict=True,
        )
        is_ours = name == libraries[0]
        bars = axes.barh(
            places, widths, height, color=colour, alpha=1 if is_ours else 0.55, label=name
        )
        if is_ours:
            axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    axes.axvline(1, color="#333333", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [label(row.name) for row in rows])
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="speed over the fastest peer's; longer is faster")
    axes.margins(x=0.08)
    axes.grid(axis="x")
    axes.figure.legend(loc="outside lower center", ncols=len(libraries))


def _draw_points(axes: Any, rows: Sequence[Result]) -> None:
    from matplotlib.ticker import LogLocator

    ranked = sorted((_speeds(row)["anyattn"], row.group) for row in rows)
    groups, handles = list(dict.fromkeys(row.group for row in rows)), []
    for group, colour in zip(groups, itertools.cycle(COLOURS)):
        xy = [(rank, ratio) for rank, (ratio, it) in enumerate(ranked, 1) if it == group]
        handles.append(axes.scatter(*zip(*xy, strict=True), 22, colour, linewidths=0, zorder=3))
    axes.axhline(1, color="#333333", linewidth=0.8)
    axes.set(
        yscale="log",
        xlabel="cases, from the worst",
        ylabel="anyattn's speed over the fastest peer's",
    )
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.yaxis.set_minor_formatter("")
    axes.grid(axis="y")
    axes.legend(
        handles[: len(COLOURS)], [label(it) for it in groups[: len(COLOURS)]], loc="upper left"
    )
