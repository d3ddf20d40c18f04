"""The ways to compute a workload that compete in a benchmark."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from numpy.typing import NDArray

import anyattn
from anyattn._problem.cases import ONE_THREAD, PLAIN
from anyattn.workbench._bench.variants import Restated
from anyattn.workbench._bench.workload import Workload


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


def own_libraries(backend: str) -> tuple[Library, Library, Library]:
    """anyattn on a back end: as it is, without a case's feature, and on one thread."""

    def ours(workload: Workload, threads: int) -> list[Contender]:
        return [Contender("attention", partial(_set_up, workload, backend, threads))]

    def plain(workload: Workload, threads: int) -> list[Contender]:
        if not isinstance(workload, Restated):
            return []
        return [it._replace(form=workload.plain_form) for it in ours(workload.plain, threads)]

    return (
        Library("anyattn", anyattn.__version__, ours),
        Library(PLAIN, anyattn.__version__, plain),
        Library(ONE_THREAD, anyattn.__version__, lambda workload, _: ours(workload, 1)),
    )


def device_for(backend: str) -> str:
    """Where the arrays must be for that back end."""
    if backend != "triton" or os.environ.get("TRITON_INTERPRET") == "1" or not find_spec("torch"):
        return "cpu"
    import torch

    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"


def _set_up(workload: Workload, backend: str, threads: int) -> Runnable:
    if backend != "cpu":
        workload = replace(workload, options={**workload.options, "backend": backend})
    if (device := device_for(backend)) != "cpu":
        from anyattn.workbench._bench.devices import on_cuda

        return on_cuda(workload, device)
    if backend == "webgpu" and type(workload) is Workload and workload.q.flags.c_contiguous:
        from anyattn.workbench._bench.devices import on_webgpu

        return on_webgpu(workload)
    before_turn = partial(anyattn.set_num_threads, threads)
    return Runnable(workload.call(), workload.as_array, before_turn=before_turn)


OURS, OURS_PLAIN, _ = own_libraries("cpu")
OWN_NAMES = (OURS.name, PLAIN, ONE_THREAD)
