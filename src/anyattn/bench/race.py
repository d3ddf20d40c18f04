"""Checks the contenders for a workload, then times them in turns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn.bench.accuracy import error_bound, relative_error
from anyattn.bench.contenders import OURS, OURS_PLAIN, Contender, Library, Runnable
from anyattn.bench.timing import Timing, time_turn
from anyattn.bench.workload import Workload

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


@dataclass
class _Entrant:
    library: str
    form: str
    runnable: Runnable | None = None
    """None once it is out of the race."""
    fault: str | None = None
    rounds: list[float] = field(default_factory=list)

    def fail(self, fault: str) -> None:
        self.runnable, self.fault, self.rounds = None, fault, []


def race(
    workload: Workload,
    libraries: Sequence[Library],
    threads: int,
    rounds: int,
    after_each_round: Callable[[], None] = lambda: None,
) -> list[Outcome]:
    @cache
    def exact(dropout: bool) -> NDArray[np.float64]:
        return (workload if dropout else workload.without_dropout()).exact()

    bound = error_bound(workload.q.dtype, exact(True))
    entrants = []
    for library in libraries:
        allowed = bound if library in (OURS, OURS_PLAIN) else bound * _PEER_ALLOWANCE
        try:
            for contender in library.contenders(workload, threads):
                entrants.append(_admit(library, contender, exact, allowed))
        except Exception as error:
            entrants.append(_Entrant(library.name, "set-up", fault=_failure(error)))
    for finished in range(1, rounds + 1):
        for entrant in entrants:
            _take_turn(entrant)
        after_each_round()
        if finished >= _ROUNDS_BEFORE_DROPPING:
            _drop_hopeless(entrants)
    return [
        Outcome(it.library, it.form, Timing.of(it.rounds) if it.rounds else None, it.fault)
        for it in entrants
    ]


def _admit(
    library: Library,
    contender: Contender,
    exact: Callable[[bool], NDArray[np.float64]],
    allowed: float,
) -> _Entrant:
    entrant = _Entrant(library.name, contender.form)
    try:
        runnable = contender.set_up()
        checked = runnable.without_dropout or runnable.call
        error = relative_error(runnable.read(checked()), exact(checked is runnable.call))
    except Exception as exception:  # Each library has error types of its own.
        entrant.fail(_failure(exception))
        return entrant
    if error <= allowed:
        entrant.runnable = runnable
    else:
        entrant.fail(f"wrong: error {error:.1e} against float64, allowed {allowed:.1e}")
    return entrant


def _take_turn(entrant: _Entrant) -> None:
    if entrant.runnable:
        try:
            entrant.rounds.append(time_turn(entrant.runnable.call))
        except Exception as error:
            entrant.fail(_failure(error))


def _drop_hopeless(entrants: list[_Entrant]) -> None:
    for entrant in entrants:
        times = [time for it in entrants if it.library == entrant.library for time in it.rounds]
        if entrant.rounds and min(entrant.rounds) > _HOPELESS * min(times):
            entrant.runnable = None


def _failure(error: Exception) -> str:
    return f"failed: {' '.join(str(error).split())[:200] or type(error).__name__}"
