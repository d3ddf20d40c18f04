"""`anyattn run`."""

from __future__ import annotations

import argparse
import math
import time
from typing import Any

from numpy.typing import NDArray

import anyattn
from anyattn._backends.dispatch import backend_name
from anyattn._cli.array_files import naming, write_npy
from anyattn._cli.common import add_backend, add_threads, print_rows
from anyattn._cli.saved_call import SavedCall, described, read_call
from anyattn._core.checks import shown, whole_number
from anyattn._core.errors import InputError
from anyattn._core.whole_files import check_writable
from anyattn._problem.cases import parse_problem
from anyattn._problem.options import MAX_OFFSET
from anyattn.workbench._bench.oracle import error_bound, exact_result, relative_error
from anyattn.workbench._bench.timing import format_seconds, time_turn
from anyattn.workbench._bench.variants import make_workload
from anyattn.workbench._bench.workload import Workload

HELP = "compute attention on the arrays in files, or on a built-in problem"

_BUILT_IN = "attention_1x4096x64x64x4096xf32"
_OTHER_FORMATS = (".npz", ".safetensors", ".pt", ".pth", ".csv", ".json", ".txt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="*",
        metavar="FILE",
        help=".npz, .safetensors or .npy files of q, k, v and options (default: 1 x 1 x 4096 x 64)",
    )
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="NAME",
        help="leave out this array, or all that a pattern with * fits; it repeats",
    )
    add("-o", "--output", metavar="OUT.npy", help="write the result here")
    add("--check", action="store_true", help="compare with float64; exit 1 if it is too far")
    add("--causal", action="store_true", default=None, help="hide the keys after each query")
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
    add("--layout", choices=("bhsd", "bshd"), help="the axes (default: bhsd)")
    add_backend(parser)
    add_threads(parser)


def execute(options: argparse.Namespace) -> int:
    # Settled first, since loading PyTorch could lower it.
    anyattn.set_num_threads(options.threads or anyattn.get_num_threads())
    flags, backend = _flags(options), backend_name(options.backend)
    if options.output is not None:
        _check_output(options.output, options.inputs)
    if options.ignore and not options.inputs:
        raise InputError("--ignore needs a file")
    saved = read_call(options.inputs, options.ignore, flags) if options.inputs else _built_in(flags)
    q, k, v, keywords, rows = saved
    keywords = {**keywords, "backend": backend}
    workload = Workload(q, k, v, keywords)

    call = workload.call()
    start = time.perf_counter()
    with naming(*options.inputs):
        result = call()
    first_seconds = time.perf_counter() - start
    rows["result"] = described(result)
    # Before anything is printed, so that a closed pipe cannot lose the file.
    if options.output is not None:
        written = write_npy(options.output, result)
        widened = "" if written == result.dtype else f" as {written} (.npy has no {result.dtype})"
        rows["result"] += f", written to {options.output}{widened}"
    print_rows(rows)
    is_dense = workload.function is anyattn.attention
    if is_dense:
        print(anyattn.explain(q, k, v, **keywords))

    seconds = time_turn(call)
    speed = format_seconds(seconds)
    if is_dense:
        flops, _ = workload.flops_and_bytes()
        speed += f", {flops / seconds / 1e9:.1f} GFLOP/s"
    first = f"{format_seconds(first_seconds)}, with compiling or loading the kernel"
    print_rows({"first call": first, "time": speed})
    if not options.check:
        return 0
    return 0 if _check(result, exact_result(workload)) else 1


def _flags(options: argparse.Namespace) -> dict[str, Any]:
    """Those that were given. Checked here, so that any later complaint is about the files."""
    if options.q_offset is not None:
        whole_number("--q-offset", options.q_offset, -MAX_OFFSET, MAX_OFFSET)
    names = ("causal", "window", "q_offset", "scale", "layout")
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _check_output(path: str, inputs: list[str]) -> None:
    for source in inputs or [""]:
        check_writable(path, source)
    if path.lower().endswith(_OTHER_FORMATS):
        raise InputError(f"cannot write {path}: the result is a .npy file; name it so")


def _built_in(flags: dict[str, Any]) -> SavedCall:
    built_in = make_workload(parse_problem(_BUILT_IN))
    q, k, v = built_in.q, built_in.k, built_in.v
    if flags.get("layout") == "bshd":
        q, k, v = (array.swapaxes(1, 2) for array in (q, k, v))
    return SavedCall(q, k, v, flags, {"q, k, v": f"{described(q)}, built in, unit normal"})


def _check(result: NDArray[Any], exact: NDArray[Any]) -> bool:
    error, bound = relative_error(result, exact), error_bound(result.dtype, exact)
    verdict = (
        f"ok (bound {bound:.1e})"
        if error <= bound
        else f"FAILED (bound {bound:.1e}, which is set for unit normal inputs)"
    )
    print_rows({"error": f"{error:.1e} against float64: {verdict}"})
    return error <= bound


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
