"""`tune`, the function behind `anyattn tune`."""

from __future__ import annotations

import datetime
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Literal

from tqdm import tqdm

import anyattn
from anyattn._backends.protocol import Backend, Tiles
from anyattn._backends.records import store
from anyattn._backends.records.model import Likeness, TuningRecord, likeness_of, tiles_text
from anyattn._core.checks import flag
from anyattn._core.errors import InputError
from anyattn._problem.cases import Case
from anyattn.workbench._bench.budget import Budget
from anyattn.workbench._bench.choosing import Choice, choose
from anyattn.workbench._bench.contenders import kept_threads
from anyattn.workbench._bench.race import failure
from anyattn.workbench._checks import Path
from anyattn.workbench._tune.managing import current_record, keep
from anyattn.workbench._tune.search import Candidates, Findings, Trials, search

# The budget allows six calls for each rival, and judging a winner takes as many as six do.
_RIVALS_WORTH_OF_CALLS = 6

# By the start of a variant's name. Timed beside like problems, these would spoil their search.
_NOT_TUNED = {
    "packed": "each packed sequence uses the record of its own length",
    "jvp": "forward mode uses the record of the calls with gradients",
    "drop-in": "the FlexAttention drop-in takes no tiles",
    "append": "appending takes no tiles",
}


@dataclass(frozen=True, kw_only=True)
class TuningResult:
    """How the search ended for some like problems."""

    problems: tuple[str, ...]
    status: Literal["tuned", "unchanged", "skipped", "failed"]
    note: str
    record: TuningRecord | None = None
    """The new record, if the status is "tuned"."""
    tried: int = 0
    rejected: Mapping[Tiles, str] = field(default_factory=dict)
    """Those of the candidates that were wrong or did not run, with the reasons."""

    def __str__(self) -> str:
        return f"{', '.join(self.problems)}: {self.status}: {self.note}"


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
    columns: Mapping[str, object] | None = None,
    causal: bool = False,
    heads: int | None = None,
    kv_heads: int | None = None,
    backward: bool = False,
    suite: str | None = None,
    groups: str | Iterable[str] = (),
    cases: str | Iterable[str] = (),
    dtypes: str | Iterable[str] = (),
    backend: str | None = None,
    target: str | None = None,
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
    choice = Choice(
        problems, problems_file, causal, heads, kv_heads, dtypes, suite, groups, cases, columns,
        backend, target,
    )  # fmt: skip
    results = []
    with kept_threads(threads) as settled:
        chosen, runner, notes = cases_of(choice, flag("backward", backward))
        budget = Budget.checked(max_seconds, max_gigabytes, runner, settled)
        store.check_writable()
        for note in notes if flag("verbose", verbose) else ():
            print(note)
        for result in _Session(budget, verbose).run(chosen):
            results.append(result)
            if verbose:
                tqdm.write(str(result))
    return Tuning(results=tuple(results))


def cases_of(choice: Choice, backward: bool) -> tuple[list[Case], Backend, list[str]]:
    """As `choose`, but for a search."""
    if not (choice.problems or choice.problems_file or choice.suite):
        raise InputError("give a PROBLEM, --problems or --suite")
    suite, backend, notes = choose(choice)
    if not backend.has_tiles:
        raise InputError(f'the "{backend.name}" back end has no kernel to tune')
    if not suite.cases:
        raise InputError(". ".join(["there is no problem to tune in these groups", *notes]))
    if backward and not find_spec("torch"):
        raise InputError("--backward needs PyTorch: pip install 'anyattn[torch]'")
    return [replace(it, training=it.training or backward) for it in suite.cases], backend, notes


def likeness_of_case(case: Case, backend: Backend) -> Likeness:
    return likeness_of(backend, case.problem(backend.array_device()), case.queries)


@dataclass(frozen=True)
class _Session:
    """Tunes each set of like problems, and keeps the winners."""

    budget: Budget
    verbose: bool

    def run(self, cases: Sequence[Case]) -> Iterator[TuningResult]:
        alike: dict[Likeness, list[Case]] = {}
        for case in cases:
            if reason := _why_not(case) or self.budget.why_skipped(case, _RIVALS_WORTH_OF_CALLS):
                yield _skipped(case, reason)
            else:
                alike.setdefault(likeness_of_case(case, self.budget.backend), []).append(case)
        for calls, members in tqdm(alike.items(), disable=not self.verbose or None, leave=False):
            fitting = []
            share = replace(self.budget, gigabytes=self.budget.gigabytes / len(members))
            for case in members:
                if reason := share.why_too_large(case):
                    yield _skipped(case, f"{reason}, its share among {len(members)} like problems")
                else:
                    fitting.append(case)
            if fitting:
                self._show(f"{calls} on {calls.device}")
                yield self._tune(calls, fitting, current_record(calls))

    def _tune(
        self, calls: Likeness, cases: Sequence[Case], earlier: TuningRecord | None
    ) -> TuningResult:
        deadline = time.monotonic() + self.budget.seconds * len(cases)
        names, backend = tuple(case.name for case in cases), self.budget.backend
        try:
            found = search(
                Trials(cases, backend, self.budget.threads),
                Candidates(backend, [it.problem(backend.array_device()) for it in cases]),
                earlier.tiles if earlier else None,
                deadline,
                lambda text: self._show(f"  {text}"),
            )
        except Exception as error:  # Whatever it is, the next problem may not meet it.
            status, _, note = failure(error).partition(": ")
            return TuningResult(
                problems=names, status="skipped" if status == "skipped" else "failed", note=note
            )
        result = TuningResult(
            problems=names, status="unchanged", note=_note(found), tried=found.tried,
            rejected=found.rejected,
        )  # fmt: skip
        if not (found.verdict and found.verdict.is_win):
            return (
                replace(result, note=f"{result.note}; an earlier record stays")
                if earlier
                else result
            )
        record = TuningRecord(
            calls=calls, tiles=found.best, problems=names,
            fewest_heads=min(case.batch * case.heads for case in cases),
            speedup=round(found.verdict.speedup, 4), noise=round(found.verdict.noise, 4),
            threads=self.budget.threads, date=datetime.date.today().isoformat(),
            release=anyattn.__version__,
        )  # fmt: skip
        keep(record)
        return replace(result, status="tuned", record=record)

    def _show(self, text: str) -> None:
        if self.verbose:
            tqdm.write(text, sys.stderr)


def _why_not(case: Case) -> str | None:
    variant = case.variant or ""
    return next((why for start, why in _NOT_TUNED.items() if variant.startswith(start)), None)


def _skipped(case: Case, reason: str) -> TuningResult:
    return TuningResult(problems=(case.name,), status="skipped", note=reason)


def _note(found: Findings) -> str:
    effort = f"tried {found.tried}"
    effort += f", rejected {len(found.rejected)}" if found.rejected else ""
    effort += ", until --max-seconds ran out" if found.ran_out_of_time else ""
    if not found.verdict:
        return f"no tiles beat the default ({effort})"
    speedup, noise, slows_one = found.verdict
    text = f"{speedup:.2f}x the default with {tiles_text(found.best)}, noise {noise:.1%}"
    if speedup <= 1 + noise:
        text += ", so no clear gain"
    elif slows_one:
        text += ", but one problem is slower"
    return f"{text} ({effort})"
