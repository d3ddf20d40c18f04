"""Plans that follow the tuning records."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from anyattn._backends.protocol import (
    Backend,
    Explanation,
    Gradients,
    Plan,
    Results,
    Tiles,
    TunedTiles,
    query_class,
)
from anyattn._backends.records import store
from anyattn._backends.records.model import TuningRecord, likeness_of
from anyattn._core.arrays import Array
from anyattn._problem.model import Inputs, Problem

_DEFAULT = Tiles()


def recorded_plan(name: str, backend: Backend, problem: Problem) -> Plan:
    """The back end's own plan, unless a record applies."""
    records = store.in_use(name)
    if not records:
        return backend.plan(problem, _DEFAULT)
    if plan_by_sequence := getattr(backend, "plan_by_sequence", None):
        tuned = (
            TunedTiles(calls.most_queries, record.tiles, record.fewest_heads, str(record))
            for calls, record in records.items()
            if record.tiles != _DEFAULT and calls == likeness_of(name, problem, calls.most_queries)
        )
        by_sequence: Plan = plan_by_sequence(problem, tuple(tuned))
        return by_sequence
    queries = problem.queries
    if problem.ragged and problem.ragged.packed_queries:
        if name == "iree":
            return _BySequence(
                lambda count: _tiles(records.get(likeness_of(name, problem, count))),
                lambda tiles: backend.plan(problem, tiles),
            )
        # The lengths may be on the device, where a call must not wait for them.
        queries = -(-problem.q.shape[2] // max(problem.batch, 1))
    record = records.get(likeness_of(name, problem, queries))
    tiles = _tiles(record)
    plan = backend.plan(problem, tiles)
    return _Recorded(plan, record) if record and tiles != _DEFAULT else plan


def _tiles(record: TuningRecord | None) -> Tiles:
    return _DEFAULT if record is None else record.tiles


class _Recorded:
    def __init__(self, plan: Plan, record: TuningRecord) -> None:
        # The plan's own methods, so that a warm call goes through nothing more.
        self.run, self.backward = plan.run, plan.backward
        self._plan, self._record = plan, record

    def explain(self, inputs: Inputs) -> Explanation:
        return replace(self._plan.explain(inputs), record=str(self._record))


class _BySequence:
    """Gives each packed sequence the tiles that a call on it alone would get."""

    def __init__(self, tiles_for: Callable[[int], Tiles], plan: Callable[[Tiles], Plan]) -> None:
        self._tiles_for, self._plan = cache(tiles_for), cache(plan)

    def run(
        self, inputs: Inputs, out: Array, lse: Array | None, stats: Array | None = None
    ) -> None:
        for plan, part in self._parts(inputs):
            plan.run(part, out, lse, stats)

    def backward(self, inputs: Inputs, results: Results, gradients: Gradients) -> None:
        for plan, part in self._parts(inputs):
            plan.backward(part, results, gradients)

    def explain(self, inputs: Inputs) -> Explanation:
        raise AssertionError("only dense calls are explained")

    def _parts(self, inputs: Inputs) -> Iterator[tuple[Plan, Inputs]]:
        """In each part, the sequences of the other parts have no queries."""
        sequences = inputs.sequences
        assert sequences
        counts: dict[Tiles, list[int]] = {}
        rows = sequences.q_rows
        queries = rows if inputs.q_lengths is None else inputs.q_lengths
        # A sequence that is all padding needs a part too, which fills in its rows.
        for count in sorted(set(queries[rows > 0].tolist())):
            counts.setdefault(self._tiles_for(query_class(max(count, 1))), []).append(count)
        if len(counts) <= 1:
            yield self._plan(next(iter(counts), _DEFAULT)), inputs
            return
        for tiles, own in counts.items():
            is_own = np.isin(queries, own)
            part = inputs._replace(sequences=sequences._replace(q_rows=rows * is_own))
            if inputs.q_lengths is not None:
                part = part._replace(q_lengths=queries * is_own)
            yield self._plan(tiles), part
