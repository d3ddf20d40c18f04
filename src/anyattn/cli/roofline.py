"""`anyattn roofline`."""

from __future__ import annotations

import argparse

from anyattn.errors import UnsupportedError

HELP = "plot benchmark results against the machine's ceilings"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none yet."""


def execute(options: argparse.Namespace) -> int:
    raise UnsupportedError("this release has no `anyattn roofline`")
