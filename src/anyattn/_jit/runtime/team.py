"""Runs a job on several threads, and lets Ctrl-C stop a long one."""

from __future__ import annotations

import ctypes
import threading

from anyattn._jit.runtime import openmp, pool
from anyattn._jit.runtime.threads import usable_cores
from anyattn._jit.runtime.worker import HEADER

SECONDS_WORTH_INTERRUPTING = 0.4

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def run(
    entry: int, job: int, workers: int, seconds: float, owners: object, *, beside_torch: bool
) -> None:
    """Runs `entry(job)` on `workers` threads. `seconds` is its rough time on one.

    `owners` holds all the memory that the job points to. `beside_torch` says that the caller is
    computing with PyTorch, whose threads may then be borrowed.
    """
    if seconds > SECONDS_WORTH_INTERRUPTING and _must_wait_for_signals(seconds, workers):
        _run_interruptibly(entry, job, workers, owners)
    elif workers == 1:
        _Entry(entry)(job)
    elif not (beside_torch and openmp.run(entry, job, workers)):
        pool.run(entry, job, workers)


def _must_wait_for_signals(seconds: float, workers: int) -> bool:
    # Threads beyond the cores make a job no shorter.
    is_long = seconds > min(workers, usable_cores()) * SECONDS_WORTH_INTERRUPTING
    return is_long and threading.current_thread() is threading.main_thread()


def _run_interruptibly(entry: int, job: int, workers: int, owners: object) -> None:
    """Works on new threads while this one waits in Python, where Ctrl-C can reach it."""

    def work(done: threading.Event, owners: object) -> None:
        # `owners` stays alive here even if a second interrupt ends the wait below.
        entered.append(done)
        _Entry(entry)(job)
        done.set()

    running: list[threading.Event] = []
    entered: list[threading.Event] = []
    try:
        for _ in range(workers):
            done = threading.Event()
            try:
                threading.Thread(target=work, args=(done, owners), daemon=True).start()
            except RuntimeError:  # No more threads may start.
                _Entry(entry)(job)
                break
            running.append(done)
        for done in running:
            # Windows delivers no signal during an endless wait.
            while not done.wait(0.1):
                pass
    except BaseException:
        ctypes.c_int64.from_address(job + HEADER.offsets["cancelled"]).value = 1
        # A thread that enters later finds the job cancelled, and writes nothing.
        for done in entered:
            done.wait()
        raise
