"""The ways to compute a workload that compete in a benchmark."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

import anyattn
from anyattn.bench.variants import Restated
from anyattn.bench.workload import Workload
from anyattn.cases import ONE_THREAD, PLAIN


class Runnable(NamedTuple):
    call: Callable[[], Any]
    """All that is timed."""
    read: Callable[[Any], NDArray[Any]]
    """Turns what `call` returned into an array shaped as anyattn's result, for checking."""
    borrowed: object = None
    """Keeps alive the arrays that `call` knows only by address."""
    without_dropout: Callable[[], Any] | None = None
    """Checked in place of `call`, where that drops weights by a pattern of its own."""
    before_turn: Callable[[], None] = lambda: None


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
        before_turn = partial(anyattn.set_num_threads, threads)
        return Runnable(workload.call(), workload.as_array, before_turn=before_turn)

    return [Contender("attention", set_up)]


def _plain_contenders(workload: Workload, threads: int) -> Iterable[Contender]:
    if not isinstance(workload, Restated):
        return []
    return [
        it._replace(form=workload.plain_form) for it in OURS.contenders(workload.plain, threads)
    ]


OURS = Library("anyattn", anyattn.__version__, _our_contenders)
OURS_PLAIN = Library(PLAIN, anyattn.__version__, _plain_contenders)
OURS_ALONE = Library(
    ONE_THREAD, anyattn.__version__, lambda workload, _: _our_contenders(workload, 1)
)
OWN_NAMES = (OURS.name, PLAIN, ONE_THREAD)
