"""Picks a back end and a plan for a request, and remembers them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from anyattn._backends import cpu, iree, reference, triton, webgpu
from anyattn._backends.protocol import Backend, Explanation, Plan, Tiles, TunedTiles
from anyattn._backends.records import store
from anyattn._backends.records.model import TuningRecord, likeness_of
from anyattn._backends.sizes import mean_queries
from anyattn._core.checks import shown
from anyattn._core.errors import InputError, UnsupportedError
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments
from anyattn._problem.validate import validate

BACKENDS: dict[str, Backend] = {
    it.BACKEND.name: it.BACKEND for it in (cpu, reference, triton, webgpu, iree)
}
_BY_DEVICE = {kind: backend for backend in BACKENDS.values() for kind in backend.default_for}

by_structure: dict[Any, Any] = {}
"""What warm calls run. It is forgotten with the plans."""


@lru_cache(maxsize=256)
def prepare(request: Arguments, training: bool = False) -> tuple[Problem, Plan]:
    problem = validate(request, training)
    chosen, tiles = backend_for(request.backend, problem.q.device), request.tiles
    if missing := chosen.why_unsupported(problem):
        raise unsupported(chosen.name, missing, lambda other: other.why_unsupported(problem))
    return problem, chosen.plan(problem, tiles) if tiles else _recorded_plan(chosen, problem)


def forget_plans() -> None:
    """The next call reads the tuning records again."""
    store.forget()
    prepare.cache_clear()
    by_structure.clear()


def unsupported(
    name: str, missing: str, why_not: Callable[[Backend], str | None]
) -> UnsupportedError:
    able = [other for other, backend in BACKENDS.items() if not why_not(backend)]
    others = f"back ends that do: {', '.join(able)}" if able else "no back end does yet"
    return UnsupportedError(f'the "{name}" back end does not support {missing}; {others}')


def backend_for(name: object, device: str = "cpu") -> Backend:
    """The one of this name, or with None the one that arrays on `device` choose."""
    if name is None:
        return _BY_DEVICE.get(device.partition(":")[0], cpu.BACKEND)
    if isinstance(name, str) and name in BACKENDS:
        return BACKENDS[name]
    names = " or ".join(f'"{known}"' for known in BACKENDS)
    raise InputError(f"backend must be {names}, got {shown(name)}")


def backend_name(name: object) -> str:
    return backend_for(name).name


def recorded_tiles(backend: Backend, problem: Problem) -> Tiles:
    record = _record_for(backend, problem)
    return record.tiles if record else Tiles()


def _record_for(backend: Backend, problem: Problem) -> TuningRecord | None:
    return store.in_use(backend.name).get(likeness_of(backend, problem, mean_queries(problem)))


def _recorded_plan(backend: Backend, problem: Problem) -> Plan:
    """The back end's own plan, unless a record applies."""
    records = store.in_use(backend.name)
    if not records:
        return backend.plan(problem, Tiles())
    if backend.plan_by_sequence:
        tuned = (
            TunedTiles(calls.most_queries, it.tiles, it.fewest_heads, str(it))
            for calls, it in records.items()
            if it.tiles != Tiles() and calls == likeness_of(backend, problem, calls.most_queries)
        )
        return backend.plan_by_sequence(problem, tuple(tuned))
    record = _record_for(backend, problem)
    if record is None or record.tiles == Tiles():
        return backend.plan(problem, Tiles())
    return _Recorded(backend.plan(problem, record.tiles), record)


class _Recorded:
    def __init__(self, plan: Plan, record: TuningRecord) -> None:
        # The plan's own methods, so that a warm call goes through nothing more.
        self.run, self.backward = plan.run, plan.backward
        self.record = getattr(plan, "record", None)
        self._plan, self._record = plan, record

    def explain(self, inputs: Arguments) -> Explanation:
        return replace(self._plan.explain(inputs), record=str(self._record))
