"""Runs the suites that take a `backend` on the back ends that are slow or partial.

Such a back end has a file `backend_rules/NAME.py` that sets `RULES = Rules("NAME", ...)`. A test or
a call is left out, with its reason in the report, only by those rules. To write one:

- List what the back end lacks in `lacks`, and the promises that it does not make in `not_promised`.
  These become expected failures.
- Make it fit CI's time with `runs_every_test` and `within_budget`. Unless ANYATTN_TEST_ALL=1, it
  runs the tests marked `every_case`, which nothing may leave out, and those of `chosen_cases.py`.
- Ask for its tools in `set_up`, never on import. In CI, only missing hardware may skip a test.
"""

import importlib
import os
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, wraps
from pathlib import Path

import chosen_cases
import hypothesis
import pytest

import anyattn

TEST_ALL = os.environ.get("ANYATTN_TEST_ALL") == "1"
_reasons_for_rejecting = []


@dataclass(frozen=True)
class Rules:
    backend: str
    lacks: str
    """Matches what follows "does not support". Any other `UnsupportedError` fails its test."""
    not_promised: dict[str, str] = field(default_factory=dict)
    """Names of tests, each with the reason why it is not run."""
    runs_every_test: bool = True
    """Whether it can afford a case of each test that `cases` does not name."""
    cases: dict[str, list[str]] = field(default_factory=lambda: chosen_cases.EVERYWHERE)
    """Those that it always runs, by the place of their test."""
    context: Callable = lambda item: nullcontext()
    """Makes the context in which a test runs."""
    set_up: Callable = lambda monkeypatch: None
    """Runs before each test."""
    adapt: Callable = lambda function: function
    """Wraps a public call, for a back end that does not take the tests' NumPy arrays."""

    def refuses(self, feature):
        return bool(re.fullmatch(self.lacks, feature))

    def route(self, function):
        """`function`, under these rules whenever it is called for this back end."""
        adapted = self.adapt(function)

        @wraps(function)
        def call(*arguments, **options):
            if options.get("backend") != self.backend:
                return function(*arguments, **options)
            try:
                return adapted(*arguments, **options)
            except anyattn.UnsupportedError as error:
                if lacking := re.search(f"does not support ({self.lacks})(;|$)", str(error)):
                    leave_out(f'the "{self.backend}" back end lacks {lacking[1]}')
                raise

        return call


@cache
def all_rules():
    files = sorted(Path(__file__).with_name("backend_rules").glob("*.py"))
    return {it.stem: importlib.import_module(f"backend_rules.{it.stem}").RULES for it in files}


def lacks(backend, what):
    return backend in all_rules() and all_rules()[backend].refuses(what)


def rules_of(item):
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    return all_rules().get(backend) if isinstance(backend, str) else None


def deselect(config, items):
    """Marks the tests that the rules leave out, and keeps only the chosen cases."""
    cases = defaultdict(list)
    for item in items:
        if rules := rules_of(item):
            cases[rules.backend, _place(item)].append(item)
            if reason := rules.not_promised.get(item.originalname):
                item.add_marker(pytest.mark.xfail(reason=reason, run=False))
    if config.args_source == config.ArgsSource.TESTPATHS and not config.getoption("lf", False):
        _check_choices(cases)
    dropped = set()
    for (backend, place), found in cases.items():
        if not (TEST_ALL or _is_asked_for(config, found[0])):
            dropped |= set(found) - set(_chosen(all_rules()[backend], place, found))
    if dropped:
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]


def _place(item):
    file = f"{item.path.parent.name}/{item.path.stem.removeprefix('test_')}"
    return f"{file}::{item.originalname.removeprefix('test_')}"


def _case(item):
    return re.sub(rf"\b{rules_of(item).backend}\b-?", "", item.callspec.id, count=1)


def _is_asked_for(config, item):
    return any(argument.endswith(f"{item.path.name}::{item.name}") for argument in config.args)


def _chosen(rules, place, cases):
    if cases[0].get_closest_marker("every_case"):
        return cases
    named = rules.cases.get(place)
    if not named and (not rules.runs_every_test or place in chosen_cases.REPLACED):
        return []
    if named := named or chosen_cases.IN_PLACE_OF_THE_FIRST.get(place):
        return [item for item in cases if _case(item) in named]
    return [min(cases, key=lambda item: "float64" in item.name)]


def _check_choices(cases):
    """A case that was renamed must not drop out of the run unnoticed."""
    lists = (chosen_cases.IN_PLACE_OF_THE_FIRST, *(it.cases for it in all_rules().values()))
    named = [*((it, ()) for it in chosen_cases.REPLACED), *(x for it in lists for x in it.items())]
    found = {place: set(map(_case, items)) for (_, place), items in cases.items()}
    files = {place.partition("::")[0] for place in found}  # Without PyTorch some are skipped.
    for place, wanted in named:
        exists = place in found and found[place].issuperset(wanted)
        if not exists and place.partition("::")[0] in files:
            raise pytest.UsageError(f"chosen_cases.py names what no test has: {place} {wanted}")


@contextmanager
def in_full(item):
    """A test that stands for many others fails where another would be left out."""
    try:
        yield
    except (pytest.skip.Exception, pytest.xfail.Exception) as outcome:
        if item.get_closest_marker("every_case"):
            pytest.fail(f"this test must run in full, but: {outcome}")
        raise


def route_calls(monkeypatch, item):
    """Returns the context in which the test must run."""
    if not (rules := rules_of(item)):
        return nullcontext()
    rules.set_up(monkeypatch)
    for name in ("attention", "varlen_attention", "paged_attention", "explain"):
        monkeypatch.setattr(anyattn, name, rules.route(getattr(anyattn, name)))
    return rules.context(item)


def leave_out(reason, outcome=pytest.xfail):
    """What the back end cannot do is an expected failure. Only the lack of a GPU skips."""
    if hypothesis.currently_in_test_context():
        _reasons_for_rejecting.append(reason)
        hypothesis.reject()
    outcome(reason)


@contextmanager
def expecting_rejections():
    """A property test that has too few examples left under the rules is an expected failure."""
    _reasons_for_rejecting.clear()
    try:
        yield
    except (hypothesis.errors.FailedHealthCheck, hypothesis.errors.Unsatisfiable):
        if not _reasons_for_rejecting:
            raise
        pytest.xfail(_reasons_for_rejecting[-1])


def within_budget(method, cost, limit, unit, outcome=pytest.skip, rest="needs a GPU"):
    """A plan's `method`, which ends its test once the `cost(plan)` of its calls passes `limit`."""
    spent = 0

    def call_if_affordable(plan, *arguments):
        nonlocal spent
        if cost(plan) > limit:
            leave_out(f"a call of over {limit} {unit} {rest}", outcome)
        spent += cost(plan)
        if spent > limit:
            outcome(f"passed as far as the first {limit} {unit}, and the rest {rest}")
        return method(plan, *arguments)

    return call_if_affordable
