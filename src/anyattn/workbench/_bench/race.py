"""Checks the contenders for a case, times them in turns, and gives the figures that follow."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

from anyattn._core.dtypes import FLOAT32, sum_dtype
from anyattn._core.errors import UnsupportedError
from anyattn._problem.cases import Case
from anyattn.workbench._bench.contenders import OURS, OWN_NAMES, Contender, Library
from anyattn.workbench._bench.oracle import Check, WrongOutput
from anyattn.workbench._bench.timing import time_turn
from anyattn.workbench._bench.workload import Runnable, Workload

# Peers never made our promise: their check only has to catch a different computation.
_PEER_ALLOWANCE = 10
# A form this much slower than its library's best gets no further turns.
_HOPELESS = 2.0
_ROUNDS_BEFORE_DROPPING = 2


@dataclass(eq=False)
class Outcome:
    """How one form fared. It has times or a fault, never both."""

    library: str
    form: str
    times: list[float] = field(default_factory=list)
    """The seconds of one call, in each round."""
    fault: str | None = None
    error: float | None = None
    sampled: bool = False

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)

    @property
    def status(self) -> str:
        """One of "ok", "wrong", "failed" and "skipped"."""
        return self.fault.partition(":")[0] if self.fault else "ok"

    def __str__(self) -> str:
        return f"{self.library} {self.form}"


@dataclass
class Measurement:
    case: Case
    outcomes: list[Outcome]
    """Ours comes first."""
    flops: int = 0
    bytes_moved: int = 0
    loop_peak: float = 0.0
    bandwidth: float = 0.0
    """Per second. Each limit is 0 where it was not measured."""

    @property
    def ours(self) -> Outcome:
        return self.outcomes[0]

    def best_of(self, *libraries: str) -> Outcome | None:
        """The fastest correct form in any of these libraries."""
        timed = (it for it in self.outcomes if it.times and it.library in libraries)
        return min(timed, key=lambda it: it.seconds, default=None)

    @property
    def fastest_peer(self) -> Outcome | None:
        return self.best_of(*{it.library for it in self.outcomes} - {OURS})

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours. Taken round by round, it cancels a machine's drift."""
        if not (self.ours.times and (peer := self.fastest_peer)):
            return None
        return statistics.median(b / a for a, b in zip(self.ours.times, peer.times, strict=False))

    @property
    def peak_flops(self) -> float:
        return self.loop_peak * FLOAT32.size / sum_dtype(self.case.dtype).size

    @property
    def shares(self) -> list[float]:
        """Our rates as shares of the FMA peak and of the bandwidth; 0 where one is not known."""
        work = ((self.flops, self.peak_flops), (self.bytes_moved, self.bandwidth))
        return [it / self.ours.seconds / top if top and self.ours.times else 0 for it, top in work]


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
    outcomes, running = _admit(workload, libraries, threads)
    start = time.perf_counter()
    for finished in range(1, rounds + 1):
        for outcome, runnable in list(running.items()):
            try:
                runnable.before_turn()
                outcome.times.append(time_turn(runnable.call, turn_share) / runnable.repeats)
            except Exception as error:
                outcome.times, outcome.fault = [], failure(error)
                del running[outcome]
        after_each_round()
        for outcome in list(running) if finished >= _ROUNDS_BEFORE_DROPPING else ():
            best = min(
                each for it in outcomes if it.library == outcome.library for each in it.times
            )
            if min(outcome.times) > _HOPELESS * best:
                del running[outcome]
        if (time.perf_counter() - start) * (finished + 1) / finished > most_seconds:
            break
    return outcomes


def _admit(
    workload: Workload, libraries: Sequence[Library], threads: int
) -> tuple[list[Outcome], dict[Outcome, Runnable]]:
    """An outcome for every form, and the calls of those that gave the right result."""
    check_of = cache(Check)
    outcomes, running = [], {}
    for library in libraries:
        allowance = 1 if library.name in OWN_NAMES else _PEER_ALLOWANCE
        try:
            forms = (library.contenders(layer, threads) for layer in workload.each_layer())
            contenders = [_in_turn(layers) for layers in zip(*forms, strict=True)]
        except Exception as error:  # Each library has error types of its own.
            outcomes.append(Outcome(library.name, "set-up", fault=failure(error)))
            continue
        for contender in contenders:
            outcomes.append(outcome := Outcome(library.name, contender.form))
            try:
                runnable = contender.set_up()
                check = check_of(runnable.checked[0] if runnable.checked else workload)
                outcome.sampled = check.is_sampled
                outcome.error = check.passed(runnable, allowance)
                running[outcome] = runnable
            except Exception as error:
                outcome.fault = failure(error)
                outcome.error = error.error if isinstance(error, WrongOutput) else None
    return outcomes, running


def _in_turn(layers: Sequence[Contender]) -> Contender:
    """One that calls them all, and is checked by the first."""

    def set_up() -> Runnable:
        first, *others = runnables = [it.set_up() for it in layers]

        def call() -> object:
            for other in others:
                other.call()
            return first.call()

        return first._replace(call=call, borrowed=runnables, repeats=first.repeats * len(layers))

    return Contender(layers[0].form, set_up) if layers[1:] else layers[0]


def failure(error: Exception) -> str:
    status = "wrong" if isinstance(error, WrongOutput) else "failed"
    status = "skipped" if isinstance(error, UnsupportedError) else status
    return f"{status}: {' '.join(str(error).split())[:200] or type(error).__name__}"
