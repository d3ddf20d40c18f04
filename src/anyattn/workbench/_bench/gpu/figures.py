"""What the GPU suite measured, as text and as a CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable
from typing import NamedTuple

from anyattn._core.whole_files import whole_file
from anyattn.workbench._bench.gpu.cases import GpuCase

_FORMAT = 1


class Machine(NamedTuple):
    gpu: str
    pytorch: str
    triton: str
    read_gb_s: float


class Outcome(NamedTuple):
    case: GpuCase
    times: dict[str, float]
    """Milliseconds for one call, by contender."""
    faults: dict[str, str]
    """Why the others have no time."""

    def rate(self, name: str) -> tuple[float, str]:
        if self.case.group == "decode":
            return self.case.cache_bytes / self.times[name] / 1e6, "GB/s"
        return self.case.flops / self.times[name] / 1e9, "TFLOP/s"

    def __str__(self) -> str:
        cells = [
            "{} {:7.3f} ms {:4.0f} {}".format(name, ms, *self.rate(name))
            for name, ms in self.times.items()
        ]
        cells += [f"{name}: {fault}" for name, fault in self.faults.items()]
        return f"{self.case.group:<9}{self.case.name:<46}{' | '.join(cells)}"


def write_csv(path: str, machine: Machine, outcomes: Iterable[Outcome]) -> None:
    """One row for each case and contender."""
    text = io.StringIO()
    table = csv.writer(text)
    columns = ("group", "case", "contender", "ms", "rate", "unit", "fault")
    table.writerow(("format", *columns, *Machine._fields))
    for outcome in outcomes:
        # A message from another library could otherwise open as a formula.
        rows = [(name, "", "", "", f"failed: {why}") for name, why in outcome.faults.items()]
        for name, ms in outcome.times.items():
            rate, unit = outcome.rate(name)
            rows.append((name, f"{ms:.4f}", f"{rate:.0f}", unit, ""))
        for row in sorted(rows):
            names = (outcome.case.group, outcome.case.name)
            table.writerow((_FORMAT, *names, *row, *machine[:-1], f"{machine.read_gb_s:.0f}"))
    with whole_file(path) as file:
        file.write(text.getvalue().encode())
