"""Waiting in generated code: a thread spins briefly, then sleeps until another wakes it.

This is a futex made of CPython's locks, which are portable and work without the GIL. A sleeper
takes a slot in the process's table, and writes there the address of the word that it waits on.
Whoever takes that address out again decides: a waker that does so releases the slot's lock once.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from functools import cache

from anyattn._jit.cpython import api_address
from anyattn._jit.flow import Variable, call, loop, repeat, result_of, subroutine, when
from anyattn._jit.ir import I32, I64, POINTER, Value, constant
from anyattn._jit.loader import keep_forever
from anyattn._jit.memory import Atomic, Fields, Record
from anyattn._jit.processor import pause
from anyattn._jit.runtime.threads import MAX_THREADS

# A turn takes 15 to 50 ns, so this spans the Python between two calls and little more.
SPINS = 8192

_LOCK_FUNCTIONS = ("allocate", "acquire", "release")
_TABLE = Record(**dict.fromkeys(_LOCK_FUNCTIONS, POINTER), sleepers=I64, slots_used=I64)
_SLOT = Record(awaited=I64, lock=POINTER)
_FREE, _TAKEN = 0, 1


@cache
def sleepers_table() -> int:
    """Its address, which the functions below take."""
    words = (_TABLE.size + MAX_THREADS * _SLOT.size) // I64.size
    functions = (api_address(f"PyThread_{name}_lock") for name in _LOCK_FUNCTIONS)
    return ctypes.addressof(keep_forever((ctypes.c_uint64 * words)(*functions)))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=sleepers_table.cache_clear)


def wait_while(table: Value, word: Atomic, condition: Callable[[Value], Value]) -> None:
    """Whoever changes the word must then call `wake`. With a null table, as in C, it only spins."""
    turns = Variable(0)
    with repeat() as waiting:
        waiting.only_while(condition(word.get()))
        pause()
        turns.set(turns.value + 1)
        # The other thread may have lost its core, perhaps to this very loop.
        with when((turns.value > SPINS) & table.differs(0)):
            _sleep(_TABLE.at(table), word, condition)


def _sleep(table: Fields, word: Atomic, condition: Callable[[Value], Value]) -> None:
    """Returns at once if no slot or lock can be had."""
    index, address = Variable(0), word.address.as_integer()
    with repeat() as search:
        search.only_while(index.value < MAX_THREADS)
        search.only_while(~_slot(table, index.value).atomic("awaited").replace(_FREE, _TAKEN))
        index.set(index.value + 1)
    with when(index.value < MAX_THREADS):
        slot, used = _slot(table, index.value), table.atomic("slots_used")
        with repeat() as raising:
            raising.only_while((known := used.get()) <= index.value)
            used.replace(known, index.value + 1)
        with when(slot.lock.equals(0)):
            slot.put("lock", result_of(POINTER, table.allocate))
            with when(slot.lock.differs(0)):
                call(table.acquire, slot.lock, constant(I32, 0))
        awaited = slot.atomic("awaited")
        with when(slot.lock.differs(0)):
            table.atomic("sleepers").add(1)
            awaited.exchange(address)
            must_wait = Variable(condition(word.get()))
            with when(~must_wait.value):
                must_wait.set(~awaited.replace(address, _TAKEN))
            with when(must_wait.value):
                call(table.acquire, slot.lock, constant(I32, 1))
            table.atomic("sleepers").add(-1)
        awaited.exchange(_FREE)


def wake(table: Value, word: Atomic | None = None) -> None:
    """Those who wait on the word, or else everyone, test their conditions again."""
    with when(table.differs(0)), when(_TABLE.at(table).atomic("sleepers").get() > 0):
        subroutine("wake", _wake, table, word.address.as_integer() if word else 0)


def _wake(address: Value, word: Value) -> None:
    table = _TABLE.at(address)
    with loop(0, table.atomic("slots_used").get()) as index:
        slot = _slot(table, index)
        awaited = slot.atomic("awaited").get()
        with when((awaited > _TAKEN) & (word.equals(0) | awaited.equals(word))):
            with when(slot.atomic("awaited").replace(awaited, _TAKEN)):
                call(table.release, slot.lock)


def _slot(table: Fields, index: Value) -> Fields:
    return _SLOT.at(table.address + (_TABLE.size + index * _SLOT.size))
