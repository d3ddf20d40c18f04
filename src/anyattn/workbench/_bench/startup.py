"""The costs that only a fresh process shows: compiling, loading a kernel, and peak memory."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
from typing import Any, NamedTuple

LONG_TOKENS = 40_960

_MOST_ROUNDS = 3


class ProbeError(RuntimeError):
    """The fresh process failed."""


class Startup(NamedTuple):
    compiling_seconds: float
    cached_seconds: float
    tokens: int
    extra_bytes: int | None
    """None where the system does not report peak memory."""


class NewVariant(NamedTuple):
    first_seconds: float
    """Includes what any first call does, such as loading LLVM."""
    next_seconds: float


def measure_new_variant(threads: int, rounds: int) -> NewVariant:
    with tempfile.TemporaryDirectory(prefix="anyattn-bench-") as folder:
        times = [
            _probe(os.path.join(folder, str(index)), threads, "new-variants")
            for index in range(min(rounds, _MOST_ROUNDS))
        ]
    return NewVariant(*map(statistics.median, zip(*times, strict=True)))


def measure_startup(threads: int, rounds: int) -> Startup:
    compiling, cached = [], []
    with tempfile.TemporaryDirectory(prefix="anyattn-bench-") as folder:
        for index in range(min(rounds, _MOST_ROUNDS)):
            cache = os.path.join(folder, str(index))
            compiling.append(_probe(cache, threads, "first-call"))
            cached.append(_probe(cache, threads, "first-call"))
        extra = _probe(cache, threads, "memory", str(LONG_TOKENS))
    return Startup(statistics.median(compiling), statistics.median(cached), LONG_TOKENS, extra)


def _probe(cache: str, threads: int, *arguments: str) -> Any:
    process = subprocess.run(
        [sys.executable, "-m", "anyattn.workbench._bench.probe", *arguments],
        env={**os.environ, "ANYATTN_CACHE_DIR": cache, "ANYATTN_NUM_THREADS": str(threads)},
        # `-m` searches the working folder first, where a user's files could shadow modules.
        cwd=os.path.dirname(cache),
        capture_output=True,
        text=True,
        errors="replace",
    )
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        raise ProbeError(last_line or f"exit status {process.returncode}")
    return json.loads(process.stdout.splitlines()[-1])
