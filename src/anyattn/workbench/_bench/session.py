"""Takes a suite's cases one by one, and keeps what has finished."""

from __future__ import annotations

import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import anyattn
from anyattn._backends import dispatch
from anyattn._jit.target import host_target
from anyattn._problem.cases import Case
from anyattn._problem.validate import validate
from anyattn.workbench._bench import limits, report
from anyattn.workbench._bench.budget import PILOT, Budget
from anyattn.workbench._bench.contenders import OWN_NAMES, Library, device_for, own_libraries
from anyattn.workbench._bench.files.results import Result, write_results
from anyattn.workbench._bench.peers import load_peers
from anyattn.workbench._bench.race import Outcome, failure
from anyattn.workbench._bench.results import CaseResult, Pace, measure, summarise, with_best_peak
from anyattn.workbench._bench.ring import measure_ring
from anyattn.workbench._bench.rows import row_of
from anyattn.workbench._bench.startup import ProbeError, measure_new_variant, measure_startup
from anyattn.workbench._bench.suites import RING, STARTUP, Suite
from anyattn.workbench._bench.workload import make_workload

_OFF_THE_PROCESSOR = ("triton", "webgpu")


@dataclass(kw_only=True)
class Session:
    backend: str
    pace: Pace
    gigabytes: float
    csv: str | None
    tag: str
    verbose: bool
    lines: list[str] = field(default_factory=list)
    rows: list[Result] = field(default_factory=list)
    sound: bool = True

    def run(self, suite: Suite, notes: Sequence[str], with_peers: bool) -> None:
        machine = self._machine()
        peers, missing = load_peers(
            {name for case in suite.cases for name in case.rivals if with_peers or suite.with_peers}
        )
        libraries = ", ".join(
            f"{it.name} {it.version}" for it in (own_libraries(self.backend)[0], *peers)
        )
        self._say(libraries)
        pace = f"threads: {self.pace.threads}, rounds: {self.pace.rounds}"
        self._say(f"{machine}, back end: {self.backend}, {pace}")
        for line in (*(f"{name} is left out: {why}" for name, why in missing.items()), *notes):
            self._say(line)
        if suite.cases:
            shared = Result(
                tag=self.tag, backend=self.backend, threads=self.pace.threads, machine=machine,
                libraries=libraries, memory_gbs=self._memory_gbs(),
            )  # fmt: skip
            self._run_cases(suite.cases, peers, shared)
        for group in suite.fresh_groups:
            try:
                self._say(f"\n{self._fresh_group_text(group)}")
            except ProbeError as error:
                self._say(f"\n{group} failed: {error}")
                self.sound = False

    def _machine(self) -> str:
        """Raises if the back end cannot run here at all."""
        target, device = host_target(), device_for(self.backend)
        text = f"{target.cpu} ({target.name}), {platform.system()}"
        if self.backend not in ("cpu", "reference"):
            dispatch.prepare(PILOT.request(device)._replace(backend=self.backend))
        if self.backend in _OFF_THE_PROCESSOR:
            if device != "cpu":
                import torch

                return f"{torch.cuda.get_device_name(device)} with {text}"
            pilot = make_workload(PILOT)
            name = anyattn.explain(pilot.q, pilot.k, pilot.v, backend=self.backend).target
            return f"{name} with {text}"
        return text

    def _memory_gbs(self) -> float | None:
        fits = self.gigabytes * 1e9 > limits.PAST_EVERY_CACHE
        if not self.csv or self.backend in _OFF_THE_PROCESSOR or not fits:
            return None
        anyattn.set_num_threads(self.pace.threads)
        return limits.memory_bandwidth() / 1e9

    def _run_cases(self, cases: Sequence[Case], peers: Sequence[Library], shared: Result) -> None:
        ours, *own_rivals = own_libraries(self.backend)
        budget = Budget(self.pace.most_seconds, self.gigabytes, ours, self.pace.threads)
        self._say("Times are medians; ~ is half of the range between rounds.")
        results: list[CaseResult] = []
        try:
            for number, case in enumerate(cases, 1):
                self._show_progress(f"[{number}/{len(cases)}] {case.name} ")
                rivals = [it for it in (*peers, *own_rivals) if it.name in case.rivals]
                results = with_best_peak([*results, self._measure(case, budget, rivals)])
                self._show_progress(f"{report.brief_text(results[-1])}\n")
                self.rows = [row_of(result, shared) for result in results]
                if self.csv:
                    write_results(self.csv, self.rows)
        finally:
            # The tables wait for the whole run's FMA peak, but Ctrl-C does not lose them.
            if results:
                names = [it.name for it in (*peers, *own_rivals)]
                self._say(f"\n{report.tables_text(results, names, self.pace.rounds)}")
        if groups := summarise(results):
            self._say(f"\n{report.summary_text(groups)}")
        if text := report.distribution_text(results):
            self._say(f"\n{text}")
        own = (it for result in results for it in result.outcomes if it.library in OWN_NAMES)
        self.sound = all(it.status in ("ok", "skipped") for it in own)

    def _measure(self, case: Case, budget: Budget, rivals: Sequence[Library]) -> CaseResult:
        try:
            reason = budget.why_skipped(case, rivals) or self._why_unsupported(case)
            if reason:
                return CaseResult.unmeasured(case, f"skipped: {reason}")
            left_out = budget.peers_left_out(case, rivals)
            libraries = [budget.ours, *(it for it in rivals if it.name not in left_out)]
            result = measure(case, libraries, self.pace, self.backend not in _OFF_THE_PROCESSOR)
        except Exception as error:  # Whatever it is, the next case may not meet it.
            return CaseResult.unmeasured(case, failure(error))
        return result.with_outcomes(
            Outcome(name, "in any form", None, f"skipped: {why}") for name, why in left_out.items()
        )

    def _why_unsupported(self, case: Case) -> str | None:
        problem = validate(case.request(device_for(self.backend)))
        missing = dispatch.BACKENDS[self.backend].why_unsupported(problem)
        return missing and f'the "{self.backend}" back end does not support {missing}'

    def _fresh_group_text(self, group: str) -> str:
        threads, rounds = self.pace.threads, self.pace.rounds
        if group == STARTUP:
            return report.startup_text(measure_startup(threads, rounds))
        if group == RING:
            return report.ring_text(measure_ring(rounds))
        return report.new_variant_text(measure_new_variant(threads, rounds))

    def _say(self, text: str) -> None:
        self.lines.append(text)
        if self.verbose:
            print(text, flush=True)

    def _show_progress(self, text: str) -> None:
        if self.verbose:
            print(text, end="", file=sys.stderr, flush=True)
