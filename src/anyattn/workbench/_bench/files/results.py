"""Results as rows: iree-kernel-benchmark's columns first, then ours."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

from anyattn._core.errors import InputError
from anyattn._core.whole_files import whole_file
from anyattn._problem.cases import (
    CUDNN,
    FLASH_ATTENTION,
    FLEX_ATTENTION,
    ONE_THREAD,
    ONNX_RUNTIME,
    ONNX_RUNTIME_GQA,
    OPENVINO,
    OPENVINO_PAGED,
    PLAIN,
    PYTORCH,
    Case,
    dtype_name,
    dtype_named,
)
from anyattn.workbench._bench.files.sheets import Headings, Row, as_text, plain, read_sheet
from anyattn.workbench._checks import Path, path_text

VERSION = 1

_PEER_COLUMNS = {
    PYTORCH: "pytorch_microseconds",
    ONNX_RUNTIME: "onnx_runtime_microseconds",
    OPENVINO: "openvino_microseconds",
    FLEX_ATTENTION: "flex_attention_microseconds",
    PLAIN: "plain_microseconds",
    ONE_THREAD: "one_thread_microseconds",
}
# A file has these only if a row needs them, and last, so that no other column moves.
_RARE_PEER_COLUMNS = {
    FLASH_ATTENTION: "flash_attention_microseconds",
    CUDNN: "cudnn_microseconds",
    OPENVINO_PAGED: "openvino_paged_microseconds",
    ONNX_RUNTIME_GQA: "onnx_runtime_gqa_microseconds",
}
_ALL_PEER_COLUMNS = _PEER_COLUMNS | _RARE_PEER_COLUMNS

# The GPU benchmark's CSV 1 has a row for each case and contender. Its `read_gb_s` reads as our
# heading `read_gbs`.
_GPU_TEXTS = ("case", "contender", "unit", "fault", "gpu", "pytorch", "triton")
_GPU_COLUMNS = (*_GPU_TEXTS, "format", "ms", "rate")
_GPU_PEERS = {"flash": FLASH_ATTENTION, "cudnn": CUDNN, "flex": FLEX_ATTENTION}
_GPU_CASE = re.compile("x".join([r"([1-9]\d{0,8})"] * 6) + r"-(b?float16)(-causal)?-?(.*)")
_GPU_WINDOW = (1024, 0)
"""The only one that it ran. A name does not give its size."""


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
    *_RARE_PEER_COLUMNS.values(),
)

_HEADINGS = Headings(
    {plain(column): column for column in (*COLUMNS, *_GPU_COLUMNS)},
    texts=[*(name for name, read in _FIELDS.items() if read is Row.text), *_GPU_TEXTS],
    missing=lambda has: (
        None if _is_of_gpu(has) else min({"arithmetic_intensity", "tflops"} - {*has}, default=None)
    ),
    example=",".join(COLUMNS[:13]),
)


def describing(case: Case) -> Result:
    """A row that holds the problem and no measurement."""
    usual = Case("", "", 1, 1, 1, 1, 1, 1, 1)
    options = "window shortest_padded variant training dropout_p device strided score_deviation"
    return Result(
        tag=case.group, name=case.name, B=case.batch * case.heads, M=case.queries,
        N=case.value_size, K1=case.head_size, K2=case.keys, dtype=dtype_name(case.dtype),
        group=case.group, batch=case.batch, heads=case.heads, kv_heads=case.kv_heads,
        causal=case.causal,
        options=" ".join(
            f"{name}={getattr(case, name)}"
            for name in [*options.split(), "layers"] if getattr(case, name) != getattr(usual, name)
        ),
    )  # fmt: skip


def write_results(path: str, results: Sequence[Result]) -> None:
    text = io.StringIO()
    timed = {name for result in results for name in result.peer_microseconds}
    unused = [column for name, column in _RARE_PEER_COLUMNS.items() if name not in timed]
    writer = csv.DictWriter(text, [it for it in COLUMNS if it not in unused], lineterminator="\n")
    writer.writeheader()
    for index, result in enumerate(results):
        values = {name: getattr(result, name) for name in _FIELDS}
        values |= {_ALL_PEER_COLUMNS[name]: it for name, it in result.peer_microseconds.items()}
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
    sheet = read_sheet(path_text("a results file", path), _HEADINGS)
    is_of_gpu = _is_of_gpu(sheet.header.labels)
    for row in sheet.rows:
        column = "format" if is_of_gpu else "format_version"
        if (version := row.count(column)) not in (None, VERSION):
            raise row.error(column, f"this release reads version {VERSION}, not {version}")
    if not is_of_gpu:
        return list(map(_result, sheet.rows))
    by_case: dict[tuple[str, ...], dict[str, Row]] = {}
    for row in sheet.rows:
        rows = by_case.setdefault(tuple(map(row.text, ("gpu", "group", "case"))), {})
        if rows.setdefault(row.text("contender"), row) is not row:
            raise row.error("contender", "this case has an earlier row for it; keep one")
    return list(map(_gpu_result, by_case.values()))


def _result(row: Row) -> Result:
    values: dict[str, Any] = {name: read(row, name) for name, read in _FIELDS.items()}
    if "ok" not in row.labels:
        values["ok"] = bool(values["tflops"])
    with suppress(InputError):  # A type such as `fp8` stays as it is written.
        values["dtype"] = dtype_name(dtype_named(values["dtype"]))
    times = {name: row.measure(column) for name, column in _ALL_PEER_COLUMNS.items()}
    return Result(**values, peer_microseconds={name: it for name, it in times.items() if it})


def _is_of_gpu(columns: Collection[str]) -> bool:
    return {"case", "contender", "ms"} <= set(columns)


def _gpu_result(rows: Mapping[str, Row]) -> Result:
    """From one case's rows, by contender."""
    first = next(iter(rows.values()))
    if not (match := _GPU_CASE.fullmatch(first.text("case"))):
        raise first.error("case", "it is not a name such as 4x16x16x4096x4096x128-float16")
    *sizes, dtype, causal, variant = match.groups()
    batch, heads, kv_heads, queries, keys, size = map(int, sizes)
    case = Case(
        first.text("group"), match[0], batch, heads, kv_heads, queries, keys, size, size,
        dtype_named(dtype), bool(causal), variant=variant or None,
        training=first.text("group") == "train", device="cuda",
    )  # fmt: skip
    if variant == "window":
        case = replace(case, variant=None, window=_GPU_WINDOW)
    if unknown := rows.keys() - {"anyattn", *_GPU_PEERS}:
        raise rows[min(unknown)].error("contender", "it must be anyattn, flash, cudnn or flex")
    times = {name: 1e3 * ms for name, row in rows.items() if (ms := row.measure("ms"))}
    time = times.pop("anyattn", None)
    peers = {_GPU_PEERS[name]: it for name, it in times.items()}
    fastest = min(peers, key=peers.__getitem__, default="")
    faults = {name: row.text("fault") for name, row in rows.items() if row.text("fault")}
    result = replace(
        describing(case), status="wrong" if "wrong" in faults.get("anyattn", "") else "failed",
        note=" | ".join(f"{_GPU_PEERS.get(name, name)}: {it}" for name, it in faults.items()),
        peer_microseconds=peers, fastest_peer=fastest, memory_gbs=first.measure("read_gbs"),
        backend="triton", machine=first.text("gpu"),
        libraries=f"PyTorch {first.text('pytorch')}, Triton {first.text('triton')}",
    )  # fmt: skip
    if not time:
        return result
    # A decode step's rate is in GB/s, and it sees every key.
    rate = rows["anyattn"].text("unit") == "TFLOP/s" and rows["anyattn"].measure("rate")
    flops = round(rate * time * 1e6) if rate and rate * time < 1e18 else case.rough_flops
    moved = case.elements * case.dtype.size * (3 if case.training else 1)
    return replace(
        result, ok=True, status="ok", checked="sampled", mean_microseconds=time, flops=flops,
        bytes=moved, arithmetic_intensity=flops / moved, tflops=flops / time / 1e6,
        ratio=peers[fastest] / time if peers else None,
    )  # fmt: skip
