"""Runs a kernel on as many threads as its work is worth."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable
from typing import NamedTuple

from anyattn.codegen.compiler import Program
from anyattn.codegen.loader import load
from anyattn.codegen.memory import Record, round_up
from anyattn.codegen.target import Target
from anyattn.runtime import openmp, pool, workspace
from anyattn.runtime.threads import get_num_threads
from anyattn.runtime.worker import COUNTERS, ENTRY, HEADER
from anyattn.runtime.workspace import Workspace

_SECONDS_WORTH_A_THREAD = 8e-6
_SECONDS_WORTH_INTERRUPTING = 0.4
_ALIGNMENT = 128

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Work(NamedTuple):
    """The size of a job."""

    units: int
    """Pieces of work, which threads claim in order."""
    most_units: int
    """The most in one task."""
    seconds: float
    """A rough time on one thread."""
    scratch_size: int = 0
    """Bytes for each thread."""
    shared_size: int = 0
    """Bytes for all threads together."""
    zeroed_size: int = 0
    """How many of the shared bytes start as zeros."""


class Job:
    """A kernel with everything fixed but the fields of `per_call`. It is compiled on first use."""

    def __init__(
        self, program: Program, target: Target, work: Work, per_call: Record, fixed: bytes
    ) -> None:
        self.program, self.target, self.work = program, target, work
        self._fixed = fixed
        layout = struct.Struct(f"={COUNTERS.size}x{HEADER.format}{per_call.format}{len(fixed)}s")
        self._pack = layout.pack_into
        self._shared_at = round_up(layout.size, _ALIGNMENT)
        self._scratch_at = self._shared_at + round_up(work.shared_size, _ALIGNMENT)
        self._scratch_size = round_up(work.scratch_size, _ALIGNMENT)
        self._useful_workers = max(1, min(work.units, int(work.seconds / _SECONDS_WORTH_A_THREAD)))
        self._entry: tuple[int, Callable[[int], None]] | None = None

    def workers(self) -> int:
        return 1 if self._useful_workers == 1 else min(self._useful_workers, get_num_threads())

    def run(self, owners: object, *per_call: float) -> None:
        """`owners` holds every array whose address is passed."""
        if self._entry is None:
            address = load(self.program, self.target, ENTRY)
            self._entry = address, _Entry(address)
        address, entry = self._entry
        work, workers = self.work, self.workers()
        space = workspace.take(self._scratch_at + workers * self._scratch_size)
        job = space.address
        shared, scratch = job + self._shared_at, job + self._scratch_at
        self._pack(
            space.bytes, 0, workers, work.units, work.most_units, shared, scratch,
            self._scratch_size, *per_call, self._fixed,
        )  # fmt: skip
        if work.zeroed_size:
            ctypes.memset(shared, 0, work.zeroed_size)
        if work.seconds > workers * _SECONDS_WORTH_INTERRUPTING and _receives_signals():
            _run_interruptibly(entry, space, workers, owners)
        elif workers == 1:
            entry(job)
        elif not openmp.run(address, job, workers):
            pool.run(address, job, workers)
        workspace.give_back(space)


def _receives_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


def _run_interruptibly(
    entry: Callable[[int], None], space: Workspace, workers: int, owners: object
) -> None:
    """Works on new threads while this one waits in Python, where Ctrl-C can reach it."""

    def work(done: threading.Event, owners: object) -> None:
        # `owners` stays alive here even if a second interrupt ends the wait below.
        entered.append(done)
        entry(space.address)
        done.set()

    running: list[threading.Event] = []
    entered: list[threading.Event] = []
    try:
        for _ in range(workers):
            done = threading.Event()
            try:
                threading.Thread(target=work, args=(done, owners), daemon=True).start()
            except RuntimeError:  # No more threads may start.
                entry(space.address)
                break
            running.append(done)
        for done in running:
            # Windows delivers no signal during an endless wait.
            while not done.wait(0.1):
                pass
    except BaseException:
        struct.pack_into("=q", space.bytes, COUNTERS.offsets["cancelled"], 1)
        # A thread that enters later finds the job cancelled, and writes nothing.
        for done in entered:
            done.wait()
        raise
