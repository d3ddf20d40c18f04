"""The ways to compute a workload that compete in a benchmark."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import anyattn
from anyattn.bench.workload import Workload


class Runnable(NamedTuple):
    call: Callable[[], Any]
    """All that is timed."""
    read: Callable[[Any], NDArray[Any]]
    """Turns what `call` returned into a `(B, H, Sq, Dv)` array, for checking."""
    borrowed: object = None
    """Keeps alive the arrays that `call` knows only by address."""


class Contender(NamedTuple):
    """One form of the call in one library."""

    form: str
    set_up: Callable[[], Runnable]


class Library(NamedTuple):
    name: str
    version: str
    contenders: Callable[[Workload, int], Iterable[Contender]]
    """The forms worth trying for a workload and a number of threads."""


def _our_contenders(workload: Workload, threads: int) -> Iterable[Contender]:
    def set_up() -> Runnable:
        anyattn.set_num_threads(threads)
        q, k, v, options = workload
        return Runnable(partial(anyattn.attention, q, k, v, **options), np.asarray)

    return [Contender("attention", set_up)]


OURS = Library("anyattn", anyattn.__version__, _our_contenders)
