"""`anyattn export c`."""

from __future__ import annotations

import argparse

from anyattn._backends.protocol import Tiles
from anyattn._cli.arguments import PROBLEM_HELP, add_problem_options, count
from anyattn._jit.named_targets import TARGET_HELP
from anyattn.workbench._export.c import export_c

HELP = "write a CPU kernel as an object file with a C header"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("problem", metavar="PROBLEM", help=PROBLEM_HELP)
    add("-o", "--output", required=True, metavar="DIR", help="the folder to write to")
    add("--target", metavar="T", help=f"{TARGET_HELP} (default: host)")
    add("--name", help="the start of the files' and the functions' names (default: PROBLEM)")
    add("--block-q", type=count, metavar="N", help="query rows in a block (default: the plan's)")
    add("--block-kv", type=count, metavar="N", help="keys in a block (default: the plan's)")
    add_problem_options(parser)


def execute(options: argparse.Namespace) -> int:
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
    return 0
