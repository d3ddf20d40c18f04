"""The `anyattn` command. Its flags are public; these modules are not."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence

import anyattn
from anyattn._cli import bench, export, info, inspect, roofline, run, tune
from anyattn._cli.common import Parser
from anyattn._core.errors import InputError, UnsupportedError

_COMMANDS = {
    "run": run,
    "info": info,
    "bench": bench,
    "roofline": roofline,
    "tune": tune,
    "inspect": inspect,
    "export": export,
}

_BAD_INPUT = 2
# What a shell reports for a process ended by SIGINT and SIGPIPE.
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Rows appear in a pipe as they are measured, and no file name is unprintable.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        return _dispatch(sys.argv[1:] if arguments is None else arguments)
    except (InputError, UnsupportedError) as error:
        return _complain(str(error))
    except MemoryError:
        return _complain("there is not enough memory for a problem of this size")
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return _PIPE_CLOSED
    except OSError as error:
        _discard_output()
        return _complain(str(error))


def _dispatch(arguments: Sequence[str]) -> int:
    parser = Parser(prog="anyattn", description="Exact, fused attention.")
    parser.add_argument("--version", action="version", version=f"anyattn {anyattn.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.HELP, description=module.HELP))
    try:
        if not arguments or arguments[0] not in _COMMANDS:
            parser.parse_args(arguments)
            parser.error(f"give a command: {', '.join(_COMMANDS)}")
        command = commands.choices[arguments[0]]
        # Asked directly, since only so can flags stand between a command's other arguments.
        parse = command.parse_args if arguments[0] == "export" else command.parse_intermixed_args
        options = parse(arguments[1:])
    except SystemExit:  # After --help or --version.
        sys.stdout.flush()
        return 0
    status: int = _COMMANDS[arguments[0]].execute(options)
    return status


def _complain(message: str) -> int:
    print(f"anyattn: {' '.join(message.splitlines())}", file=sys.stderr)
    return _BAD_INPUT


def _discard_output() -> None:
    """Keeps Python from failing again, aloud, when it flushes standard output at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
