"""Validates a call in Python, and finds its plan.

A warm call on the CPU does without this, unless the native entry refuses it and it needs words.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any, NamedTuple

from anyattn._backends import dispatch
from anyattn._backends.cpu.execution import CpuPlan
from anyattn._backends.protocol import Plan
from anyattn._call.parsing import borrow, on_host, parsed
from anyattn._core.arrays import Array
from anyattn._core.errors import InputError
from anyattn._problem import sequences
from anyattn._problem.model import Problem, request_of
from anyattn._problem.options import (
    FUNCTIONS,
    INTEGER_ARRAYS,
    Arguments,
    Kind,
    names_of,
    replaced,
)
from anyattn._problem.validate import check_separate

_INTEGERS, _PER_BATCH = names_of(*INTEGER_ARRAYS), names_of(Kind.PER_BATCH)
_integers_of = attrgetter(*_INTEGERS)


class Call(NamedTuple):
    """A checked call, ready to run."""

    problem: Problem
    plan: Plan
    inputs: Arguments
    out: Array | None

    @property
    def native_plan(self) -> CpuPlan | None:
        """Its plan, if later calls of its structure may go straight to the native entry."""
        plan = self.plan
        return plan if isinstance(plan, CpuPlan) and 0 not in self.problem.out.shape else None


def prepare_call(arguments: Arguments, *, training: bool = False) -> Call:
    given = parsed(arguments)
    device, out = given.q.form.device, given.out
    changes: dict[str, Any] = {}
    checks = given.validate
    if not checks and not dispatch.backend_for(given.backend, device).keeps_unchecked:
        checks = changes["validate"] = True
    for name, value in zip(_INTEGERS, _integers_of(given), strict=True):
        if value is not None:
            changes[name] = _fetched(name, value) if checks else _unchecked(name, value, device)
    inputs = replaced(given, changes) if changes else given
    problem, plan = dispatch.prepare(request_of(inputs), training)

    if problem.integers or out:
        for name in problem.integers:
            if name in _PER_BATCH:
                changes[name] = sequences.checked_per_batch(name, changes[name], problem)
        changes["out"] = None
        inputs = replaced(given, changes)
        if problem.is_ragged and checks:
            sequences.check_places(problem, inputs)
        sequences.check_alignment(problem, inputs)
    if checks and (indices := inputs.kv_indices):
        sequences.check_indices(problem, _distinct_on_host("kv_indices", indices))
    for name in FUNCTIONS:
        if function := getattr(inputs, name):
            _check_tables(name, function.tables, device)
    if out:
        check_separate(out, inputs)
    # Making a tuple directly takes half as long as its constructor does.
    return tuple.__new__(Call, (problem, plan, inputs, out))


def _fetched(name: str, value: Any) -> Any:
    values = value if type(value) is int else on_host(name, value)
    return values if name in _PER_BATCH else sequences.checked_table(name, values)


def _distinct_on_host(name: str, array: Array) -> Any:
    if array.form.device == "cpu":
        return array.to_numpy(array.form.without_repeats())
    return on_host(name, array.owner[tuple(map(slice, array.form.without_repeats().shape))])


def _unchecked(name: str, value: Any, device: str) -> Any:
    """Integers that are on the device stay there, unread. The kernels clamp them."""
    array = borrow(name, value) if hasattr(value, "__dlpack__") else None
    if array and array.form.device == device:
        if array.form.dtype.kind != "int":
            raise InputError(f"{name} must hold integers, got dtype {array.form.dtype}")
        return array
    if name not in _PER_BATCH:
        raise InputError(f"with validate=False, {name} must be an array on {device}")
    return _fetched(name, value)


def _check_tables(name: str, tables: tuple[Array, ...], device: str) -> None:
    for table in tables:
        if table.form.device not in ("cpu", device):
            raise InputError(
                f"an array in {name} is on device {table.form.device} and q on {device}; "
                "move them to one"
            )
