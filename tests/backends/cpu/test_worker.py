"""Threads that stall, seen through a kernel that only notes its tasks."""

import ctypes
import threading
import time

from numpy_gradients import gradients
from processes import HANG_SECONDS, run_isolated
from support import random_qkv

import anyattn
from anyattn._backends.cpu.abi import JOB, Task
from anyattn._backends.cpu.backward import BackwardProgram
from anyattn._backends.cpu.kernels import Kernels
from anyattn._jit.runtime.waiting import _TABLE

HEADS = 400
Function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(Task._fields))


def stall_in_the_first_task():
    """Each head is one task, and the first claim holds several."""
    done, others_done = [], threading.Event()

    @Function
    def run(*arguments):
        head = Task(*arguments).group
        if head == 0:
            others_done.wait(HANG_SECONDS / 4)
        done.append(head)
        if len(done) == HEADS - 1:
            others_done.set()

    address = ctypes.cast(run, ctypes.c_void_p).value
    Kernels._load = lambda self, program, *symbols: dict.fromkeys(symbols, address)
    anyattn.set_num_threads(2)
    anyattn.attention(*random_qkv(1, 500, heads=HEADS))
    assert done[-1] == 0 and sorted(done) == list(range(HEADS))


def test_others_take_over_all_that_a_stalled_thread_has_not_begun():
    run_isolated(stall_in_the_first_task)


def cancel_while_others_sleep():
    """The first task of backward never runs, and so never wakes those that wait for it."""
    load, kernel = Kernels._load, []

    @Function
    def run(*arguments):
        task = Task(*arguments)
        if task.first_unit:
            return Function(kernel[0])(*arguments)
        table = ctypes.c_int64.from_address(task.job + JOB.offsets["sleepers"]).value
        while ctypes.c_int64.from_address(table + _TABLE.offsets["sleepers"]).value < 2:
            time.sleep(0.001)
        ctypes.c_int64.from_address(task.job + JOB.offsets["cancelled"]).value = 1

    def load_with_a_detour(self, program, *symbols):
        functions = load(self, program, *symbols)
        if not isinstance(program, BackwardProgram):
            return functions
        kernel.append(functions["task"])
        return functions | {"task": ctypes.cast(run, ctypes.c_void_p).value}

    Kernels._load = load_with_a_detour
    anyattn.set_num_threads(3)
    q, k, v = random_qkv(2000, 300)
    assert not gradients(q, k, v, q)["q"][0, 0, 0].any(), "the job ran to its end"


def test_cancelling_a_job_wakes_its_sleepers():
    run_isolated(cancel_while_others_sleep)
