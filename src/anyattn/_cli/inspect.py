"""`anyattn inspect`."""

from __future__ import annotations

import argparse
import json

from anyattn._backends.protocol import KernelReport, Tiles
from anyattn._cli.common import add_backend, add_options, add_problem, add_tiles, flags_for
from anyattn._core.checks import shown
from anyattn._core.errors import InputError
from anyattn.workbench import inspect

HELP = "show a kernel's plan, code and resources"

JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_problem(parser)
    add_backend(parser)
    add("--target", metavar="T", help="such as avx512, aarch64, sm_90, gfx942 or baseline")
    add_options(add)
    add("--backward", action="store_true", help="the kernel of the gradients")
    add_tiles(parser)
    add("--json", action="store_true", help="print the report and its listings as JSON")
    add("--listing", metavar="NAME", help="print only this listing, such as assembly or wgsl")


def execute(options: argparse.Namespace) -> int:
    if options.json and options.listing is not None:
        raise InputError("give --json or --listing, not both; the JSON holds every listing")
    report = inspect(**flags_for(inspect, options), tiles=Tiles(options.block_q, options.block_kv))
    if options.json:
        print(json.dumps({"version": JSON_VERSION, **vars(report)}, indent=2))
    elif options.listing is not None:
        print(_listing(report, options.listing).rstrip("\n"))
    else:
        print(report)
    return 0


def _listing(report: KernelReport, name: str) -> str:
    if name not in report.code:
        raise InputError(f"this kernel's listings are {', '.join(report.code)}; got {shown(name)}")
    return report.code[name]
