"""`bench`, the function behind `anyattn bench`."""

from __future__ import annotations

import math
import os
import platform
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Any

from tqdm import tqdm

import anyattn
from anyattn._core.checks import flag, shown
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._core.whole_files import check_writable
from anyattn._jit.target import host_target
from anyattn._problem.cases import Case
from anyattn.workbench._bench import limits, report, timing
from anyattn.workbench._bench.budget import Budget
from anyattn.workbench._bench.choosing import Choice, choose
from anyattn.workbench._bench.contenders import (
    OURS,
    OWN_NAMES,
    Library,
    kept_threads,
    own_libraries,
)
from anyattn.workbench._bench.files.results import Result, describing, write_results
from anyattn.workbench._bench.peers import load_peers
from anyattn.workbench._bench.processes import ProbeError, fresh_group_text
from anyattn.workbench._bench.race import Measurement, Outcome, failure, race
from anyattn.workbench._bench.suites import Suite
from anyattn.workbench._bench.variants import make_workload
from anyattn.workbench._checks import Path, count, path_text

_LONGEST_TAG = 200


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """What `bench` measured. `str()` gives the command's report."""

    results: tuple[Result, ...]
    ok: bool
    """Whether none of anyattn's own results was wrong or failed. Skipped ones do not count."""
    report: str = field(repr=False)

    def __str__(self) -> str:
        return self.report


def bench(
    problems: str | Iterable[str] = (),
    *,
    problems_file: Path | None = None,
    columns: Mapping[str, object] | None = None,
    causal: bool = False,
    heads: int | None = None,
    kv_heads: int | None = None,
    suite: str | None = None,
    groups: str | Iterable[str] = (),
    cases: str | Iterable[str] = (),
    dtypes: str | Iterable[str] = (),
    backend: str | None = None,
    target: str | None = None,
    peers: bool = False,
    rounds: int | None = None,
    threads: int | None = None,
    max_seconds: float | None = None,
    max_gigabytes: float | None = None,
    csv: Path | None = None,
    tag: str = "",
    verbose: bool = False,
) -> Benchmark:
    """Checks and times attention on each problem; with none given, on the "models" suite.

    Args:
        problems: Names such as "attention_20x4096x64x64x4096xf16".
        problems_file: A CSV file of further problems.
        columns: Values that supply or override that file's columns, by heading.
        causal, heads, kv_heads: Options of each of those problems.
        suite: A named set of cases, of which `groups` and `cases` choose a part.
        dtypes: Runs every problem in each of these instead of its own.
        target: With IREE, times the exported modules for this target, on its device.
        peers: Also times the other libraries that are installed.
        rounds: Turns for each contender; the default is the suite's.
        max_seconds, max_gigabytes: A problem that would need more is skipped. The defaults are
            30 seconds and half of the memory.
        csv: A file that is replaced, whole, after each problem.
        tag: The file's `tag` column; the default is each problem's group.
        verbose: Prints progress and the report, as the command does.
    """
    if not isinstance(tag, str) or not tag.isprintable() or len(tag) > _LONGEST_TAG:
        raise InputError(
            f"the tag must be one line of at most {_LONGEST_TAG} characters, got {shown(tag)}"
        )
    choice = Choice(
        problems, problems_file, causal, heads, kv_heads, dtypes, suite, groups, cases, columns,
        backend, target,
    )  # fmt: skip
    with kept_threads(threads) as settled:
        chosen, runner, notes = choose(choice)
        chosen = chosen._replace(
            rounds=count("rounds", rounds) or chosen.rounds,
            with_peers=flag("peers", peers) or chosen.with_peers,
        )
        if csv is not None:
            csv = path_text("csv", csv)
            check_writable(csv, None if problems_file is None else os.fspath(problems_file))
            if not chosen.cases:
                raise InputError(
                    ". ".join(["--csv takes rows, and these groups give none", *notes])
                )
        budget = Budget.checked(max_seconds, max_gigabytes, runner, settled)
        return _Session(chosen, budget, csv, tag.strip(), flag("verbose", verbose)).run(notes)


