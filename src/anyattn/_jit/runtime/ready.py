"""Lets generated code start threads that Python has started before, and so spare its 4 us."""

from __future__ import annotations

import ctypes
import os

from anyattn._jit.flow import Variable, call, result_of, when
from anyattn._jit.ir import I1, I32, I64, POINTER, Value, constant
from anyattn._jit.loader import keep_forever
from anyattn._jit.memory import Record

# A function is null until a call through Python has used it.
TEAMS = Record(
    openmp_size=I64,
    omp_get_max_threads=POINTER,
    GOMP_parallel=POINTER,
    pool=POINTER,
    share=POINTER,
    helpers=I64,
)

_teams = keep_forever((ctypes.c_int64 * len(TEAMS.fields))())
ADDRESS = ctypes.addressof(_teams)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: ctypes.memset(ADDRESS, 0, TEAMS.size))


def note(**fields: int) -> None:
    """They are written in order, so the one that says a team is ready comes last."""
    for name, value in fields.items():
        _teams[TEAMS.offsets[name] // 8] = value


def run_if_ready(
    address: Value, entry: Value, job: Value, workers: Value, beside_torch: Value
) -> Value:
    """Generated code that runs `entry(job)` as `team.run` would. Says whether it could."""
    teams, has_run = TEAMS.at(address), Variable(workers.equals(1))
    with when(has_run.value):
        call(entry, job)
    size = teams.openmp_size
    with when(~has_run.value & beside_torch & (size >= workers)):
        # PyTorch sets each thread's size when that thread first asks for it.
        with when(result_of(I32, teams.omp_get_max_threads).to(I64).equals(size)):
            call(teams.GOMP_parallel, entry, job, size.to(I32), constant(I32, 0))
            has_run.set(constant(I1, 1))
    with when(~has_run.value & ~beside_torch & (teams.helpers >= workers - 1)):
        call(teams.share, teams.pool, entry, job, workers - 1)
        has_run.set(constant(I1, 1))
    return has_run.value
