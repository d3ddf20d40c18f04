"""Waiting for another thread inside a kernel."""

from __future__ import annotations

from collections.abc import Callable

from anyattn._jit.flow import Variable, call, repeat, when
from anyattn._jit.ir import I32, I64, POINTER, Value, constant
from anyattn._jit.memory import Fields
from anyattn._jit.processor import pause

# A turn takes 15 to 50 ns, so this spans the Python between two calls and little more.
SPINS = 8192
_NAP_MICROSECONDS = 50

NAP_FIELDS = {"acquire_timed": POINTER, "held_lock": POINTER}
"""A portable sleep: CPython's timed wait, which needs no GIL, on a lock that is never released."""


def wait_while(condition: Callable[[], Value], nap: Fields) -> None:
    turns = Variable(0)
    with repeat() as waiting:
        waiting.only_while(condition())
        pause()
        turns.set(turns.value + 1)
        with when(turns.value > SPINS):
            # The other thread may have lost its core, perhaps to this very loop.
            call(
                nap.acquire_timed, nap.held_lock, constant(I64, _NAP_MICROSECONDS), constant(I32, 0)
            )
