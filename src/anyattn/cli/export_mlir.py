"""`anyattn export mlir`."""

from __future__ import annotations

import argparse

from anyattn.errors import UnsupportedError

HELP = "write an IREE module, and compile it for a target"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none yet."""


def execute(options: argparse.Namespace) -> int:
    raise UnsupportedError("this release has no `anyattn export mlir`")
