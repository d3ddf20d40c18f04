"""Runs in a fresh process, and leaves one measurement in `result.json`."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anyattn
from anyattn import masks
from anyattn.workbench._bench.oracle import Check
from anyattn.workbench._bench.timing import time_once
from anyattn.workbench._bench.workload import Runnable, Workload

_HEAD_SIZE = 64
_SHORT_TOKENS = 256


def first_call_seconds() -> float:
    """The whole of a small first call, whose arithmetic takes well under a millisecond."""
    return time_once(partial(anyattn.attention, *_inputs(_SHORT_TOKENS), causal=True))


def new_variant_seconds() -> list[float]:
    """Two small calls, each with score and mask functions that no kernel has been built for."""
    by_distance = anyattn.table(np.linspace(0, -2, _SHORT_TOKENS, dtype=np.float32))
    in_document = masks.documents(np.arange(_SHORT_TOKENS) // 50)
    variants = [
        (lambda score, b, h, i, j: 20 * np.tanh(score / 20), masks.causal() & in_document),
        (
            lambda score, b, h, i, j: score + by_distance[abs(i - j)],
            masks.neighbourhood((16, 16), 5),
        ),
    ]
    return [_checked_seconds(score_mod=score, mask_mod=mask) for score, mask in variants]


def _checked_seconds(**options: Any) -> float:
    q, k, v = _inputs(_SHORT_TOKENS)
    workload = Workload(q, k, v, options)
    seconds = time_once(workload.call())
    Check(workload).passed(Runnable(workload.call()))
    return seconds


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


_PROBES: dict[str, Callable[..., object]] = {
    "first-call": first_call_seconds,
    "new-variants": new_variant_seconds,
    "memory": extra_bytes,
}

if __name__ == "__main__":
    Path("result.json").write_text(json.dumps(_PROBES[sys.argv[1]](*map(int, sys.argv[2:]))))