@dataclass
class _Session:
    """Takes a suite's cases one by one, and keeps what has finished."""

    suite: Suite
    budget: Budget
    csv: str | None
    tag: str
    verbose: bool
    lines: list[str] = field(default_factory=list)
    results: list[Measurement] = field(default_factory=list)
    shared: dict[str, Any] = field(default_factory=dict)
    """The columns that are the same for the whole run."""

    def run(self, notes: Sequence[str]) -> Benchmark:
        suite, backend, threads = self.suite, self.budget.backend, self.budget.threads
        peers, missing = load_peers(
            {name for case in suite.cases for name in case.rivals if suite.with_peers}
        )
        ours, *own_rivals = own_libraries(backend)
        self._describe_machine([ours, *peers])
        for line in (*(f"{name} is left out: {why}" for name, why in missing.items()), *notes):
            self._say(line)
        if suite.cases:
            self._run_cases(ours, [*peers, *own_rivals])
        own = (it for result in self.results for it in result.outcomes if it.library in OWN_NAMES)
        ok = all(it.status in ("ok", "skipped") for it in own)
        for group in suite.fresh_groups:
            try:
                self._say(f"\n{fresh_group_text(group, threads, suite.rounds)}")
            except ProbeError as error:
                self._say(f"\n{group} failed: {error}")
                ok = False
        rows = tuple(map(self._row, self.results))
        return Benchmark(results=rows, ok=ok, report="\n".join(self.lines))

    def _describe_machine(self, libraries: Sequence[Library]) -> None:
        backend, threads, target = self.budget.backend, self.budget.threads, host_target()
        device, bandwidth = backend.array_device(), None
        machine = f"{target.cpu} ({target.name}), {platform.system()}"
        versions = ", ".join(f"{it.name} {it.version}" for it in libraries)
        if device.startswith("cuda"):
            from anyattn.workbench._bench import tensors

            machine = f"{tensors.gpu_name(device)} with {machine}"
            versions += f", Triton {metadata.version('triton')}"
            bandwidth = tensors.read_bandwidth(device, limits.LARGEST_READ) / 1e9
        elif not backend.computes_on_host or backend.stage:
            machine = f"{backend.device_name(device)} with {machine}"
        has_room = self.budget.gigabytes * 1e9 > limits.PAST_EVERY_CACHE
        if backend.computes_on_host and self.csv and has_room:
            anyattn.set_num_threads(threads)
            bandwidth = limits.memory_bandwidth() / 1e9
        self.shared = {
            "backend": backend.name, "threads": threads, "machine": machine,
            "libraries": versions, "memory_gbs": bandwidth,
        }  # fmt: skip
        self._say(versions)
        self._say(
            f"{machine}, back end: {backend.name}, threads: {threads}, rounds: {self.suite.rounds}"
        )

    def _run_cases(self, ours: Library, rivals: Sequence[Library]) -> None:
        self._say("Times are medians; ~ is half of the range between rounds.")
        try:
            # The bar shows on a terminal only.
            for case in tqdm(self.suite.cases, disable=not self.verbose or None, leave=False):
                try:
                    result = self._measure(
                        case, ours, [it for it in rivals if it.name in case.rivals]
                    )
                except Exception as error:  # Whatever it is, the next case may not meet it.
                    result = Measurement(case, [Outcome(OURS, "attention", fault=failure(error))])
                self._keep(result)
        finally:
            # The tables wait for the whole run's FMA peak, but Ctrl-C does not lose them.
            names = [it.name for it in rivals]
            for text in report.group_tables(self.results, names, self.suite.rounds):
                self._say(f"\n{text}")
        for text in (report.summary_text(self.results), report.distribution_text(self.results)):
            if text:
                self._say(f"\n{text}")

    def _measure(self, case: Case, ours: Library, rivals: Sequence[Library]) -> Measurement:
        budget, share = self.budget, self.suite.turn_share
        if reason := budget.why_skipped(case, len(rivals)):
            raise UnsupportedError(reason)
        left_out = budget.peers_left_out(case, [it.name for it in rivals])
        workload = make_workload(case)
        result = Measurement(case, [], *workload.flops_and_bytes())

        # A busy neighbour can halve one reading of a limit, and nothing can raise it.
        def measure_limits() -> None:
            if not budget.backend.computes_on_host:
                result.bandwidth = (self.shared["memory_gbs"] or 0) * 1e9
                return
            timing.wait_until_idle()
            anyattn.set_num_threads(budget.threads)
            peak = limits.fma_peak(share / 2, limits.products_of(case.dtype))
            bandwidth = limits.read_bandwidth(result.bytes_moved * case.layers, share / 2)
            result.loop_peak = max(result.loop_peak, peak)
            result.bandwidth = max(result.bandwidth, bandwidth)

        result.outcomes = race(
            workload, [ours, *(it for it in rivals if it.name not in left_out)], budget.threads,
            self.suite.rounds, measure_limits, turn_share=share, most_seconds=budget.seconds,
        )  # fmt: skip
        for name, why in left_out.items():
            result.outcomes.append(Outcome(name, "in any form", fault=f"skipped: {why}"))
        return result

    def _keep(self, result: Measurement) -> None:
        self.results.append(result)
        # Each case is held against the highest FMA peak of its kind that any has met.
        kind = limits.products_of(result.case.dtype)
        alike = [it for it in self.results if limits.products_of(it.case.dtype) == kind]
        peak = max(it.loop_peak for it in alike)
        for it in alike:
            it.loop_peak = peak
        if self.csv:
            write_results(self.csv, list(map(self._row, self.results)))
        if self.verbose:
            count = f"[{len(self.results)}/{len(self.suite.cases)}]"
            tqdm.write(f"{count} {report.brief_text(result)}", sys.stderr)

    def _row(self, result: Measurement) -> Result:
        case, own, flops, size = result.case, result.ours, result.flops, result.bytes_moved
        notes = (
            it.fault if it is own else f"{it}: {it.fault}" for it in result.outcomes if it.fault
        )
        bests = filter(None, map(result.best_of, case.rivals))
        row = replace(
            describing(case), **self.shared, tag=self.tag or case.group, status=own.status,
            note=" | ".join(notes), error=own.error if own.error != math.inf else None,
            checked="" if own.error is None else "sampled" if own.sampled else "whole",
            flops=flops or None, bytes=size or None,
            arithmetic_intensity=flops / size if size else None,
            peak_tflops=result.peak_flops / 1e12 or None, read_gbs=result.bandwidth / 1e9 or None,
            ratio=result.ratio, fastest_peer=str(result.fastest_peer or ""),
            peer_microseconds={it.library: it.seconds * 1e6 for it in bests},
        )  # fmt: skip
        if not own.times:
            return row
        return replace(
            row, ok=True, mean_microseconds=own.seconds * 1e6, tflops=flops / own.seconds / 1e12,
            spread=timing.spread(own.times), rounds=len(own.times),
            roofline_share=max(result.shares) if all(result.shares) else None,
        )  # fmt: skip

    def _say(self, text: str) -> None:
        self.lines.append(text)
        if self.verbose:
            print(text, flush=True)
