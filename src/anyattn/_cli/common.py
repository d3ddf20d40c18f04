"""What the commands share: flags, and labelled rows."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any, NoReturn

from anyattn._backends.dispatch import BACKENDS, backend_name
from anyattn._backends.iree.signature import MASK_AXES, MASK_ELEMENTS
from anyattn._core.checks import shown
from anyattn._core.errors import InputError
from anyattn.workbench._bench.budget import DEFAULT_SECONDS
from anyattn.workbench._bench.suites import SUITES

_PROBLEM_HELP = (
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


_OPTIONS: dict[str, dict[str, Any]] = {
    "mask": {"choices": MASK_ELEMENTS, "help": "take a mask: true keeps, or floats to add"},
    "mask_axes": {"choices": MASK_AXES, "help": "of batch, heads, queries and keys (default: qk)"},
    "scale": {
        "type": float,
        "metavar": "S",
        "help": "fix the scale (default: head size ** -0.5)",
    },
    "qkv_scales": {"action": "store_true", "help": "take one scale each for q, k and v"},
    "page_size": {"type": count, "metavar": "N", "help": "read K and V from pages of N tokens"},
}


def add_problem(parser: argparse.ArgumentParser, several: bool = False) -> None:
    if several:
        parser.add_argument("problems", nargs="*", metavar="PROBLEM", help=_PROBLEM_HELP)
    else:
        parser.add_argument("problem", metavar="PROBLEM", help=_PROBLEM_HELP)
    add = parser.add_argument_group("options of each PROBLEM").add_argument
    add("--causal", action="store_true", help="hide the keys after each query")
    add("--heads", type=count, metavar="H", help="query heads (default: the whole first size)")
    add("--kv-heads", type=count, metavar="H", help="key/value heads (default: as --heads)")


def add_options(add: Callable[..., object], *names: str) -> None:
    """These of the options that `inspect` and the exports share, or else all of them."""
    for name in names or _OPTIONS:
        add(f"--{name.replace('_', '-')}", **_OPTIONS[name])


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=count,
        metavar="N",
        help="threads to use (default: as `anyattn info` says)",
    )


def add_backend(parser: argparse.ArgumentParser) -> None:
    text = f"{', '.join(BACKENDS)} (default: {backend_name(None)})"
    parser.add_argument("--backend", metavar="B", help=text)


def add_tiles(parser: argparse.ArgumentParser) -> None:
    for flag, text in (("--block-q", "query rows"), ("--block-kv", "keys")):
        text += " in a block (default: the plan's)"
        parser.add_argument(flag, type=count, metavar="N", help=text)


class _SetColumn(argparse.Action):
    def __call__(self, parser: Any, options: Any, text: Any, flag: str | None = None) -> None:
        heading, equals, value = text.partition("=")
        if not equals:
            raise argparse.ArgumentError(self, f"must be COLUMN=VALUE, got {shown(text)}")
        options.columns = (options.columns or {}) | {heading: value}


def add_problems(parser: argparse.ArgumentParser) -> None:
    """The flags that choose several problems, each stored under the name of its argument."""
    add = parser.add_argument
    add_problem(parser, several=True)
    add("--problems", dest="problems_file", metavar="FILE.csv", help="a file of problems")
    text = "supply or override a column of that file, such as head_size=128; it repeats"
    add("--set", dest="columns", action=_SetColumn, metavar="COLUMN=VALUE", help=text)
    add("--suite", metavar="NAME", help=", ".join(SUITES))
    for flag, text in {
        "group": "only this group of the suite; it repeats",
        "case": "only this case of the suite; it repeats",
        "dtype": "take every problem in this dtype; it repeats",
    }.items():
        add(f"--{flag}", dest=f"{flag}s", action="append", default=[], metavar="NAME", help=text)


def add_choice(parser: argparse.ArgumentParser) -> None:
    """The flags of both `bench` and `tune`, each stored under the name of their argument."""
    add = parser.add_argument
    add_problems(parser)
    add_backend(parser)
    add("--target", metavar="T", help="with IREE, time the modules for this target on its device")
    add_threads(parser)
    text = f"the time for each problem (default: {DEFAULT_SECONDS:g})"
    add("--max-seconds", type=float, metavar="S", help=text)
    text = "skip a problem that would need more (default: half of the memory)"
    add("--max-gigabytes", type=float, metavar="GB", help=text)


def flags_for(function: Callable[..., object], options: argparse.Namespace) -> dict[str, Any]:
    """Those that are stored under the name of one of the function's arguments."""
    taken = signature(function).parameters
    return {name: it for name, it in vars(options).items() if name in taken}


def print_rows(rows: Mapping[str, object]) -> None:
    """In the columns that an `Explanation` prints in."""
    for label, value in rows.items():
        print(f"{label:<15} {value}")
