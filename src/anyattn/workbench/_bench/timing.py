"""Times calls fairly on a machine that they share."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence

TURN_SECONDS = 0.1
PAUSE_SECONDS = 0.02

_LONGEST_WAIT_SECONDS = 0.5
_SHORTEST_SAMPLE_SECONDS = 5e-4


def time_once(call: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return max(time.perf_counter() - start, 1e-9) / repeats


def time_turn(call: Callable[[], object], share: float = 1.0) -> float:
    """The median time of one call, among those that fit in that share of a turn."""
    wait_until_idle()
    first = time_once(call)
    if first >= TURN_SECONDS * share:
        return first
    # The first call woke the workers and filled the caches, so it is not a sample.
    deadline = time.perf_counter() + TURN_SECONDS * share
    samples = [time_once(call)]
    while time.perf_counter() < deadline:
        samples.append(time_once(call, math.ceil(_SHORTEST_SAMPLE_SECONDS / samples[-1])))
    return statistics.median(samples)


def wait_until_idle() -> None:
    """Pauses until the workers that spin after a library's last call have gone to sleep."""
    deadline = time.perf_counter() + _LONGEST_WAIT_SECONDS
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(PAUSE_SECONDS)
        if time.process_time() - used < PAUSE_SECONDS / 4:
            return


def spread(rounds: Sequence[float]) -> float:
    """Half of the range of the rounds, as a share of their median."""
    return (max(rounds) - min(rounds)) / 2 / statistics.median(rounds)


def format_rounds(rounds: Sequence[float]) -> str:
    return f"{format_seconds(statistics.median(rounds))} {f'~{spread(rounds):.0%}':>4}"


def format_seconds(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size or unit == "us":
            break
    value = seconds / size
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"
