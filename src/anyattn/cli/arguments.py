"""What the commands' parsers share."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

import anyattn
from anyattn.errors import InputError
from anyattn.problem.options import shown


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


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=count,
        metavar="N",
        help="threads to use (default: as `anyattn info` says)",
    )


def fix_threads(options: argparse.Namespace) -> int:
    """Settles the number of threads, which loading PyTorch could otherwise lower."""
    anyattn.set_num_threads(options.threads or anyattn.get_num_threads())
    return anyattn.get_num_threads()
