"""Gathers a run's cases from names, a file and a suite, and picks its back end."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

from anyattn._backends import dispatch
from anyattn._backends.protocol import Backend
from anyattn._core.checks import flag, shown
from anyattn._core.dtypes import DType
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._problem.cases import Case, dtype_name, dtype_named, parse_problem, problem_name
from anyattn.workbench._bench.files.problems import read_problems
from anyattn.workbench._bench.suites import RING, SUITES, Suite
from anyattn.workbench._checks import Path, count, texts

_MOST_CHOICES_SHOWN = 24


class Choice(NamedTuple):
    """The arguments that choose problems and a back end, not yet checked."""

    problems: str | Iterable[str]
    problems_file: Path | None
    causal: bool
    heads: int | None
    kv_heads: int | None
    dtypes: str | Iterable[str]
    suite: str | None
    groups: str | Iterable[str]
    cases: str | Iterable[str]
    columns: Mapping[str, object] | None
    backend: str | None = None
    target: str | None = None


def gather(choice: Choice) -> tuple[Suite, list[str]]:
    """The suite, and a note on each thing left out or not used."""
    dtypes = [dtype_named(name) for name in texts("dtypes", choice.dtypes)]
    own, notes = _own_cases(choice, dtypes[0] if dtypes else None)
    groups, names = texts("groups", choice.groups), texts("cases", choice.cases)
    if own and not choice.suite:
        if groups or names:
            raise InputError("--group and --case choose from a suite; add --suite")
        suite = Suite(own)
    elif (name := str(choice.suite or "models")) in SUITES:
        suite = select(SUITES[name], groups, names)
        suite = suite._replace(cases=own + suite.cases)
    else:
        raise InputError(f"the suite must be one of {', '.join(SUITES)}; got {shown(name)}")
    if dtypes:
        fixed = [it for it in suite.cases if it.variant or it.training]
        suite = _leave_out(suite, notes, "they run only in their own dtype", fixed, ())
        retyped = (_in_dtype(case, dtype) for case in suite.cases for dtype in dtypes)
        suite = suite._replace(cases=tuple(dict.fromkeys(retyped)))
    return suite, notes


def choose(choice: Choice) -> tuple[Suite, Backend, list[str]]:
    """As `gather`, with a back end that runs here."""
    suite, notes = gather(choice)
    backend = _backend(choice, suite)
    if choice.dtypes or backend is not dispatch.backend_for(None):
        why = "they run only in float32 on the default back end"
        suite = _leave_out(suite, notes, why, (), suite.fresh_groups)
    if not (suite.cases or suite.fresh_groups):
        raise InputError(f"nothing is left to measure. {'. '.join(notes)}")
    # The flags are not at fault where a missing extra leaves nothing.
    if not find_spec("torch"):
        suite = _leave_out(
            suite,
            notes,
            "torch is not installed (pip install 'anyattn[torch]')",
            [it for it in suite.cases if it.training or it.device],
            [it for it in suite.fresh_groups if it == RING],
        )
    return suite, backend, notes


def _leave_out(
    suite: Suite, notes: list[str], why: str, cases: Sequence[Case], fresh_groups: Sequence[str]
) -> Suite:
    if left := [*(it.name for it in cases), *fresh_groups]:
        notes.append(f"Left out, as {why}: {', '.join(left)}")
    return suite._replace(
        cases=tuple(it for it in suite.cases if it not in cases),
        fresh_groups=tuple(it for it in suite.fresh_groups if it not in fresh_groups),
    )


def _backend(choice: Choice, suite: Suite) -> Backend:
    backend = dispatch.backend_for(choice.backend, suite.device)
    if choice.target is not None:
        if not backend.for_target:
            able = " or ".join(it.name for it in dispatch.BACKENDS.values() if it.for_target)
            raise InputError(f"--target needs --backend {able}")
        backend = backend.for_target(choice.target)
    device = backend.array_device()
    if suite.device != "cpu" and not device.startswith(suite.device):
        raise InputError(
            f"the {choice.suite} suite needs a GPU that PyTorch can use, and the "
            f'"{backend.name}" back end has none here'
        )
    if missing := backend.why_not_here(device):
        raise UnsupportedError(f'the "{backend.name}" back end does not support {missing}')
    return backend


def select(suite: Suite, groups: Sequence[str], names: Sequence[str]) -> Suite:
    """The cases in any of `groups` or with any of `names`; with neither, the whole suite."""
    if not groups and not names:
        return suite
    known_groups = [*(case.group for case in suite.cases), *suite.fresh_groups]
    _check_known("group", groups, known_groups)
    _check_known("case", names, [case.name for case in suite.cases])
    cases = tuple(case for case in suite.cases if case.group in groups or case.name in names)
    fresh_groups = tuple(group for group in suite.fresh_groups if group in groups)
    return suite._replace(cases=cases, fresh_groups=fresh_groups)


def _check_known(kind: str, wanted: Sequence[str], known: Sequence[str]) -> None:
    for name in wanted:
        if name not in known:
            names = list(dict.fromkeys(known))
            if len(names) > _MOST_CHOICES_SHOWN:
                names = [*difflib.get_close_matches(name[:99], names, 5, 0), "and others like them"]
            choices = ", ".join(names)
            raise InputError(f"this suite has no {kind} {shown(name)}; choose from {choices}")


def _own_cases(choice: Choice, dtype: DType | None) -> tuple[tuple[Case, ...], list[str]]:
    heads, kv_heads = count("heads", choice.heads), count("kv_heads", choice.kv_heads)
    names, causal = texts("problems", choice.problems), flag("causal", choice.causal)
    for name in names:
        if name.lower().endswith((".csv", ".tsv")):
            raise InputError(f"{shown(name)} is not a problem name; a file goes after --problems")
    cases = [
        parse_problem(it, heads=heads, kv_heads=kv_heads, causal=causal, dtype=dtype)
        for it in names
    ]
    if not isinstance(choice.columns, Mapping | None):
        raise InputError(f"columns must map headings to values, got {shown(choice.columns)}")
    columns = {
        str(name): "" if it is None else str(it) for name, it in (choice.columns or {}).items()
    }
    notes: list[str] = []
    if choice.problems_file is not None:
        listed, notes = read_problems(
            choice.problems_file, heads, kv_heads, causal, columns=columns, dtype=dtype
        )
        cases += listed
    elif columns:
        raise InputError("--set applies to the file of --problems, and none is given")
    if not cases and (causal or heads or kv_heads):
        raise InputError("--causal, --heads and --kv-heads apply to a PROBLEM, and none is given")
    return tuple(cases), notes


def _in_dtype(case: Case, dtype: DType) -> Case:
    if dtype == case.dtype:
        return case
    retyped = replace(case, dtype=dtype)
    if problem_name(case).rpartition("x")[0].removeprefix("attention_") in case.name.lower():
        return replace(retyped, name=problem_name(retyped))
    stem = case.name.removesuffix(f"-{dtype_name(case.dtype)}")
    return replace(retyped, name=f"{stem}-{dtype_name(dtype)}")
