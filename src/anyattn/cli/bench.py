"""`anyattn bench`."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from anyattn.bench.contenders import OURS, OURS_ALONE, OURS_PLAIN, OWN_NAMES, Library
from anyattn.bench.peers import load_peers
from anyattn.bench.report import (
    distribution_text,
    new_variant_text,
    ring_text,
    startup_text,
    summary_text,
    tables_text,
)
from anyattn.bench.results import CaseResult, measure, summarise, with_best_peak
from anyattn.bench.ring import measure_ring
from anyattn.bench.startup import ProbeError, measure_new_variant, measure_startup
from anyattn.bench.suites import RING, STARTUP, SUITES, Suite, select, without_pytorch
from anyattn.cli.arguments import (
    PROBLEM_HELP,
    add_problem_options,
    add_threads,
    case_of,
    count,
    fix_threads,
)
from anyattn.codegen.target import host_target
from anyattn.errors import InputError

HELP = "measure speed against this machine's limits and other libraries"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("problems", nargs="*", metavar="PROBLEM", help=PROBLEM_HELP)
    add(
        "--suite",
        choices=[*SUITES, "gpu"],
        help="a set of cases (default: models, if there is no PROBLEM)",
    )
    add("--group", action="append", default=[], metavar="G", help="only this group; repeatable")
    add("--case", action="append", default=[], metavar="NAME", help="only this case; repeatable")
    add("--peers", action="store_true", help="also time the other libraries installed")
    add("--rounds", type=count, metavar="N", help="turns for each (default: 5; sweep: 3)")
    add_threads(parser)
    add_problem_options(parser)


def execute(options: argparse.Namespace) -> int:
    if options.suite == "gpu":
        return 0 if _run_on_gpu(options) else 1
    suite = _chosen_suite(options)
    options.rounds = options.rounds or suite.rounds
    threads = fix_threads(options)
    rivals = {name for case in suite.cases for name in case.rivals}
    peers, missing = load_peers(rivals if options.peers else ())
    target = host_target()
    print(", ".join(f"{library.name} {library.version}" for library in (OURS, *peers)))
    print(f"{target.cpu} ({target.name}), threads: {threads}, rounds: {options.rounds}")
    for name, reason in missing.items():
        print(f"{name} is left out: {reason}")
    if suite != without_pytorch(suite) and not importlib.util.find_spec("torch"):
        print("train and ring are left out: torch is not installed (pip install 'anyattn[torch]')")
        suite = without_pytorch(suite)
    sound = not suite.cases or _run_cases(
        suite, [*peers, OURS_PLAIN, OURS_ALONE], threads, options.rounds
    )
    for group in suite.fresh_groups:
        try:
            print(f"\n{_fresh_group_text(group, threads, options.rounds)}")
        except ProbeError as error:
            print(f"\n{group} failed: {error}")
            sound = False
    return 0 if sound else 1


def _run_on_gpu(options: argparse.Namespace) -> bool:
    if options.problems or options.causal or options.heads or options.kv_heads:
        raise InputError("the gpu suite takes no PROBLEM; choose from it with --group or --case")
    if not find_spec("torch"):
        raise InputError("the gpu suite needs PyTorch: pip install 'anyattn[triton]'")
    from anyattn.bench.gpu.running import run

    return run(options.group, options.case, options.rounds or 5)


def _chosen_suite(options: argparse.Namespace) -> Suite:
    problems = tuple(case_of(name, options) for name in options.problems)
    if not problems and (options.causal or options.heads or options.kv_heads):
        raise InputError("--causal, --heads and --kv-heads apply to a PROBLEM, and none is given")
    if problems and not options.suite:
        if options.group or options.case:
            raise InputError("--group and --case choose from a suite; add --suite")
        return Suite(problems)
    suite = select(SUITES[options.suite or "models"], options.group, options.case)
    return suite._replace(cases=problems + suite.cases)


def _run_cases(suite: Suite, peers: Sequence[Library], threads: int, rounds: int) -> bool:
    """Prints the tables, and returns whether all of our own results were right."""
    print("Times are medians; ~ is half of the range between rounds.", flush=True)
    results: list[CaseResult] = []
    cases = suite.cases
    try:
        for number, case in enumerate(cases, 1):
            _show_progress(f"measuring {number} of {len(cases)}: {case.name}")
            rivals = [peer for peer in peers if peer.name in case.rivals]
            results.append(measure(case, rivals, threads, rounds, suite.turn_share))
    finally:
        # The rows wait for the whole run's FMA peak, but Ctrl-C does not lose them.
        _show_progress("")
        if results:
            print(f"\n{tables_text(with_best_peak(results), [peer.name for peer in peers])}")
    if groups := summarise(results):
        print(f"\n{summary_text(groups)}")
    if text := distribution_text(results):
        print(f"\n{text}")
    return not any(
        it.fault for result in results for it in result.outcomes if it.library in OWN_NAMES
    )


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{text:<72.72}\r", end="", file=sys.stderr, flush=True)


def _fresh_group_text(group: str, threads: int, rounds: int) -> str:
    if group == STARTUP:
        return startup_text(measure_startup(threads, rounds))
    if group == RING:
        return ring_text(measure_ring(rounds))
    return new_variant_text(measure_new_variant(threads, rounds))
