"""Results as rows: iree-kernel-benchmark's columns first, then ours."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from anyattn._core.whole_files import whole_file
from anyattn._problem.cases import (
    FLEX_ATTENTION,
    ONE_THREAD,
    ONNX_RUNTIME,
    OPENVINO,
    PLAIN,
    PYTORCH,
)
from anyattn.workbench._bench.files.cells import as_text
from anyattn.workbench._bench.files.sheets import Headings, Path, Row, plain, read_sheet

VERSION = 1

_PEER_COLUMNS = {
    PYTORCH: "pytorch_microseconds",
    ONNX_RUNTIME: "onnx_runtime_microseconds",
    OPENVINO: "openvino_microseconds",
    FLEX_ATTENTION: "flex_attention_microseconds",
    PLAIN: "plain_microseconds",
    ONE_THREAD: "one_thread_microseconds",
}


@dataclass(frozen=True, kw_only=True)
class Result:
    """One row of a results file, under its columns' names. What was not measured is None."""

    tag: str = ""
    name: str = ""
    B: int | None = None
    """The batch times the heads."""
    M: int | None = None
    N: int | None = None
    K1: int | None = None
    K2: int | None = None
    dtype: str = ""
    mean_microseconds: float | None = None
    """In anyattn's results, the median of the rounds."""
    arithmetic_intensity: float | None = None
    tflops: float | None = None
    ok: bool = False
    """In anyattn's results, that the output was checked against float64 and was right."""
    status: str = ""
    """One of "ok", "wrong", "failed" or "skipped"."""
    note: str = ""
    error: float | None = None
    checked: str = ""
    """Either "whole" or "sampled"."""
    spread: float | None = None
    rounds: int | None = None
    roofline_share: float | None = None
    ratio: float | None = None
    """The fastest peer's time over anyattn's."""
    fastest_peer: str = ""
    peer_microseconds: Mapping[str, float] = field(default_factory=dict)
    """By library; a column each in the file."""
    group: str = ""
    batch: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    causal: bool = False
    options: str = ""
    flops: int | None = None
    bytes: int | None = None
    peak_tflops: float | None = None
    read_gbs: float | None = None
    """GB/s of a streaming read of as many bytes as this problem moves."""
    memory_gbs: float | None = None
    """GB/s of a read that no cache holds. It is measured only for a file."""
    backend: str = ""
    threads: int | None = None
    machine: str = ""
    libraries: str = ""


_READERS = {
    "str": Row.text,
    "bool": Row.truth,
    "int | None": Row.count,
    "float | None": Row.measure,
}
_FIELDS = {it.name: _READERS[str(it.type)] for it in fields(Result) if str(it.type) in _READERS}

COLUMNS = (
    "index",
    *(
        name
        for it in fields(Result)
        for name in ([it.name] if it.name in _FIELDS else _PEER_COLUMNS.values())
    ),
    "format_version",
)

_HEADINGS = Headings(
    {plain(column): column for column in COLUMNS},
    texts=[name for name, read in _FIELDS.items() if read is Row.text],
    suffice=lambda columns: {"arithmetic_intensity", "tflops"} <= set(columns),
    example=",".join(COLUMNS[:13]),
)


def write_results(path: str, results: Sequence[Result]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
    writer.writeheader()
    for index, result in enumerate(results):
        values = {name: getattr(result, name) for name in _FIELDS}
        values |= {_PEER_COLUMNS[name]: time for name, time in result.peer_microseconds.items()}
        values |= {"index": index, "format_version": VERSION}
        writer.writerow({name: _cell(value) for name, value in values.items()})
    with whole_file(path) as file:
        # Without the mark, Excel takes UTF-8 for its own code page.
        file.write(text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig"))


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    return as_text(value) if isinstance(value, str) else value


def read_results(path: Path) -> list[Result]:
    """The rows of a file from `bench` or iree-kernel-benchmark, even if a spreadsheet saved it."""
    return [_result(row) for row in read_sheet(path, _HEADINGS).rows]


def _result(row: Row) -> Result:
    if (version := row.count("format_version")) not in (None, VERSION):
        raise row.error("format_version", f"this release reads version {VERSION}, not {version}")
    values: dict[str, Any] = {name: read(row, name) for name, read in _FIELDS.items()}
    if "ok" not in row.labels:
        values["ok"] = bool(values["tflops"])
    times = {name: row.measure(column) for name, column in _PEER_COLUMNS.items()}
    return Result(**values, peer_microseconds={name: it for name, it in times.items() if it})
