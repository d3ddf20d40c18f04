"""`anyattn bench`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from anyattn.bench.cases import Case, parse_problem
from anyattn.bench.contenders import OURS, Library
from anyattn.bench.peers import load_peers
from anyattn.bench.report import Table, startup_text, summary_text
from anyattn.bench.results import CaseResult, measure, summarise
from anyattn.bench.startup import ProbeError, measure_startup
from anyattn.bench.suites import SUITES, Suite, select
from anyattn.cli.arguments import add_threads, count, fix_threads
from anyattn.codegen.target import host_target
from anyattn.errors import InputError

HELP = "measure speed against this machine's limits and other libraries"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "problems",
        nargs="*",
        metavar="PROBLEM",
        help="a name such as attention_20x4096x64x64x4096xf16: batch times heads, queries, "
        "V's head size, Q's head size, keys, dtype",
    )
    add("--suite", choices=SUITES, help="a set of cases (default: models, if there is no PROBLEM)")
    add("--group", action="append", default=[], metavar="G", help="only this group; repeatable")
    add("--case", action="append", default=[], metavar="NAME", help="only this case; repeatable")
    add("--peers", action="store_true", help="also time PyTorch, ONNX Runtime and OpenVINO")
    add("--rounds", type=count, default=5, metavar="N", help="turns for each (default: 5)")
    add_threads(parser)
    add = parser.add_argument_group("options of each PROBLEM").add_argument
    add("--causal", action="store_true", help="hide the keys after each query")
    add("--heads", type=count, metavar="H", help="query heads (default: the whole first size)")
    add("--kv-heads", type=count, metavar="H", help="key/value heads (default: as --heads)")


def execute(options: argparse.Namespace) -> int:
    suite = _chosen_suite(options)
    threads = fix_threads(options)
    peers, missing = load_peers() if options.peers and suite.cases else ([], {})
    target = host_target()
    print(", ".join(f"{library.name} {library.version}" for library in (OURS, *peers)))
    print(f"{target.cpu} ({target.name}), threads: {threads}, rounds: {options.rounds}")
    for name, reason in missing.items():
        print(f"{name} is left out: {reason}")
    sound = not suite.cases or _run_cases(suite.cases, peers, threads, options.rounds)
    if suite.startup:
        try:
            print(f"\n{startup_text(measure_startup(threads, options.rounds))}")
        except ProbeError as error:
            print(f"\nstartup failed: {error}")
            sound = False
    return 0 if sound else 1


def _chosen_suite(options: argparse.Namespace) -> Suite:
    problems = tuple(
        parse_problem(name, heads=options.heads, kv_heads=options.kv_heads, causal=options.causal)
        for name in options.problems
    )
    if not problems and (options.causal or options.heads or options.kv_heads):
        raise InputError("--causal, --heads and --kv-heads apply to a PROBLEM, and none is given")
    if problems and not options.suite:
        if options.group or options.case:
            raise InputError("--group and --case choose from a suite; add --suite")
        return Suite(problems)
    suite = select(SUITES[options.suite or "models"], options.group, options.case)
    return suite._replace(cases=problems + suite.cases)


def _run_cases(cases: Sequence[Case], peers: Sequence[Library], threads: int, rounds: int) -> bool:
    """Prints the table, and returns whether all of our own results were right."""
    table = Table(cases, [peer.name for peer in peers])
    print("Times are medians; ~ is half of the range between rounds.")
    results: list[CaseResult] = []
    for case in cases:
        if not results or results[-1].case.group != case.group:
            print(f"\n{table.heading(case.group)}")
        results.append(measure(case, peers, threads, rounds))
        print(table.rows(results[-1]))
    if groups := summarise(results):
        print(f"\n{summary_text(groups)}")
    return all(result.ours for result in results)
