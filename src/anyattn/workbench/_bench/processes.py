"""The groups that need fresh processes: compiling, loading a kernel, peak memory, and a ring."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from anyattn.workbench._bench.report import table
from anyattn.workbench._bench.suites import COMPILE, RING, STARTUP
from anyattn.workbench._bench.timing import format_rounds, format_seconds

LONG_TOKENS = 40_960
RANKS = 2
RING_TOKENS = 16_384

_MOST_ROUNDS = 3
_POLL_SECONDS = 0.05


class ProbeError(RuntimeError):
    """A fresh process failed."""


def fresh_group_text(group: str, threads: int, rounds: int) -> str:
    measure = {STARTUP: _startup, COMPILE: _new_variants, RING: _ring}[group]
    with tempfile.TemporaryDirectory(prefix="anyattn-bench-") as folder:
        return measure(Path(folder), threads, rounds)


def _startup(folder: Path, threads: int, rounds: int) -> str:
    caches = [folder / str(index) for index in range(min(rounds, _MOST_ROUNDS))]
    times = [[_probe(cache, threads, "first-call") for _ in range(2)] for cache in caches]
    rows = _medians(["first call, compiling", "first call, kernel cached"], times)
    size = _probe(caches[0], threads, "memory", str(LONG_TOKENS))
    memory = "skipped: this system does not report peak memory"
    memory = memory if size is None else f"{size / 1e6:.1f} MB, output included"
    rows.append([f"extra memory, causal, {LONG_TOKENS:,} tokens", memory])
    return table([STARTUP, ""], rows, "<<")


def _new_variants(folder: Path, threads: int, rounds: int) -> str:
    caches = [folder / str(index) for index in range(min(rounds, _MOST_ROUNDS))]
    times = [_probe(cache, threads, "new-variants") for cache in caches]
    rows = _medians(["new variant, as the first call", "another, in the same process"], times)
    return table([COMPILE, ""], rows, "<<")


def _medians(labels: list[str], rounds: list[list[float]]) -> list[list[str]]:
    columns = zip(labels, *rounds, strict=True)
    return [[label, format_seconds(statistics.median(times))] for label, *times in columns]


def _ring(folder: Path, threads: int, rounds: int) -> str:
    """Each rank has one thread, whatever `threads` says."""
    ranks = [["ring_rank", *map(str, (rank, RING_TOKENS, rounds))] for rank in range(RANKS)]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    passes = _run(folder, ranks, GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")
    if "fault" in passes:
        raise ProbeError(passes["fault"])
    rows = []
    for name, (alone, ring) in passes.items():
        ratio = statistics.median(a / b for a, b in zip(alone, ring, strict=True))
        rows.append([name, format_rounds(alone), format_rounds(ring), f"{ratio:.2f}x"])
    headings = [f"ring, causal, {RING_TOKENS:,} tokens", "one rank", "two ranks", "ratio"]
    return table(headings, rows, "<>>>")


def _probe(cache: Path, threads: int, *arguments: str) -> Any:
    settings = {"ANYATTN_CACHE_DIR": str(cache), "ANYATTN_NUM_THREADS": str(threads)}
    return _run(cache.parent, [["probe", *arguments]], **settings)


def _run(folder: Path, commands: list[list[str]], **environment: str) -> Any:
    """Runs these modules together, and gives what the first one leaves in `result.json`.

    As soon as one has failed, the others are ended.
    """
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile()) for _ in commands]
        processes = []
        for (module, *arguments), log in zip(commands, logs, strict=True):
            process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.{module}", *arguments],
                env=os.environ | environment,
                # `-m` searches the working folder first, where a user's files could shadow modules.
                cwd=folder,
                stdout=log,
                stderr=log,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        while (statuses := [it.poll() for it in processes]) != [0] * len(processes):
            for status, log in zip(statuses, logs, strict=True):
                if status:
                    log.seek(0)
                    last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise ProbeError(last_line or f"exit status {status}")
            time.sleep(_POLL_SECONDS)
    return json.loads((folder / "result.json").read_text())
