"""`anyattn export`."""

from __future__ import annotations

import argparse

from anyattn._cli import export_c, export_mlir

HELP = "write a kernel for use in another stack"

_FORMATS = {"mlir": export_mlir, "c": export_c}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = parser.add_subparsers(dest="format", required=True)
    for name, module in _FORMATS.items():
        module.add_arguments(formats.add_parser(name, help=module.HELP, description=module.HELP))


def execute(options: argparse.Namespace) -> int:
    status: int = _FORMATS[options.format].execute(options)
    return status
