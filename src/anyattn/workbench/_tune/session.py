"""Tunes each set of like problems, and keeps the winners."""

from __future__ import annotations

import datetime
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import anyattn
from anyattn._backends.dispatch import BACKENDS
from anyattn._backends.protocol import Tiles
from anyattn._backends.records.model import Likeness, TuningRecord, likeness_of, tiles_text
from anyattn._core.arrays import Form
from anyattn._core.dtypes import INT8
from anyattn._problem.cases import Case
from anyattn._problem.model import Problem
from anyattn._problem.validate import validate
from anyattn.workbench._bench.budget import Budget
from anyattn.workbench._bench.contenders import device_for
from anyattn.workbench._bench.race import failure
from anyattn.workbench._tune.candidates import Candidates
from anyattn.workbench._tune.managing import current_record, keep
from anyattn.workbench._tune.search import Findings, search
from anyattn.workbench._tune.trials import Trials

# The budget allows six calls for each rival, and judging a winner takes as many as six do.
_RIVALS_WORTH_OF_CALLS = 6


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


def problem_of(case: Case, backend: str) -> Problem:
    """Without those of the case's options that play no part in its record."""
    request = case.request(device_for(backend))
    if case.variant == "int8":
        k, v = (Form.contiguous(INT8, it.shape, it.device) for it in (request.k, request.v))
        request = request._replace(k=k, v=v)
    return validate(request, case.training)


def likeness_of_case(case: Case, backend: str) -> Likeness:
    return likeness_of(BACKENDS[backend], problem_of(case, backend), case.queries)


@dataclass(frozen=True)
class Session:
    backend: str
    budget: Budget
    verbose: bool

    def run(self, cases: Sequence[Case]) -> Iterator[TuningResult]:
        alike: dict[Likeness, list[Case]] = {}
        for case in cases:
            if reason := self._why_unable(case) or self._why_too_large(case, sharing=1):
                yield _skipped(case, reason)
            else:
                alike.setdefault(likeness_of_case(case, self.backend), []).append(case)
        for number, (calls, members) in enumerate(alike.items(), 1):
            fitting = []
            for case in members:
                if reason := self._why_too_large(case, len(members)):
                    yield _skipped(case, f"{reason}, its share among {len(members)} like problems")
                else:
                    fitting.append(case)
            if fitting:
                self._show(f"[{number}/{len(alike)}] {calls} on {calls.device}")
                yield self._tune(calls, fitting, current_record(calls))

    def _why_unable(self, case: Case) -> str | None:
        if case.variant == "packed":
            return "each packed sequence uses the record of its own length"
        missing = BACKENDS[self.backend].why_unsupported(problem_of(case, self.backend))
        return missing and f'the "{self.backend}" back end does not support {missing}'

    def _why_too_large(self, case: Case, sharing: int) -> str | None:
        if sharing == 1:
            return self.budget.why_skipped(case, [self.budget.ours] * _RIVALS_WORTH_OF_CALLS)
        share = replace(
            self.budget, seconds=float("inf"), gigabytes=self.budget.gigabytes / sharing
        )
        return share.why_skipped(case, ())

    def _tune(
        self, calls: Likeness, cases: Sequence[Case], earlier: TuningRecord | None
    ) -> TuningResult:
        deadline = time.monotonic() + self.budget.seconds * len(cases)
        names = tuple(case.name for case in cases)
        try:
            found = search(
                Trials(cases, self.budget.ours, self.budget.threads),
                Candidates(BACKENDS[self.backend], [problem_of(it, self.backend) for it in cases]),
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
            print(text, file=sys.stderr, flush=True)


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
