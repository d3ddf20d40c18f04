"""Checks the contenders for a workload, then times them in turns."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from anyattn._core.errors import UnsupportedError
from anyattn.workbench._bench.contenders import OWN_NAMES, Contender, Library
from anyattn.workbench._bench.oracle import Check, WrongOutput
from anyattn.workbench._bench.timing import Timing, time_turn
from anyattn.workbench._bench.workload import Runnable, Workload

# Peers never made our promise: their check only has to catch a different computation.
_PEER_ALLOWANCE = 10
# A form this much slower than its library's best gets no further turns.
_HOPELESS = 2.0
_ROUNDS_BEFORE_DROPPING = 2


class Outcome(NamedTuple):
    """How one form fared. It has a timing or a fault, never both."""

    library: str
    form: str
    timing: Timing | None
    fault: str | None
    error: float | None = None
    sampled: bool = False
    rounds: int = 0
    times: Sequence[float] = ()

    @property
    def status(self) -> str:
        """One of "ok", "wrong", "failed" and "skipped"."""
        return self.fault.partition(":")[0] if self.fault else "ok"


@dataclass
class _Entrant:
    library: str
    form: str
    runnable: Runnable | None = None
    """None once it is out of the race."""
    fault: str | None = None
    error: float | None = None
    rounds: list[float] = field(default_factory=list)

    def fail(self, fault: str) -> None:
        self.runnable, self.fault, self.rounds = None, fault, []

    def outcome(self, sampled: bool) -> Outcome:
        timing = Timing.of(self.rounds) if self.rounds else None
        return Outcome(
            self.library,
            self.form,
            timing,
            self.fault,
            self.error,
            sampled,
            len(self.rounds),
            self.rounds,
        )


def race(
    workload: Workload,
    libraries: Sequence[Library],
    threads: int,
    rounds: int,
    after_each_round: Callable[[], None] = lambda: None,
    *,
    turn_share: float = 1.0,
    most_seconds: float = math.inf,
) -> list[Outcome]:
    """After the first round, none starts that would take them past `most_seconds`."""
    check = cache(Check)
    sampled = check(workload).is_sampled
    entrants = []
    for library in libraries:
        try:
            for contender in library.contenders(workload, threads):
                entrants.append(_admit(library, contender, workload, check))
        except Exception as error:
            entrants.append(_Entrant(library.name, "set-up", fault=failure(error)))
    start = time.perf_counter()
    for finished in range(1, rounds + 1):
        for entrant in entrants:
            _take_turn(entrant, turn_share)
        after_each_round()
        if finished >= _ROUNDS_BEFORE_DROPPING:
            _drop_hopeless(entrants)
        if (time.perf_counter() - start) * (finished + 1) / finished > most_seconds:
            break
    return [it.outcome(sampled) for it in entrants]


def _admit(
    library: Library, contender: Contender, workload: Workload, check: Callable[[Workload], Check]
) -> _Entrant:
    entrant = _Entrant(library.name, contender.form)
    try:
        runnable = entrant.runnable = contender.set_up()
        its_check = check(runnable.checked[0] if runnable.checked else workload)
        allowance = 1 if library.name in OWN_NAMES else _PEER_ALLOWANCE
        entrant.error = its_check.passed(runnable, allowance)
    except Exception as error:  # Each library has error types of its own.
        entrant.error = error.error if isinstance(error, WrongOutput) else None
        entrant.fail(failure(error))
    return entrant


def _take_turn(entrant: _Entrant, share: float) -> None:
    if entrant.runnable:
        try:
            entrant.runnable.before_turn()
            entrant.rounds.append(
                time_turn(entrant.runnable.call, share) / entrant.runnable.repeats
            )
        except Exception as error:
            entrant.fail(failure(error))


def _drop_hopeless(entrants: list[_Entrant]) -> None:
    for entrant in entrants:
        times = [each for it in entrants if it.library == entrant.library for each in it.rounds]
        if entrant.rounds and min(entrant.rounds) > _HOPELESS * min(times):
            entrant.runnable = None


def failure(error: Exception) -> str:
    status = "wrong" if isinstance(error, WrongOutput) else "failed"
    status = "skipped" if isinstance(error, UnsupportedError) else status
    return f"{status}: {' '.join(str(error).split())[:200] or type(error).__name__}"
