"""`tune`, the function behind `anyattn tune`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib.util import find_spec

import anyattn
from anyattn._backends import dispatch
from anyattn._backends.protocol import Tiles
from anyattn._backends.records import store
from anyattn._core.checks import flag, shown
from anyattn._core.errors import InputError
from anyattn._jit.runtime.threads import MAX_THREADS
from anyattn._problem.cases import Case
from anyattn.workbench._bench.budget import PILOT, Budget, default_gigabytes
from anyattn.workbench._bench.choosing import Choice, choose
from anyattn.workbench._bench.contenders import device_for, own_libraries
from anyattn.workbench._bench.files.sheets import Path
from anyattn.workbench._bench.running import DEFAULT_SECONDS, threads_restored
from anyattn.workbench._bench.suites import SUITES
from anyattn.workbench._bench.values import count, positive
from anyattn.workbench._tune.session import Session, TuningResult


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """What `tune` found. `str()` gives the command's report."""

    results: tuple[TuningResult, ...]

    @property
    def ok(self) -> bool:
        """Whether no default plan was wrong or failed."""
        return all(result.status != "failed" for result in self.results)

    def __str__(self) -> str:
        return "\n".join(map(str, self.results))


def tune(
    problems: str | Iterable[str] = (),
    *,
    problems_file: Path | None = None,
    causal: bool = False,
    heads: int | None = None,
    kv_heads: int | None = None,
    backward: bool = False,
    suite: str | None = None,
    groups: str | Iterable[str] = (),
    cases: str | Iterable[str] = (),
    dtypes: str | Iterable[str] = (),
    backend: str | None = None,
    threads: int | None = None,
    max_seconds: float | None = None,
    max_gigabytes: float | None = None,
    verbose: bool = False,
) -> Tuning:
    """Searches for tiles that beat the planner's, and records them for later calls like these.

    Problems are chosen as for `bench`. Like ones share a record, and so are tuned together.

    Args:
        backward: Tunes the calls that need gradients, forward and backward together.
        max_seconds: The time for each problem; the default is 30 seconds.
        max_gigabytes: A problem that would need more is skipped; the default is half the memory.
        verbose: Prints progress and the report, as the command does.
    """
    choice = Choice.checked(
        problems=problems, problems_file=problems_file, causal=causal, heads=heads,
        kv_heads=kv_heads, dtypes=dtypes, suite=suite, groups=groups, cases=cases,
    )  # fmt: skip
    backend, verbose = dispatch.backend_name(backend), flag("verbose", verbose)
    budget = Budget(
        positive("max_seconds", max_seconds) or DEFAULT_SECONDS,
        positive("max_gigabytes", max_gigabytes) or default_gigabytes(),
        own_libraries(backend)[0],
        # Settled first, since loading PyTorch could lower it.
        count("threads", threads, MAX_THREADS) or anyattn.get_num_threads(),
    )
    chosen, notes = cases_of(choice, backend, flag("backward", backward))
    store.check_writable()
    for note in notes if verbose else ():
        print(note)
    results = []
    with threads_restored():
        for result in Session(backend, budget, verbose).run(chosen):
            results.append(result)
            if verbose:
                print(result, flush=True)
    return Tuning(results=tuple(results))


def cases_of(choice: Choice, backend: str, backward: bool) -> tuple[list[Case], list[str]]:
    """The cases, and a note on each thing left out. Raises if the back end cannot run here."""
    if backend == "reference":
        raise InputError('the "reference" back end has no kernel to tune')
    if not (choice.problems or choice.problems_file or choice.suite):
        raise InputError("give a PROBLEM, --problems or --suite")
    if choice.suite is not None and choice.suite not in SUITES:
        raise InputError(f"the suite must be one of {', '.join(SUITES)}; got {shown(choice.suite)}")
    suite, notes = choose(choice, backend)
    if not suite.cases:
        raise InputError(". ".join(["there is no problem to tune in these groups", *notes]))
    if backward and not find_spec("torch"):
        raise InputError("--backward needs PyTorch: pip install 'anyattn[torch]'")
    dispatch.prepare(PILOT.request(device_for(backend))._replace(backend=backend, tiles=Tiles()))
    return [replace(it, training=it.training or backward) for it in suite.cases], notes
