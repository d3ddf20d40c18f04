"""The sharing of work among threads, seen through a kernel that only keeps a tally."""

import os
from dataclasses import dataclass

import numpy as np
import pytest
from optional import require
from processes import linux_only, run_isolated
from support import assert_matches_reference, random_qkv

import anyattn
from anyattn._jit.flow import loop, repeat
from anyattn._jit.ir import I64, POINTER, minimum
from anyattn._jit.loader import load
from anyattn._jit.memory import Atomic, Buffer, Record
from anyattn._jit.processor import pause
from anyattn._jit.runtime import pool, team
from anyattn._jit.runtime.worker import ENTRY, HEADER, claims, define_worker
from anyattn._jit.target import host_target

JOB = HEADER + Record(visits=POINTER, most=I64, quorum=I64, arrived=I64)


@dataclass(frozen=True)
class Tally:
    """No thread starts before `quorum` of them have arrived."""

    def emit(self):
        define_worker(self._work)

    def _work(self, address, scratch):
        job = JOB.at(address)
        job.atomic("arrived").add(1)
        with repeat() as waiting:
            waiting.only_while(job.atomic("arrived").get() < job.quorum)
            pause()
        with claims(job, lambda start, share: start + minimum(share, job.most)) as units:
            with loop(*units) as unit:
                Atomic(Buffer(job.visits, I64).at(unit)).add(1)


def check_tally(threads, units=1000, most=4, quorum=1, seconds=0.1):
    visits = np.zeros(units + 1, "int64")
    fields = {"workers": threads, "units": units, "visits": visits.ctypes.data}
    fields = dict.fromkeys(JOB.fields, 0) | fields | {"most": most, "quorum": quorum}
    job = np.frombuffer(JOB.pack(fields), "int64").copy()
    entry = load(Tally(), host_target(), ENTRY)[ENTRY]
    team.run(entry, job.ctypes.data, threads, seconds, (job, visits), beside_torch=True)
    assert visits.tolist() == [1] * units + [0]


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
@pytest.mark.parametrize("seconds", [0.1, 1000], ids=["short", "interruptible"])
def test_every_unit_is_done_once(threads, seconds):
    for shape in [(0, 1), (1, 1), (7, 3), (1000, 1), (1001, 5), (5000, 5000)]:
        check_tally(threads, *shape, seconds=seconds)


def native_threads():
    return len(os.listdir("/proc/self/task"))


def meet_on_the_pool():
    before = native_threads()
    anyattn.set_num_threads(8)
    anyattn.attention(*np.ones((3, 8, 4, 8), "float32"))
    assert native_threads() == before, "a tiny job started threads"
    for threads in [2, 4, 3, 4, 2] * 4:
        check_tally(threads, quorum=threads)
    assert native_threads() == before + 3
    # Helpers are caught spinning, falling asleep and asleep.
    for turn in range(2000):
        sum(range(turn * 37 % 20_000))
        check_tally(2 + turn % 3, units=16, quorum=1 + (turn % 50 == 0))


@linux_only
def test_the_pool_grows_on_demand_and_wakes_every_helper():
    run_isolated(meet_on_the_pool)


def meet_on_pytorchs_threads():
    import torch

    torch.set_num_threads(3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "run", None)
        for threads in (3, 2, 3):
            check_tally(threads, quorum=threads)
            assert torch.ones(1 << 20).sum() == 1 << 20
    check_tally(5, quorum=5)


@linux_only
def test_pytorchs_threads_are_borrowed_when_there_are_enough():
    require("torch")
    run_isolated(meet_on_pytorchs_threads)


def work_where_no_thread_starts():
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    pool._start_thread = lambda *_: pool._NO_THREAD
    check_tally(4)
    pytest.MonkeyPatch().setattr("threading.Thread.start", refuse)
    check_tally(4, seconds=1000)


def test_the_caller_works_alone_if_no_thread_can_start():
    run_isolated(work_where_no_thread_starts)


def test_threads_beyond_the_processors_do_not_keep_ctrl_c_waiting(monkeypatch):
    monkeypatch.setattr(team, "usable_cores", lambda: 2)
    monkeypatch.setattr(pool, "run", None)
    check_tally(64, seconds=20)


def start_threads_without_python(kind):
    inputs = random_qkv(1, 3000, heads=8)
    expected = assert_matches_reference(*inputs)
    if kind == "torch":
        import torch

        torch.set_num_threads(3)
        inputs = [torch.from_numpy(array) for array in inputs]
    anyattn.set_num_threads(3)
    for call in range(6):
        np.testing.assert_array_equal(anyattn.attention(*inputs), expected)
        if call == 2:
            team.run = None


@linux_only
@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_a_warm_call_starts_its_threads_from_generated_code(kind):
    require(kind)
    run_isolated(start_threads_without_python, kind)
