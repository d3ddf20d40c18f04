"""`anyattn bench`."""

from __future__ import annotations

import argparse

from anyattn._backends.dispatch import BACKENDS
from anyattn._cli.arguments import PROBLEM_HELP, add_problem_options, add_threads, count
from anyattn._core.errors import InputError
from anyattn.workbench._bench.running import DEFAULT_SECONDS, bench
from anyattn.workbench._bench.suites import SUITES

HELP = "measure speed against this machine's limits and other libraries"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Each flag is stored under the name of `bench`'s argument."""
    add = parser.add_argument

    def add_repeatable(flag: str, metavar: str, text: str) -> None:
        add(
            f"--{flag}",
            dest=f"{flag}s",
            action="append",
            default=[],
            metavar=metavar,
            help=f"{text}; repeatable",
        )

    add("problems", nargs="*", metavar="PROBLEM", help=PROBLEM_HELP)
    add("--problems", dest="problems_file", metavar="FILE.csv", help="a file of problems")
    add(
        "--suite",
        choices=[*SUITES, "gpu"],
        metavar="NAME",
        help=f"{', '.join(SUITES)} or gpu (default: models, if there is no PROBLEM)",
    )
    add_repeatable("group", "G", "only this group of the suite")
    add_repeatable("case", "NAME", "only this case of the suite")
    add_repeatable("dtype", "T", "run every problem in this dtype")
    add("--backend", metavar="B", help=f"{', '.join(BACKENDS)} (default: cpu)")
    add("--peers", action="store_true", help="also time the other libraries installed")
    add("--rounds", type=count, metavar="N", help="turns for each (default: 5; sweep: 3)")
    add_threads(parser)
    skip = "skip a problem that would need more"
    add("--max-seconds", type=float, metavar="S", help=f"{skip} (default: {DEFAULT_SECONDS:g})")
    add("--max-gigabytes", type=float, metavar="GB", help=f"{skip} (default: half of the memory)")
    add("--csv", metavar="OUT.csv", help="write a row for each problem as it finishes")
    add("--tag", default="", help="the CSV's tag column (default: each problem's group)")
    add_problem_options(parser)


def execute(options: argparse.Namespace) -> int:
    if options.tag and options.csv is None:
        raise InputError("--tag goes into the file of --csv, and none is given")
    return 0 if bench(**vars(options), verbose=True).ok else 1
