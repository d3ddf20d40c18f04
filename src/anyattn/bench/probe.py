"""Runs in a fresh process for `startup`, and prints one measurement as JSON."""

from __future__ import annotations

import json
import re
import sys
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import anyattn

_HEAD_SIZE = 64
_SHORT_TOKENS = 256


def first_call_seconds() -> float:
    """The whole of a small first call, whose arithmetic takes well under a millisecond."""
    q, k, v = _inputs(_SHORT_TOKENS)
    start = time.perf_counter()
    anyattn.attention(q, k, v, causal=True)
    return time.perf_counter() - start


def extra_bytes(tokens: int) -> int | None:
    """How far a causal call lifts the peak above the memory in use before it."""
    # Loads the compiler and the kernel, whose memory does not grow with the length.
    first_call_seconds()
    q, k, v = _inputs(tokens)
    before = _memory()
    if before is None:
        return None
    anyattn.attention(q, k, v, causal=True)
    after = _memory()
    return after and after[1] - before[0]


def _inputs(tokens: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((3, 1, 1, tokens, _HEAD_SIZE), np.float32)


def _memory() -> tuple[int, int] | None:
    """The resident bytes now and at their peak."""
    if sys.platform == "darwin":
        import resource

        # Only the peak is reported; right after the inputs are made, it is also the present.
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak, peak
    # Linux's getrusage would not do: its peak includes the parent's, from before `exec`.
    try:
        status = Path("/proc/self/status").read_text()
    except OSError:
        return None
    sizes = dict(re.findall(r"^(VmRSS|VmHWM):\s*(\d+) kB", status, re.MULTILINE))
    return (int(sizes["VmRSS"]) * 1024, int(sizes["VmHWM"]) * 1024) if len(sizes) == 2 else None


if __name__ == "__main__":
    wanted = sys.argv[1]
    print(json.dumps(extra_bytes(int(sys.argv[2])) if wanted == "memory" else first_call_seconds()))
