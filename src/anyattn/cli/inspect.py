"""`anyattn inspect`."""

from __future__ import annotations

import argparse

from anyattn.errors import UnsupportedError

HELP = "show a kernel's plan, code and resources"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none yet."""


def execute(options: argparse.Namespace) -> int:
    raise UnsupportedError("this release has no `anyattn inspect`")
