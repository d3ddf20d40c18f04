"""Pictures of results. Matplotlib is imported only when one is drawn."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, NamedTuple

from anyattn._core.errors import InputError, UnsupportedError
from anyattn._core.whole_files import check_writable, whole_file
from anyattn._jit.target import host_target
from anyattn.workbench._bench import limits
from anyattn.workbench._bench.files.comparison import Comparison, side_by_side
from anyattn.workbench._bench.files.results import Result, read_results
from anyattn.workbench._checks import Path, one_or_many, path_text, positive

_MARKERS = "os^Dv<>pP*"
_DASHES = ("-", "--", "-.")
_LOWEST, _HIGHEST = 1e-12, 1e12
_NOTABLY_HIGHER = 1.4
_LEGEND_LINE = 0.19
"""Inches."""

_MOST_BARS = 40

# Okabe and Ito's, which readers of any colour vision can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F7F7F", "#000000")

_FORMATS = ("png", "svg")
_STYLE = {
    # Names and tags are text, even with a dollar sign.
    "text.parse_math": False,
    "text.usetex": False,
    "svg.hashsalt": "anyattn",
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#E4E4E4",
    "legend.frameon": False,
}


@dataclass(frozen=True, kw_only=True)
class Ceiling:
    peak_tflops: float
    bandwidth_gbs: float
    source: str

    @property
    def ridge(self) -> float:
        """The FLOPs per byte at which arithmetic takes over from memory as the limit."""
        return self.peak_tflops * 1e3 / self.bandwidth_gbs

    def __str__(self) -> str:
        return f"{self.peak_tflops:.4g} TFLOP/s, {self.bandwidth_gbs:.4g} GB/s ({self.source})"


@dataclass(frozen=True, kw_only=True)
class Roofline:
    """What `roofline` drew."""

    ceilings: tuple[Ceiling, ...]
    points: int
    left_out: int
    """Rows that are not `ok` or have no figures."""
    above: int
    """Points well above every peak, which therefore is not their machine's."""


def roofline(
    files: Path | Iterable[Path],
    output: Path,
    *,
    peak_tflops: float | None = None,
    bandwidth_gbs: float | None = None,
) -> Roofline:
    """Plots results of `bench` or iree-kernel-benchmark as PNG or SVG, one colour a file.

    A ceiling that is not given comes from the files or, if none holds it, is measured here.
    """
    given = _in_range("peak_tflops", peak_tflops), _in_range("bandwidth_gbs", bandwidth_gbs)
    read = _read_inputs(files, output)
    points = {path: [row for row in rows if _is_point(row)] for path, rows in read.items()}
    drawn = [row for rows in points.values() for row in rows]
    if not drawn:
        raise InputError(f"no row of {', '.join(read)} is ok and has figures to plot")
    ceilings = _ceilings(drawn, *given)
    with _picture(output, 8, 4.4 + _LEGEND_LINE * (len(points) + len(ceilings))) as axes:
        _draw_roofline(axes, points, ceilings)
    left_out = sum(map(len, read.values())) - len(drawn)
    highest = _NOTABLY_HIGHER * max(it.peak_tflops for it in ceilings)
    above = sum((row.tflops or 0) > highest for row in drawn)
    return Roofline(ceilings=ceilings, points=len(drawn), left_out=left_out, above=above)


def _in_range(name: str, value: float | None) -> float | None:
    number = positive(name, value)
    if number and not _is_plottable(number):
        raise InputError(f"{name} must lie from {_LOWEST:g} to {_HIGHEST:g}, got {number:g}")
    return number


def _is_plottable(*values: float | None) -> bool:
    return all(value and _LOWEST <= value <= _HIGHEST for value in values)


def _is_point(row: Result) -> bool:
    return row.ok and _is_plottable(row.arithmetic_intensity, row.tflops)


def _ceilings(
    rows: Sequence[Result], peak: float | None, bandwidth: float | None
) -> tuple[Ceiling, ...]:
    if peak and bandwidth:
        return (Ceiling(peak_tflops=peak, bandwidth_gbs=bandwidth, source="as given"),)
    found = list(_stored_ceilings(rows, peak, bandwidth)) or [
        Ceiling(
            peak_tflops=peak or limits.fma_peak() / 1e12,
            bandwidth_gbs=bandwidth or limits.memory_bandwidth() / 1e9,
            source=f"measured now on this machine's {host_target().cpu}",
        )
    ]
    given = "peak as given; " if peak else "bandwidth as given; " if bandwidth else ""
    return tuple(replace(it, source=given + it.source) for it in found)


