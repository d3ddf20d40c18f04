"""Plans that follow the tuning records."""

from __future__ import annotations

from dataclasses import replace

from anyattn._backends.protocol import (
    Backend,
    Explanation,
    Plan,
    Tiles,
    TunedTiles,
)
from anyattn._backends.records import store
from anyattn._backends.records.model import TuningRecord, likeness_of
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments

_DEFAULT = Tiles()


def recorded_plan(backend: Backend, problem: Problem) -> Plan:
    """The back end's own plan, unless a record applies."""
    records = store.in_use(backend.name)
    if not records:
        return backend.plan(problem, _DEFAULT)
    if backend.plan_by_sequence:
        tuned = (
            TunedTiles(calls.most_queries, it.tiles, it.fewest_heads, str(it))
            for calls, it in records.items()
            if it.tiles != _DEFAULT and calls == likeness_of(backend, problem, calls.most_queries)
        )
        return backend.plan_by_sequence(problem, tuple(tuned))
    queries = problem.queries
    if problem.ragged and problem.ragged.packed_queries:
        # The lengths may be on the device, where a call must not wait for them.
        queries = -(-problem.q.shape[2] // max(problem.batch, 1))
    record = records.get(likeness_of(backend, problem, queries))
    if record is None or record.tiles == _DEFAULT:
        return backend.plan(problem, _DEFAULT)
    return _Recorded(backend.plan(problem, record.tiles), record)


class _Recorded:
    def __init__(self, plan: Plan, record: TuningRecord) -> None:
        # The plan's own methods, so that a warm call goes through nothing more.
        self.run, self.backward = plan.run, plan.backward
        self._plan, self._record = plan, record

    def explain(self, inputs: Arguments) -> Explanation:
        return replace(self._plan.explain(inputs), record=str(self._record))
