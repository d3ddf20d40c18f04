"""Starts two ranks on this machine, which time ring attention against one of them alone."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from anyattn.workbench._bench.startup import ProbeError
from anyattn.workbench._bench.timing import Timing

RANKS = 2
TOKENS = 16_384

_POLL_SECONDS = 0.2


class RingTimings(NamedTuple):
    tokens: int
    passes: dict[str, tuple[Timing, Timing]]
    """One rank's and the ring's, by the name of what was timed."""


def measure_ring(rounds: int) -> RingTimings:
    with tempfile.TemporaryDirectory(prefix="anyattn-bench-") as name:
        folder = Path(name)
        with contextlib.ExitStack() as stack:
            ranks = []
            for rank in range(RANKS):
                ranks.append(_start(folder, rank, rounds))
                stack.callback(ranks[-1].wait)
                stack.callback(ranks[-1].kill)
            _wait(folder, ranks)
        result = json.loads((folder / "result.json").read_text())
    if "fault" in result:
        raise ProbeError(result["fault"])
    passes = {name: (Timing.of(alone), Timing.of(ring)) for name, (alone, ring) in result.items()}
    return RingTimings(TOKENS, passes)


def _start(folder: Path, rank: int, rounds: int) -> subprocess.Popen[bytes]:
    loopback = "lo" if sys.platform == "linux" else "lo0"
    with open(folder / f"{rank}.log", "wb") as log:
        return subprocess.Popen(
            [
                sys.executable,
                "-m",
                "anyattn.workbench._bench.ring_rank",
                *map(str, (rank, TOKENS, rounds)),
            ],
            env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
            cwd=folder,
            stdout=log,
            stderr=log,
        )


def _wait(folder: Path, ranks: list[subprocess.Popen[bytes]]) -> None:
    """Returns when all have finished, and raises as soon as one has failed."""
    while (statuses := [process.poll() for process in ranks]) != [0] * len(ranks):
        for rank, status in enumerate(statuses):
            if status:
                log = (folder / f"{rank}.log").read_text(errors="replace")
                last_line = log.strip().rpartition("\n")[2]
                raise ProbeError(last_line or f"rank {rank} has exit status {status}")
        time.sleep(_POLL_SECONDS)