def _stored_ceilings(
    rows: Sequence[Result], peak: float | None, bandwidth: float | None
) -> Iterator[Ceiling]:
    """One for each machine, or several where some dtypes have arithmetic of another speed."""
    machines: dict[str, list[Result]] = {}
    for row in rows:
        if _is_plottable(peak or row.peak_tflops, bandwidth or row.memory_gbs):
            machines.setdefault(_machine(row), []).append(row)
    for machine, own in machines.items():
        peaks = {
            it.dtype: peak or it.peak_tflops or 0
            for it in sorted(own, key=lambda it: it.peak_tflops or 0)
        }
        roofs: dict[float, list[str]] = {}
        for dtype in sorted(peaks, key=peaks.__getitem__, reverse=True):
            roof = next((it for it in roofs if it < peaks[dtype] * _NOTABLY_HIGHER), peaks[dtype])
            roofs.setdefault(roof, []).append(dtype)
        for roof, dtypes in roofs.items():
            yield Ceiling(
                peak_tflops=roof,
                bandwidth_gbs=bandwidth or max(it.memory_gbs or 0 for it in own),
                source=machine if len(roofs) == 1 else f"{', '.join(sorted(dtypes))} on {machine}",
            )


def _draw_roofline(
    axes: Any, points: Mapping[str, Sequence[Result]], ceilings: Sequence[Ceiling]
) -> None:
    rows = [row for each in points.values() for row in each]
    spanned = [row.arithmetic_intensity or 1 for row in rows] + [it.ridge for it in ceilings]
    left, right = min(spanned) / 3, max(spanned) * 3
    legend = []
    for it, dash in zip(ceilings, itertools.cycle(_DASHES)):
        heights = [it.peak_tflops * left / it.ridge, it.peak_tflops, it.peak_tflops]
        (line,) = axes.plot([left, it.ridge, right], heights, dash, color="#333333", linewidth=1.3)
        legend.append((line, _label(str(it), 110)))
    # Without this line, problems that fit in a cache would seem to break the roof.
    cached = max((row.read_gbs or 0 for row in rows if _is_plottable(row.read_gbs)), default=0)
    if cached > _NOTABLY_HIGHER * max(it.bandwidth_gbs for it in ceilings):
        top = max(it.peak_tflops for it in ceilings)
        (line,) = axes.plot(
            [left, top * 1e3 / cached], [left * cached / 1e3, top], ":", color="#999999"
        )
        legend.append((line, f"{cached:.4g} GB/s (the fastest read from a cache)"))
    markers = dict(zip(dict.fromkeys(row.dtype for row in rows), itertools.cycle(_MARKERS)))
    names = [os.path.basename(path) for path in points]
    for path, name, colour in zip(points, names, itertools.cycle(_COLOURS)):
        for dtype, marker in markers.items():
            xy = [(it.arithmetic_intensity, it.tflops) for it in points[path] if it.dtype == dtype]
            if xy:
                x, y = zip(*xy, strict=True)
                axes.scatter(x, y, 30, colour, marker=marker, alpha=0.8, linewidths=0, zorder=3)
        (swatch,) = axes.plot([], [], color=colour, linewidth=6)
        title = _label(name if names.count(name) == 1 else path)
        legend.append((swatch, title if points[path] else f"{title} (no row to plot)"))
    axes.figure.legend(*zip(*legend, strict=True), loc="outside lower left")
    shapes = [
        (axes.scatter([], [], 30, "#777777", marker=it, linewidths=0), _label(dtype, 16))
        for dtype, it in markers.items()
        if dtype
    ]
    if shapes:
        axes.legend(*zip(*shapes, strict=True), loc="upper left", bbox_to_anchor=(1, 1))
    axes.set(
        xscale="log", yscale="log", xlim=(left, right), xlabel="FLOP per byte", ylabel="TFLOP/s"
    )
    low, high = axes.get_ylim()
    axes.set_ylim(low, high * 1.3)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    if high / low < 1e3:
        from matplotlib.ticker import LogLocator

        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.grid()
    axes.set_title("Attention roofline", loc="left", fontweight="bold")


class _Compared(NamedTuple):
    name: str
    group: str
    speeds: dict[str, float]
    """By contender. The first is the one to judge."""


def compare(first: Path, second: Path, output: Path | None = None) -> Comparison:
    """Sets two results files side by side by problem, and draws them if there is an `output`."""
    paths = [path_text("a results file", it) for it in (first, second)]
    read = {it: read_results(it) for it in paths} if output is None else _read_inputs(paths, output)
    names = [os.path.basename(it) for it in paths]
    labels = names if names[0] != names[1] else paths
    comparison = side_by_side((labels[0], labels[1]), read[paths[0]], read[paths[1]])
    if output is not None:
        base, judged = (f"{n}: {_label(it)}" for n, it in enumerate(labels, 1))
        rows = [
            _Compared(it.problem, it.tag, {judged: it.speedup, base: 1}) for it in comparison.pairs
        ]
        _draw_speeds(output, rows, "that in file 1", f"{judged} beside {base}")
    return comparison


