"""`anyattn tune`."""

from __future__ import annotations

import argparse

from anyattn._backends.dispatch import backend_name
from anyattn._backends.records import store
from anyattn._backends.records.model import TuningRecord
from anyattn._cli.arguments import PROBLEM_HELP, add_problem_options, add_threads
from anyattn._core.errors import InputError
from anyattn.workbench._bench.choosing import Choice
from anyattn.workbench._bench.running import DEFAULT_SECONDS
from anyattn.workbench._bench.suites import SUITES
from anyattn.workbench._tune.managing import remove_tuning_records, tuning_records
from anyattn.workbench._tune.running import cases_of, tune
from anyattn.workbench._tune.session import likeness_of_case

HELP = "search for faster tiles, and keep them for later calls"

_OF_A_SEARCH = ("threads", "max_seconds", "max_gigabytes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Each flag of a search is stored under the name of `tune`'s argument."""
    add = parser.add_argument
    add("problems", nargs="*", metavar="PROBLEM", help=PROBLEM_HELP)
    add("--problems", dest="problems_file", metavar="FILE.csv", help="a file of problems")
    add("--suite", metavar="NAME", help=", ".join(SUITES))
    for flag in ("group", "case", "dtype"):
        text = f"as for `anyattn bench --{flag}`; repeatable"
        add(f"--{flag}", dest=f"{flag}s", action="append", default=[], metavar="NAME", help=text)
    add("--backend", metavar="B", help="cpu, triton, webgpu or iree (default: cpu)")
    add("--backward", action="store_true", help="tune the calls that need gradients")
    add_threads(parser)
    add("--max-seconds", type=float, metavar="S",
        help=f"the time for each problem (default: {DEFAULT_SECONDS:g})")  # fmt: skip
    add("--max-gigabytes", type=float, metavar="GB",
        help="skip a problem that would need more (default: half of the memory)")  # fmt: skip
    add_problem_options(parser)
    add = parser.add_argument_group("records, instead of a search").add_argument
    add("--list", action="store_true", help="list them, or those that the problems would use")
    add("--remove", action="store_true", help="remove those that the problems would use")
    add("--remove-all", action="store_true", help="remove all, or all of one --backend")


def execute(options: argparse.Namespace) -> int:
    arguments = dict(vars(options))
    actions = [name for name in ("list", "remove", "remove_all") if arguments.pop(name)]
    if not actions:
        return 0 if tune(**arguments, verbose=True).ok else 1
    given = actions + [name for name in _OF_A_SEARCH if arguments[name] is not None]
    if len(given) > 1:
        first, second = (f"--{name.replace('_', '-')}" for name in given[:2])
        raise InputError(f"{first} cannot go with {second}")
    records = _chosen_records(options)
    for record in records:
        print(f"{record.calls.backend} on {record.calls.device}: {record.calls}\n  {record}")
    if options.list:
        print(f"records listed from {store.path()}: {len(records)}")
    else:
        print(f"records removed: {remove_tuning_records(records)}")
    return 0


def _chosen_records(options: argparse.Namespace) -> list[TuningRecord]:
    choice = Choice(*(getattr(options, name) for name in Choice._fields))
    backend = backend_name(options.backend)
    if not (any(choice) or options.backward or options.remove):
        return [it for it in tuning_records() if not options.backend or it.calls.backend == backend]
    if options.remove_all:
        raise InputError("--remove-all takes no problems; use --remove")
    cases, _ = cases_of(choice, backend, options.backward)
    wanted = {likeness_of_case(case, backend) for case in cases}
    return [it for it in tuning_records() if it.calls in wanted]
