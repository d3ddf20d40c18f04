"""`anyattn export c`."""

from __future__ import annotations

import argparse

from anyattn.errors import UnsupportedError

HELP = "write a CPU kernel as an object file with a C header"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none yet."""


def execute(options: argparse.Namespace) -> int:
    raise UnsupportedError("this release has no `anyattn export c`")
