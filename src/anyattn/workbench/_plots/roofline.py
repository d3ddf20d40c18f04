"""Results under the ceilings of arithmetic and of memory."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anyattn._core.errors import InputError
from anyattn._jit.target import host_target
from anyattn.workbench._bench import limits
from anyattn.workbench._bench.files.results import Result
from anyattn.workbench._bench.files.sheets import Path
from anyattn.workbench._bench.values import positive
from anyattn.workbench._plots.canvas import COLOURS, label, picture, read_inputs

_MARKERS = "os^Dv<>pP*"
_DASHES = ("-", "--", "-.")
_LOWEST, _HIGHEST = 1e-12, 1e12
_NOTABLY_HIGHER = 1.4
_LEGEND_LINE = 0.19
"""Inches."""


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
    read = read_inputs(files, output)
    points = {path: [row for row in rows if _is_point(row)] for path, rows in read.items()}
    drawn = [row for rows in points.values() for row in rows]
    if not drawn:
        raise InputError(f"no row of {', '.join(read)} is ok and has figures to plot")
    ceilings = _ceilings(drawn, *given)
    with picture(output, 8, 4.4 + _LEGEND_LINE * (len(points) + len(ceilings))) as axes:
        _draw(axes, points, ceilings)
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
    found = list(_stored_ceilings(rows)) or [
        Ceiling(
            peak_tflops=peak or limits.fma_peak() / 1e12,
            bandwidth_gbs=bandwidth or limits.memory_bandwidth() / 1e9,
            source=f"measured now on this machine's {host_target().cpu}",
        )
    ]
    if peak:
        found = [
            replace(it, peak_tflops=peak, source=f"peak as given; {it.source}") for it in found
        ]
    if bandwidth:
        found = [
            replace(it, bandwidth_gbs=bandwidth, source=f"bandwidth as given; {it.source}")
            for it in found
        ]
    return tuple(found)


def _stored_ceilings(rows: Sequence[Result]) -> Iterator[Ceiling]:
    """One for each machine, or several where some dtypes have arithmetic of another speed."""
    machines: dict[str, list[Result]] = {}
    for row in rows:
        if _is_plottable(row.peak_tflops, row.memory_gbs):
            machines.setdefault(f"{row.machine}, threads: {row.threads}", []).append(row)
    for machine, own in machines.items():
        peaks = {
            it.dtype: it.peak_tflops or 0 for it in sorted(own, key=lambda it: it.peak_tflops or 0)
        }
        roofs: dict[float, list[str]] = {}
        for dtype in sorted(peaks, key=peaks.__getitem__, reverse=True):
            roof = next((it for it in roofs if it < peaks[dtype] * _NOTABLY_HIGHER), peaks[dtype])
            roofs.setdefault(roof, []).append(dtype)
        for roof, dtypes in roofs.items():
            yield Ceiling(
                peak_tflops=roof,
                bandwidth_gbs=max(it.memory_gbs or 0 for it in own),
                source=machine if len(roofs) == 1 else f"{', '.join(sorted(dtypes))} on {machine}",
            )


def _draw(axes: Any, points: Mapping[str, Sequence[Result]], ceilings: Sequence[Ceiling]) -> None:
    rows = [row for each in points.values() for row in each]
    spanned = [row.arithmetic_intensity or 1 for row in rows] + [it.ridge for it in ceilings]
    left, right = min(spanned) / 3, max(spanned) * 3
    legend = []
    for it, dash in zip(ceilings, itertools.cycle(_DASHES)):
        heights = [it.peak_tflops * left / it.ridge, it.peak_tflops, it.peak_tflops]
        (line,) = axes.plot([left, it.ridge, right], heights, dash, color="#333333", linewidth=1.3)
        legend.append((line, label(str(it), 110)))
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
    for path, name, colour in zip(points, names, itertools.cycle(COLOURS)):
        for dtype, marker in markers.items():
            xy = [(it.arithmetic_intensity, it.tflops) for it in points[path] if it.dtype == dtype]
            if xy:
                x, y = zip(*xy, strict=True)
                axes.scatter(x, y, 30, colour, marker=marker, alpha=0.8, linewidths=0, zorder=3)
        (swatch,) = axes.plot([], [], color=colour, linewidth=6)
        title = label(name if names.count(name) == 1 else path)
        legend.append((swatch, title if points[path] else f"{title} (no row to plot)"))
    axes.figure.legend(*zip(*legend, strict=True), loc="outside lower left")
    shapes = [
        (axes.scatter([], [], 30, "#777777", marker=it, linewidths=0), label(dtype, 16))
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
