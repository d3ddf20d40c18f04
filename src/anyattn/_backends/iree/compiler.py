"""Runs IREE's compiler as a process of its own, which can be ended and whose crash is not ours."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from anyattn._core.errors import UnsupportedError

TIME_LIMIT = 300.0
INSTALL = "`pip install 'anyattn[iree]'`"


class Compiled(NamedTuple):
    output: bytes
    warnings: str
    listings: dict[str, str]
    """The kernels' text by file suffix, such as ".rocmasm"."""


class CompileError(UnsupportedError):
    def __init__(self, reason: str, diagnostics: str, source: str) -> None:
        super().__init__(reason)
        self.diagnostics, self.source = diagnostics, source

    def kept_in(self, path: object) -> UnsupportedError:
        return UnsupportedError(f"{self}; the diagnostics are in {path}")

    def kept_in_a_temporary_file(self) -> UnsupportedError:
        descriptor, path = tempfile.mkstemp(prefix="anyattn-iree-", suffix=".txt")
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(f"{self.diagnostics}\n{self.source}")
        return self.kept_in(path)


def is_installed(part: str) -> bool:
    return bool(find_spec("iree") and find_spec(f"iree.{part}"))


def compile_source(
    source: str, flags: Sequence[str], *, time_limit: float = TIME_LIMIT, listings: bool = False
) -> Compiled:
    with tempfile.TemporaryDirectory(prefix="anyattn-iree-") as folder:
        Path(folder, "module.mlir").write_text(source, encoding="utf-8")
        arguments = ["module.mlir", "-o", "output", *flags]
        if listings:
            arguments += [
                f"--iree-hal-dump-executable-{kind}-to=listings"
                for kind in ("intermediates", "binaries")
            ]
        status = _run([_executable(), *arguments], folder, time_limit)
        log = Path(folder, "log").read_text(encoding="utf-8", errors="replace")
        if status != 0:
            diagnostics = f"{shlex.join(['iree-compile', *arguments])}\n\n{log}"
            raise CompileError(_reason(status, log, time_limit), diagnostics, source)
        texts: dict[str, str] = {}
        for path in sorted(Path(folder).glob("listings/*")):
            if path.suffix in (".rocmasm", ".ptx", ".s"):
                texts[path.suffix] = texts.get(path.suffix, "") + path.read_text(encoding="utf-8")
        return Compiled(Path(folder, "output").read_bytes(), log, texts)


def _executable() -> str:
    """The native program: ending the Python wrapper of the same name would leave this running."""
    if not is_installed("compiler"):
        raise UnsupportedError(f"IREE's compiler is not installed; run {INSTALL}")
    from iree.compiler.tools.binaries import find_tool

    return str(find_tool("iree-compile"))


def _run(command: list[str], folder: str, time_limit: float) -> int | None:
    """The exit status, or None after a time-out. Nothing that the command started outlives this."""
    with open(Path(folder, "log"), "wb") as log:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | {"TMPDIR": folder},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        return process.wait(time_limit)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.returncode is None:
            with suppress(AttributeError, ProcessLookupError):  # Windows has no process groups.
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()


def _reason(status: int | None, log: str, time_limit: float) -> str:
    if status is None:
        return f"IREE's compiler was ended after {time_limit:g} s"
    errors = [line.partition("error: ")[2] for line in log.splitlines() if "error: " in line]
    cause = errors[0][:160].rstrip() if errors else f"exit status {status}"
    return f"IREE's compiler failed ({cause})"
