"""What the commands' parsers share."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

from anyattn._core.checks import shown
from anyattn._core.errors import InputError

PROBLEM_HELP = (
    "a name such as attention_20x4096x64x64x4096xf16: batch times heads, queries, "
    "V's head size, Q's head size, keys, dtype"
)


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line. Takes no abbreviations, which a new flag could break."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, got {shown(text)}")
    return int(text)


def add_problem_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("options of each PROBLEM").add_argument
    add("--causal", action="store_true", help="hide the keys after each query")
    add("--heads", type=count, metavar="H", help="query heads (default: the whole first size)")
    add("--kv-heads", type=count, metavar="H", help="key/value heads (default: as --heads)")


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=count,
        metavar="N",
        help="threads to use (default: as `anyattn info` says)",
    )