def peer_chart(files: Path | Iterable[Path], output: Path) -> int:
    """Draws results of `bench(peers=True)` as PNG or SVG, and returns how many it drew.

    Each case gets a bar for each library. Past 40 cases, each is one point, in order of ratio.
    """
    read = _read_inputs(files, output)
    rows = [row for each in read.values() for row in each if _is_compared(row)]
    if not rows:
        raise InputError(f"no row of {', '.join(read)} has a peer's time; run bench with --peers")
    compared = [_Compared(row.name, row.group, _speeds(row)) for row in rows]
    machines = "; ".join(dict.fromkeys(map(_machine, rows)))
    _draw_speeds(output, compared, "the fastest peer's", machines)
    return len(rows)


def _draw_speeds(output: Path, rows: Sequence[_Compared], over: str, title: str) -> None:
    bars = len(rows) <= _MOST_BARS
    with _picture(output, 8, 1.4 + 0.42 * len(rows) if bars else 4.4) as axes:
        (_draw_bars if bars else _draw_points)(axes, rows, over)
        axes.set_title(_label(title, 90), loc="left", fontweight="bold")


def _is_compared(row: Result) -> bool:
    return bool(row.ok and row.mean_microseconds and row.peer_microseconds)


def _speeds(row: Result) -> dict[str, float]:
    """Over the fastest peer's. Ours is the ratio that the report gave, if the row has it."""
    fastest = min(row.peer_microseconds.values())
    times = {"anyattn": row.mean_microseconds or 0, **row.peer_microseconds}
    speeds = {name: fastest / time for name, time in times.items()}
    return speeds | {"anyattn": row.ratio or speeds["anyattn"]}


def _draw_bars(axes: Any, rows: Sequence[_Compared], over: str) -> None:
    speeds = [row.speeds for row in rows]
    libraries = list(dict.fromkeys(name for each in speeds for name in each))
    height = 0.84 / max(map(len, speeds))
    for name, colour in zip(libraries, itertools.cycle(_COLOURS)):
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
    axes.set_yticks(range(len(rows)), [_label(row.name) for row in rows])
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"speed over {over}; longer is faster")
    axes.margins(x=0.08)
    axes.grid(axis="x")
    axes.figure.legend(loc="outside lower center", ncols=len(libraries))


def _draw_points(axes: Any, rows: Sequence[_Compared], over: str) -> None:
    from matplotlib.ticker import LogLocator

    judged = next(iter(rows[0].speeds))
    ranked = sorted((row.speeds[judged], row.group) for row in rows)
    groups, handles = list(dict.fromkeys(row.group for row in rows)), []
    for group, colour in zip(groups, itertools.cycle(_COLOURS)):
        xy = [(rank, ratio) for rank, (ratio, it) in enumerate(ranked, 1) if it == group]
        handles.append(axes.scatter(*zip(*xy, strict=True), 22, colour, linewidths=0, zorder=3))
    axes.axhline(1, color="#333333", linewidth=0.8)
    axes.set(
        yscale="log",
        xlabel="cases, from the worst",
        ylabel=f"{judged}'s speed over {over}",
    )
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.yaxis.set_minor_formatter("")
    axes.grid(axis="y")
    axes.legend(
        handles[: len(_COLOURS)], [_label(it) for it in groups[: len(_COLOURS)]], loc="upper left"
    )


def _read_inputs(files: Path | Iterable[Path], output: Path) -> dict[str, list[Result]]:
    """Each file's rows, once it is known that the picture can be drawn and written."""
    paths = [path_text("a results file", file) for file in one_or_many(files)]
    target = path_text("output", output)
    if not paths:
        raise InputError("give at least one results file")
    if _format_of(target) not in _FORMATS:
        raise InputError(f"the picture's name must end in .png or .svg, got {target}")
    for path in paths:
        check_writable(target, path)
    if not find_spec("matplotlib"):
        raise UnsupportedError("drawing needs matplotlib: pip install 'anyattn[plot]'")
    return {path: read_results(path) for path in paths}


@contextmanager
def _picture(output: Path, width: float, height: float) -> Iterator[Any]:
    """Axes to draw on, saved whole afterwards. No window opens and no global setting changes."""
    import matplotlib
    from matplotlib.figure import Figure

    path = os.fspath(output)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), dpi=150, layout="constrained")
        yield figure.add_subplot()
        metadata = {"Date": None} if _format_of(path) == "svg" else None
        with whole_file(path) as file:
            figure.savefig(file, format=_format_of(path), metadata=metadata)


def _label(text: str, most: int = 48) -> str:
    text = "".join(letter if letter.isprintable() else "?" for letter in text)
    return text if len(text) <= most else f"{text[: most // 2 - 2]}...{text[-most // 2 + 1 :]}"


def _format_of(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()


def _machine(row: Result) -> str:
    return f"{row.machine}, threads: {row.threads}" if row.threads else row.machine
