"""Gathers a run's cases from names, a file and a suite."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

from anyattn._core.checks import flag, shown
from anyattn._core.dtypes import DType
from anyattn._core.errors import InputError
from anyattn._problem.cases import Case, dtype_name, dtype_named, parse_problem, problem_name
from anyattn.workbench._bench.files.problems import read_problems
from anyattn.workbench._bench.files.sheets import path_text
from anyattn.workbench._bench.suites import SUITES, Suite, select, without_pytorch
from anyattn.workbench._bench.values import count, texts


class Choice(NamedTuple):
    problems: Sequence[str]
    problems_file: str | None
    causal: bool
    heads: int | None
    kv_heads: int | None
    dtypes: Sequence[str]
    suite: str | None
    groups: Sequence[str]
    cases: Sequence[str]

    @classmethod
    def checked(cls, **given: object) -> Choice:
        """From a caller's arguments, which have the fields' names."""
        file, suite = given["problems_file"], given["suite"]
        return cls(
            problems=texts("problems", given["problems"]),
            problems_file=None if file is None else path_text("problems_file", file),
            causal=flag("causal", given["causal"]),
            heads=count("heads", given["heads"]),
            kv_heads=count("kv_heads", given["kv_heads"]),
            dtypes=texts("dtypes", given["dtypes"]),
            suite=None if suite is None else str(suite),
            groups=texts("groups", given["groups"]),
            cases=texts("cases", given["cases"]),
        )


def choose(choice: Choice, backend: str) -> tuple[Suite, list[str]]:
    """The suite to run, and a note on each thing that was left out or not used."""
    own, notes = _own_cases(choice)
    if own and not choice.suite:
        if choice.groups or choice.cases:
            raise InputError("--group and --case choose from a suite; add --suite")
        suite = Suite(own)
    elif (name := choice.suite or "models") in SUITES:
        suite = select(SUITES[name], choice.groups, choice.cases)
        suite = suite._replace(cases=own + suite.cases)
    else:
        raise InputError(f"the suite must be one of {', '.join(SUITES)}, gpu; got {shown(name)}")
    lacks_pytorch = suite != without_pytorch(suite) and not find_spec("torch")
    if lacks_pytorch:
        groups = [case.group for case in suite.cases if case.training or case.device]
        groups = list(dict.fromkeys(groups)) + [it for it in suite.fresh_groups if it == "ring"]
        notes.append(
            f"Left out, without torch (pip install 'anyattn[torch]'): {', '.join(groups)}"
        )
        suite = without_pytorch(suite)
    dtypes = [dtype_named(name) for name in choice.dtypes]
    if suite.fresh_groups and (dtypes or backend != "cpu"):
        groups = ", ".join(suite.fresh_groups)
        notes.append(f"Left out, as they run only in float32 on the cpu back end: {groups}")
        suite = suite._replace(fresh_groups=())
    if dtypes:
        if fixed := [case.name for case in suite.cases if case.variant or case.training]:
            notes.append(f"Left out, as they run only in their own dtype: {', '.join(fixed)}")
        free = (case for case in suite.cases if not (case.variant or case.training))
        retyped = (_in_dtype(case, dtype) for case in free for dtype in dtypes)
        suite = suite._replace(cases=tuple(dict.fromkeys(retyped)))
    # The flags are not at fault where a missing extra leaves nothing.
    if not (suite.cases or suite.fresh_groups or lacks_pytorch):
        raise InputError(f"nothing is left to measure. {'. '.join(notes)}")
    return suite, notes


def _own_cases(choice: Choice) -> tuple[tuple[Case, ...], list[str]]:
    heads, kv_heads, causal = choice.heads, choice.kv_heads, choice.causal
    for name in choice.problems:
        if name.lower().endswith((".csv", ".tsv")):
            raise InputError(f"{shown(name)} is not a problem name; a file goes after --problems")
    cases = [
        parse_problem(it, heads=heads, kv_heads=kv_heads, causal=causal) for it in choice.problems
    ]
    unused: list[str] = []
    if choice.problems_file is not None:
        listed, unused = read_problems(choice.problems_file, heads, kv_heads, causal)
        cases += listed
    if not cases and (causal or heads or kv_heads):
        raise InputError("--causal, --heads and --kv-heads apply to a PROBLEM, and none is given")
    return tuple(cases), [f"Columns not used: {', '.join(unused)}"] if unused else []


def _in_dtype(case: Case, dtype: DType) -> Case:
    if dtype == case.dtype:
        return case
    retyped = replace(case, dtype=dtype)
    if problem_name(case).rpartition("x")[0].removeprefix("attention_") in case.name.lower():
        return replace(retyped, name=problem_name(retyped))
    stem = case.name.removesuffix(f"-{dtype_name(case.dtype)}")
    return replace(retyped, name=f"{stem}-{dtype_name(dtype)}")
