"""`anyattn export`."""

from __future__ import annotations

import argparse
from dataclasses import fields

from anyattn._backends.iree.compiler import TIME_LIMIT
from anyattn._backends.iree.signature import LAYOUTS
from anyattn._backends.iree.targets import TARGET_HELP as IREE_TARGETS
from anyattn._backends.protocol import Tiles
from anyattn._backends.webgpu.targets import NAMED as WEBGPU_TARGETS
from anyattn._cli.common import (
    add_options,
    add_problem,
    add_problems,
    add_tiles,
    count,
    flags_for,
    print_rows,
)
from anyattn._core.errors import InputError
from anyattn._jit.named_targets import TARGET_HELP
from anyattn.workbench import (
    TuningSpec,
    export_c,
    export_cuda,
    export_mlir,
    export_mlir_batch,
    export_wgsl,
)

HELP = "write a kernel for use in another stack"

_NAME_HELP = "the start of the files' and the functions' names (default: PROBLEM)"
_OF_A_LIST = ("problems_file", "columns", "suite", "groups", "cases", "dtypes")
_COUNTS = {
    "--block-q": "query rows of a workgroup",
    "--block-v": "columns of V of a workgroup",
    "--block-kv": "keys in one step of the reduction",
    "--warps-m": "warps along the rows",
    "--warps-n": "warps along the columns",
    "--waves-per-eu": "the occupancy to keep registers for, on AMD GPUs",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = parser.add_subparsers(dest="format", required=True)
    for name, text, add_own, export in (
        ("mlir", "write an IREE module, and compile it", _add_mlir_arguments, export_mlir),
        ("c", "write a CPU kernel as an object file with a C header", _add_c_arguments, export_c),
        ("cuda", "write a GPU kernel with a C launcher", _add_cuda_arguments, export_cuda),
        ("wgsl", "write a WebGPU shader and its launch", _add_wgsl_arguments, export_wgsl),
    ):
        own = formats.add_parser(name, help=text, description=text)
        (add_problems if name == "mlir" else add_problem)(own)
        own.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder to write")
        add_own(own)
        own.set_defaults(export=export)


def execute(options: argparse.Namespace) -> int:
    if options.export is export_mlir:
        return _export_mlir(options)
    named = flags_for(options.export, options)
    tiles = Tiles(options.block_q, options.block_kv)
    print(*options.export(directory=options.output, tiles=tiles, **named), sep="\n")
    return 0


def _add_mlir_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", metavar="T", help=f"tune and compile for {IREE_TARGETS}")
    add("--no-compile", action="store_true", help="tune for the target, but write only the MLIR")
    add("--timeout", type=float, default=TIME_LIMIT, metavar="SECONDS",
        help=f"end the compiler after this long (default: {TIME_LIMIT:g})")  # fmt: skip

    add = parser.add_argument_group("the module's arguments").add_argument
    add("--layout", choices=LAYOUTS, default=LAYOUTS[0], help="bmk joins the batch and the heads")
    add_options(add, "mask", "mask_axes", "scale", "qkv_scales")
    add("--runtime-scale", action="store_true", help="take the scale")
    add("--dynamic", action="store_true", help="take any batch and any number of key heads")

    add = parser.add_argument_group(
        "tuning (default: chosen for the problem and target)"
    ).add_argument
    for name, meaning in _COUNTS.items():
        add(name, type=count, metavar="N", help=meaning)
    add("--intrinsic", metavar="NAME", help="the matrix instruction, such as MFMA_F32_32x32x8_F16")
    add("--flush-denormals", action=argparse.BooleanOptionalAction, help="in float32, on GPUs")
    add("--no-tuning", action="store_true", help="leave every choice to IREE")


def _export_mlir(options: argparse.Namespace) -> int:
    tuning = TuningSpec(**{it.name: getattr(options, it.name) for it in fields(TuningSpec)})
    if options.no_tuning and tuning.given():
        raise InputError(f"--no-tuning cannot go with --{min(tuning.given()).replace('_', '-')}")
    shared = flags_for(export_mlir, options)
    shared |= {"tuning": None if options.no_tuning else tuning, "compile": not options.no_compile}
    lists = {name: getattr(options, name) for name in _OF_A_LIST}
    if len(options.problems) != 1 or any(value not in (None, []) for value in lists.values()):
        batch = export_mlir_batch(options.problems, options.output, verbose=True, **lists, **shared)
        return 0 if batch.ok else 1
    written = export_mlir(options.problems[0], options.output, **shared)
    for path in written.files:
        print_rows({"wrote": path})
    print_rows(written.tuning.given() if written.tuning else {"tuning": "left to IREE"})
    if report := written.report:
        lds = report.shared_bytes and f"{report.shared_bytes} bytes"
        rows = {"registers": report.registers, "spills": report.spills, "shared (LDS)": lds}
        print_rows({name: value for name, value in rows.items() if value is not None})
    return 0


def _add_c_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", metavar="T", help=f"{TARGET_HELP} (default: host)")
    add("--name", help=_NAME_HELP)
    add_options(add, "mask", "page_size")
    add_tiles(parser)


def _add_cuda_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", required=True, metavar="T", help="an NVIDIA GPU, such as sm_80 or sm_90")
    add("--name", help=_NAME_HELP)
    add_options(add, "mask")
    add_tiles(parser)


def _add_wgsl_arguments(parser: argparse.ArgumentParser) -> None:
    text = f"the adapter's limits and features: {', '.join(WEBGPU_TARGETS)} (default: baseline)"
    parser.add_argument("--target", metavar="T", help=text)
    add_options(parser.add_argument, "mask", "mask_axes", "scale")
    add_tiles(parser)
