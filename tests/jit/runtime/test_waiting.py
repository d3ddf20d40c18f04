"""Threads that wait in generated code sleep until they are woken."""

import ctypes
import threading
import time
from dataclasses import dataclass

import numpy as np
from processes import run_isolated

from anyattn._jit.flow import define, loop
from anyattn._jit.ir import I64, POINTER
from anyattn._jit.loader import load
from anyattn._jit.memory import Atomic
from anyattn._jit.runtime import waiting
from anyattn._jit.target import host_target


@dataclass(frozen=True)
class Turns:
    """`take(table, word, first, stop, step)` waits for each of its turns, and passes it on."""

    spins: int

    def emit(self):
        define("take", [POINTER, POINTER, I64, I64, I64], self._take, exported=True)

    def _take(self, table, address, *turns):
        waiting.SPINS, word = self.spins, Atomic(address)
        with loop(*turns) as turn:
            waiting.wait_while(table, word, lambda now: now < turn)
            word.add(1)
            waiting.wake(table, word)


def start(word, *turns):
    address = load(Turns(spins=0), host_target(), "take")["take"]
    take = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(address)
    arguments = (waiting.sleepers_table(), word.ctypes.data, *turns)
    thread = threading.Thread(target=take, args=arguments)
    thread.start()
    return thread


def sleepers():
    address = waiting.sleepers_table() + waiting._TABLE.offsets["sleepers"]
    return ctypes.c_int64.from_address(address).value


def change_a_word_without_waking():
    word = np.zeros(1, "int64")
    sleeper = start(word, 1, 2, 1)
    while not sleepers():
        time.sleep(0.001)
    time.sleep(0.2)
    word[0] = 1
    sleeper.join(0.1)
    assert word[0] == 1, "the sleeper polled"
    start(word, 0, 1, 1).join()
    sleeper.join()
    assert (word[0], sleepers()) == (3, 0)


def test_a_sleeper_does_not_poll():
    run_isolated(change_a_word_without_waking)


def take_turns():
    words = np.zeros((2, 1), "int64")
    for thread in [start(word, first, 3000, 3) for word in words for first in range(3)]:
        thread.join()
    assert (words == 3000).all() and not sleepers()


def test_no_wake_is_lost():
    run_isolated(take_turns)
