"""`anyattn tune`."""

from __future__ import annotations

import argparse

from anyattn.errors import UnsupportedError

HELP = "search for faster tiles, and keep them for later calls"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none yet."""


def execute(options: argparse.Namespace) -> int:
    raise UnsupportedError("this release has no `anyattn tune`")
