"""`anyattn export mlir`."""

from __future__ import annotations

import argparse
from dataclasses import fields

from anyattn._backends.iree.compiler import TIME_LIMIT
from anyattn._backends.iree.signature import MASK_AXES, MASK_ELEMENTS
from anyattn._backends.iree.targets import TARGET_HELP
from anyattn._cli.arguments import PROBLEM_HELP, add_problem_options, count
from anyattn._core.errors import InputError
from anyattn.workbench._export.mlir import MlirExport, TuningSpec, export_mlir

HELP = "write an IREE module, and compile it for a target"

_COUNTS = {
    "--block-q": "query rows of a workgroup",
    "--block-v": "columns of V of a workgroup",
    "--block-kv": "keys in one step of the reduction",
    "--warps-m": "warps along the rows",
    "--warps-n": "warps along the columns",
    "--waves-per-eu": "the occupancy to keep registers for, on AMD GPUs",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("problem", metavar="PROBLEM", help=PROBLEM_HELP)
    add("-o", "--output", required=True, metavar="DIR", help="the folder to write to")
    add("--target", metavar="T", help=f"tune and compile for {TARGET_HELP}")
    add("--no-compile", action="store_true", help="tune for the target, but write only the MLIR")
    add("--timeout", type=float, default=TIME_LIMIT, metavar="SECONDS",
        help=f"end the compiler after this long (default: {TIME_LIMIT:g})")  # fmt: skip
    add_problem_options(parser)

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


def execute(options: argparse.Namespace) -> int:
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
    for name, value in _rows(written):
        if value is not None:
            print(f"{name:<16}{value}")
    return 0


def _rows(written: MlirExport) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = [("wrote", path) for path in written.files]
    rows += (written.tuning.given() if written.tuning else {"tuning": "left to IREE"}).items()
    if report := written.report:
        rows += [("registers", report.registers), ("spills", report.spills)]
        rows += [("shared (LDS)", report.shared_bytes and f"{report.shared_bytes} bytes")]
    return rows
