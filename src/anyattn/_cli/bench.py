"""`anyattn bench`."""

from __future__ import annotations

import argparse

from anyattn._cli.common import add_choice, count
from anyattn._core.errors import InputError
from anyattn.workbench import bench

HELP = "time problems, or the models suite, beside this machine's limits and other libraries"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Each flag is stored under the name of `bench`'s argument."""
    add = parser.add_argument
    add_choice(parser)
    add("--peers", action="store_true", help="also time the other libraries installed")
    add("--rounds", type=count, metavar="N", help="turns for each (default: 5, or the suite's own)")
    add("--csv", metavar="OUT.csv", help="write a row for each problem as it finishes")
    add("--tag", default="", help="the CSV's tag column (default: each problem's group)")


def execute(options: argparse.Namespace) -> int:
    if options.tag and options.csv is None:
        raise InputError("--tag goes into the file of --csv, and none is given")
    return 0 if bench(**vars(options), verbose=True).ok else 1
