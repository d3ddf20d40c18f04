"""`anyattn run`."""

from __future__ import annotations

import argparse
import math
import time
from functools import partial
from typing import Any

from numpy.typing import NDArray

import anyattn
from anyattn.api import prepare
from anyattn.bench.accuracy import error_bound, relative_error
from anyattn.bench.timing import format_seconds, time_turn
from anyattn.bench.workload import SCALES, Workload, make_workload
from anyattn.cases import parse_problem
from anyattn.cli.arguments import add_threads
from anyattn.cli.files import open_arrays
from anyattn.cli.files.output import write_npy
from anyattn.cli.masks import usable_mask
from anyattn.cli.names import assign_roles, listed
from anyattn.cli.text import print_rows
from anyattn.dispatch import BACKENDS, backend_name
from anyattn.errors import InputError
from anyattn.problem.options import MAX_OFFSET, shown, whole_number
from anyattn.whole_files import check_writable

HELP = "compute attention on the arrays in a file, or on a built-in problem"

_BUILT_IN = "attention_1x4096x64x64x4096xf32"
_OTHER_FORMATS = (".npz", ".safetensors", ".pt", ".pth", ".csv", ".json", ".txt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="?",
        metavar="INPUTS",
        help=".npz or .safetensors of q, k, v, maybe mask and scales (default: 1 x 1 x 4096 x 64)",
    )
    add("-o", "--output", metavar="OUT.npy", help="write the result here")
    add("--check", action="store_true", help="compare with float64; exit 1 if it is too far")
    add("--causal", action="store_true", help="hide the keys after each query")
    add(
        "--window",
        nargs=2,
        type=_window_side,
        metavar=("LEFT", "RIGHT"),
        help="keep this many keys before and after each query; `none` is no bound",
    )
    add(
        "--q-offset",
        type=int,
        metavar="N",
        help="the position of the first query (default: keys minus queries)",
    )
    add("--scale", type=_scale, help="multiplies the scores (default: 1 / sqrt(head size))")
    add("--layout", choices=("bhsd", "bshd"), default="bhsd", help="the axes (default: bhsd)")
    add("--backend", metavar="B", help=f"{' or '.join(BACKENDS)} (default: {backend_name(None)})")
    add_threads(parser)


def execute(options: argparse.Namespace) -> int:
    # Settled first, since loading PyTorch could lower it.
    anyattn.set_num_threads(options.threads or anyattn.get_num_threads())
    keywords = _keywords(options)
    if options.output is not None:
        _check_output(options.output, options.inputs)
    if options.inputs is None:
        workload, rows = _built_in(keywords)
    else:
        try:
            workload, rows = _from_file(options.inputs, keywords)
        except InputError as error:
            raise InputError(f"{options.inputs}: {error}") from None

    call = partial(anyattn.attention, workload.q, workload.k, workload.v, **workload.options)
    start = time.perf_counter()
    result = call()
    first_seconds = time.perf_counter() - start
    rows["result"] = _described(result)
    # Before anything is printed, so that a closed pipe cannot lose the file.
    if options.output is not None:
        written = write_npy(options.output, result)
        widened = "" if written == result.dtype else f" as {written} (.npy has no {result.dtype})"
        rows["result"] += f", written to {options.output}{widened}"
    print_rows(rows)
    print(anyattn.explain(workload.q, workload.k, workload.v, **workload.options))

    seconds = time_turn(call)
    flops, _ = workload.flops_and_bytes()
    print_rows(
        {
            "first call": f"{format_seconds(first_seconds)}, with compiling or loading the kernel",
            "time": f"{format_seconds(seconds)}, {flops / seconds / 1e9:.1f} GFLOP/s",
        }
    )
    return 1 if options.check and not _check(result, workload) else 0


def _keywords(options: argparse.Namespace) -> dict[str, Any]:
    """Checked here, so that any later complaint is about the file."""
    if options.q_offset is not None:
        whole_number("--q-offset", options.q_offset, -MAX_OFFSET, MAX_OFFSET)
    names = ("causal", "window", "q_offset", "scale", "layout")
    return {
        "backend": backend_name(options.backend),
        **{name: getattr(options, name) for name in names},
    }


def _check_output(path: str, inputs: str | None) -> None:
    check_writable(path, inputs)
    if path.lower().endswith(_OTHER_FORMATS):
        raise InputError(f"cannot write {path}: the result is a .npy file; name it so")


def _built_in(keywords: dict[str, Any]) -> tuple[Workload, dict[str, str]]:
    built_in = make_workload(parse_problem(_BUILT_IN))
    q, k, v = built_in.q, built_in.k, built_in.v
    if keywords["layout"] == "bshd":
        q, k, v = (array.swapaxes(1, 2) for array in (q, k, v))
    return Workload(q, k, v, keywords), {"q, k, v": f"{_described(q)}, built in, unit normal"}


def _from_file(path: str, keywords: dict[str, Any]) -> tuple[Workload, dict[str, str]]:
    """The checked workload, and rows that say how the file was understood."""
    with open_arrays(path) as stored:
        names = [it.name for it in stored]
        roles, readers = assign_roles(names) | _scales_among(names), dict(stored)
        arrays = {role: readers[name]() for role, name in roles.items()}
    q, k, v = arrays["q"], arrays["k"], arrays["v"]
    if "mask" in arrays:
        arrays["mask"] = usable_mask(arrays["mask"], q.shape, keywords["layout"])
    keywords = {**keywords, **{role: arrays[role] for role in ("mask", *SCALES) if role in arrays}}
    prepare(q, k, v, **keywords)
    rows = {role: f"{_described(arrays[role])}, from {name!r}" for role, name in roles.items()}
    if unused := [name for name in readers if name not in roles.values()]:
        rows["not used"] = listed(unused)
    return Workload(q, k, v, keywords), rows


def _scales_among(names: list[str]) -> dict[str, str]:
    """Without its scale, a quantised tensor would stand for other numbers."""
    found = {}
    for scale in SCALES:
        fitting = [name for name in names if name.lower().rpartition(".")[2] == scale]
        if len(fitting) > 1:
            raise InputError(f"each of {listed(fitting)} could be {scale}; keep only one")
        if fitting:
            found[scale] = fitting[0]
    return found


def _check(result: NDArray[Any], workload: Workload) -> bool:
    exact = workload.exact()
    error, bound = relative_error(result, exact), error_bound(result.dtype, exact)
    verdict = (
        f"ok (bound {bound:.1e})"
        if error <= bound
        else f"FAILED (bound {bound:.1e}, which is set for unit normal inputs)"
    )
    print_rows({"error": f"{error:.1e} against float64: {verdict}"})
    return error <= bound


def _described(array: NDArray[Any]) -> str:
    return f"{array.shape} {array.dtype}"


def _window_side(text: str) -> int | None:
    if text.lower() == "none":
        return None
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"each side must be 0 or more, or none; got {shown(text)}")
    return int(text)


def _scale(text: str) -> float:
    try:
        scale = float(text)
    except ValueError:
        scale = math.nan
    if not math.isfinite(scale):
        raise argparse.ArgumentTypeError(f"must be a finite number, got {shown(text)}")
    return scale
