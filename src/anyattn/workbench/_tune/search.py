"""Looks for the fastest correct tiles until the time is up."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from anyattn._backends.protocol import Tiles
from anyattn._backends.records.model import tiles_text
from anyattn.workbench._bench.race import failure
from anyattn.workbench._bench.timing import time_once
from anyattn.workbench._tune.candidates import Candidates
from anyattn.workbench._tune.trials import (
    LEAST_NOISE,
    ROUNDS,
    Trials,
    Verdict,
    judge,
    rough_speedup,
    turn,
)


@dataclass
class Findings:
    best: Tiles = field(default_factory=Tiles)
    verdict: Verdict | None = None
    """None if nothing looked faster than the default."""
    tried: int = 0
    rejected: dict[Tiles, str] = field(default_factory=dict)
    ran_out_of_time: bool = False


def search(
    trials: Trials,
    candidates: Candidates,
    first: Tiles | None,
    deadline: float,
    say: Callable[[str], None],
) -> Findings:
    """Raises `WrongOutput` if the default is wrong. `deadline` is by `time.monotonic`."""
    start = time.monotonic()
    default = trials.checked_calls(Tiles())
    a_round = 2 * time_once(lambda: turn(default))
    longest_trial = time.monotonic() - start + 2 * a_round
    found, best_calls, best_speedup = Findings(), default, 1 + LEAST_NOISE
    tiles = first if first and candidates.is_new(first) else candidates.next_to(found.best)
    while tiles:
        start = time.monotonic()
        if start + longest_trial + ROUNDS * a_round > deadline:
            found.ran_out_of_time = True
            break
        found.tried += 1
        try:
            calls = trials.checked_calls(tiles)
            speedup = rough_speedup(default, calls)
            if speedup > best_speedup:  # One lucky reading would hide every true gain after it.
                speedup = min(speedup, rough_speedup(default, calls))
        except Exception as error:  # Each compiler has errors of its own for tiles that do not fit.
            found.rejected[tiles] = failure(error)
            say(f"{tiles_text(tiles)}: {found.rejected[tiles]}")
        else:
            say(f"{tiles_text(tiles)}: {speedup:.2f}x")
            if speedup > best_speedup:
                found.best, best_calls, best_speedup = tiles, calls, speedup
        longest_trial = max(longest_trial, time.monotonic() - start)
        tiles = candidates.next_to(found.best)
    if best_calls is not default:
        found.verdict = judge(default, best_calls)
    return found
