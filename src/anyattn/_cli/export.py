"""`anyattn export`."""

from __future__ import annotations

import argparse
from dataclasses import fields

from anyattn._backends.iree.compiler import TIME_LIMIT
from anyattn._backends.iree.module import MASK_AXES, MASK_ELEMENTS
from anyattn._backends.iree.targets import TARGET_HELP as IREE_TARGETS
from anyattn._backends.protocol import Tiles
from anyattn._cli.common import add_problem, add_tiles, count, print_rows
from anyattn._core.errors import InputError
from anyattn._jit.named_targets import TARGET_HELP
from anyattn.workbench import TuningSpec, export_c, export_mlir

HELP = "write a kernel for use in another stack"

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
        ("mlir", "write an IREE module, and compile it", _add_mlir_arguments, _export_mlir),
        ("c", "write a CPU kernel as an object file with a C header", _add_c_arguments, _export_c),
    ):
        own = formats.add_parser(name, help=text, description=text)
        add_problem(own)
        own.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder to write")
        add_own(own)
        own.set_defaults(export=export)


def execute(options: argparse.Namespace) -> int:
    options.export(options)
    return 0


def _add_mlir_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", metavar="T", help=f"tune and compile for {IREE_TARGETS}")
    add("--no-compile", action="store_true", help="tune for the target, but write only the MLIR")
    add("--timeout", type=float, default=TIME_LIMIT, metavar="SECONDS",
        help=f"end the compiler after this long (default: {TIME_LIMIT:g})")  # fmt: skip

    add = parser.add_argument_group("the module's arguments").add_argument
    add("--mask", choices=MASK_ELEMENTS, help="take a mask: true keeps, or float32 to add")
    add("--mask-axes", choices=MASK_AXES, help="of batch, heads, queries and keys (default: qk)")
    add("--scale", type=float, metavar="S", help="a fixed scale (default: 1 / sqrt(head size))")
    add("--runtime-scale", action="store_true", help="take the scale")
    add("--qkv-scales", action="store_true", help="take one scale each for q, k and v")
    add("--dynamic", action="store_true", help="take any batch and any number of key heads")

    add = parser.add_argument_group(
        "tuning (default: chosen for the problem and target)"
    ).add_argument
    for name, meaning in _COUNTS.items():
        add(name, type=count, metavar="N", help=meaning)
    add("--intrinsic", metavar="NAME", help="the matrix instruction, such as MFMA_F32_32x32x8_F16")
    add("--flush-denormals", action=argparse.BooleanOptionalAction, help="in float32, on GPUs")
    add("--no-tuning", action="store_true", help="leave every choice to IREE")


def _export_mlir(options: argparse.Namespace) -> None:
    tuning = TuningSpec(**{it.name: getattr(options, it.name) for it in fields(TuningSpec)})
    if options.no_tuning and tuning.given():
        raise InputError(f"--no-tuning cannot go with --{min(tuning.given()).replace('_', '-')}")
    shared = "target causal heads kv_heads mask mask_axes scale runtime_scale qkv_scales dynamic"
    written = export_mlir(
        options.problem,
        options.output,
        tuning=None if options.no_tuning else tuning,
        compile=not options.no_compile,
        timeout=options.timeout,
        **{name: getattr(options, name) for name in shared.split()},
    )
    for path in written.files:
        print_rows({"wrote": path})
    print_rows(written.tuning.given() if written.tuning else {"tuning": "left to IREE"})
    if report := written.report:
        lds = report.shared_bytes and f"{report.shared_bytes} bytes"
        rows = {"registers": report.registers, "spills": report.spills, "shared (LDS)": lds}
        print_rows({name: value for name, value in rows.items() if value is not None})


def _add_c_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", metavar="T", help=f"{TARGET_HELP} (default: host)")
    add("--name", help="the start of the files' and the functions' names (default: PROBLEM)")
    add_tiles(parser)


def _export_c(options: argparse.Namespace) -> None:
    files = export_c(
        options.problem,
        options.output,
        target=options.target,
        name=options.name,
        causal=options.causal,
        heads=options.heads,
        kv_heads=options.kv_heads,
        tiles=Tiles(options.block_q, options.block_kv),
    )
    print(*files, sep="\n")
