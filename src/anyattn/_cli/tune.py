"""`anyattn tune`."""

from __future__ import annotations

import argparse

from anyattn._backends.dispatch import backend_name
from anyattn._backends.records import store
from anyattn._cli.common import add_choice
from anyattn._core.errors import InputError
from anyattn.workbench import TuningRecord, remove_tuning_records, tune, tuning_records
from anyattn.workbench._bench.choosing import Choice
from anyattn.workbench._tune.running import cases_of, likeness_of_case

HELP = "search for faster tiles, and keep them for later calls"

_OF_A_SEARCH = ("threads", "max_seconds", "max_gigabytes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Each flag of a search is stored under the name of `tune`'s argument."""
    add_choice(parser)
    parser.add_argument("--backward", action="store_true", help="tune the calls with gradients")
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
    if options.target and not (options.problems or options.problems_file or options.suite):
        raise InputError("--target chooses records only with a PROBLEM, --problems or --suite")
    if not (any(choice._replace(backend=None)) or options.backward or options.remove):
        name = backend_name(options.backend)
        return [it for it in tuning_records() if not options.backend or it.calls.backend == name]
    if options.remove_all:
        raise InputError("--remove-all takes no problems; use --remove")
    cases, backend, _ = cases_of(choice, options.backward)
    wanted = {likeness_of_case(case, backend) for case in cases}
    return [it for it in tuning_records() if it.calls in wanted]
