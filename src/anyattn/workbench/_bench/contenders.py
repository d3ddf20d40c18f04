"""The ways to compute a workload that compete in a benchmark."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import anyattn
from anyattn._api import prepare
from anyattn._backends.dispatch import backend_for, recorded_tiles
from anyattn._backends.protocol import Backend
from anyattn._core.errors import UnsupportedError
from anyattn._jit.runtime.threads import MAX_THREADS
from anyattn._problem.cases import ONE_THREAD, PLAIN
from anyattn.workbench._bench.workload import Runnable, Workload
from anyattn.workbench._checks import count

OURS = "anyattn"
OWN_NAMES = (OURS, PLAIN, ONE_THREAD)


class Contender(NamedTuple):
    """One form of the call in one library."""

    form: str
    set_up: Callable[[], Runnable]


class Library(NamedTuple):
    name: str
    version: str
    contenders: Callable[[Workload, int], Iterable[Contender]]
    """The forms worth trying for a workload and a number of threads."""


def own_libraries(backend: Backend) -> tuple[Library, Library, Library]:
    """anyattn on a back end: as it is, without a case's feature, and on one thread."""

    def ours(workload: Workload, threads: int) -> list[Contender]:
        return [Contender(workload.form, partial(set_up, workload, backend, threads))]

    def plain(workload: Workload, threads: int) -> list[Contender]:
        def with_its_own_result(plain: Workload) -> Runnable:
            runnable = set_up(plain, backend, threads)
            return runnable._replace(checked=runnable.checked or (plain, runnable.call))

        it = workload.plain
        return [Contender(it.form, partial(with_its_own_result, it))] if it else []

    return (
        Library(OURS, anyattn.__version__, ours),
        Library(PLAIN, anyattn.__version__, plain),
        Library(ONE_THREAD, anyattn.__version__, lambda workload, _: ours(workload, 1)),
    )


def set_up(workload: Workload, backend: Backend, threads: int) -> Runnable:
    """anyattn's public call, on arrays that are where the back end reads them."""
    device = backend.array_device()
    if backend is not backend_for(None):
        workload = workload.with_options(backend=backend.name)
    if device.startswith("cuda"):
        workload = replace(workload, device=device)
    if backend.stage:
        runnable = _staged(workload, backend, threads)
    elif workload.appends:
        from anyattn.workbench._bench import appending

        runnable = appending.ours(workload)
    elif workload.device:
        from anyattn.workbench._bench import tensors

        runnable = tensors.ours(workload)
    elif device != "cpu" and _is_dense(workload):
        runnable = _on_webgpu(workload)
    else:
        runnable = Runnable(workload.call())

    def before_turn() -> None:
        anyattn.set_num_threads(threads)
        runnable.before_turn()

    return runnable._replace(before_turn=before_turn)


@contextmanager
def kept_threads(wanted: object) -> Iterator[int]:
    """Gives a run's number of threads, and afterwards restores ours and PyTorch's."""
    torch = sys.modules.get("torch")
    # Settled first, since loading PyTorch could lower it.
    ours, theirs = anyattn.get_num_threads(), torch and torch.get_num_threads()
    try:
        yield count("threads", wanted, MAX_THREADS) or ours
    finally:
        if torch:
            torch.set_num_threads(theirs)
        anyattn.set_num_threads(None)
        if anyattn.get_num_threads() != ours:
            anyattn.set_num_threads(ours)


def _is_dense(workload: Workload) -> bool:
    """Moving other workloads to a device would lose what sets them apart."""
    is_plain = workload.function is anyattn.attention and "mask_mod" not in workload.options
    return is_plain and workload.q.flags.c_contiguous


def _staged(workload: Workload, backend: Backend, threads: int) -> Runnable:
    assert backend.stage
    if not _is_dense(workload) or workload.device or workload.appends:
        raise UnsupportedError("an exported module takes only a plain call on contiguous arrays")
    options: dict[str, Any] = workload.options | {"backend": "reference", "tiles": None}
    call = prepare(workload.q, workload.k, workload.v, **options)
    tiles = workload.options.get("tiles") or recorded_tiles(backend, call.problem)
    return Runnable(*backend.stage(call.problem, tiles).load(call.inputs, threads))


def _on_webgpu(workload: Workload) -> Runnable:
    from anyattn.webgpu import to_device

    def moved(value: Any) -> Any:
        return to_device(value) if isinstance(value, np.ndarray) else value

    options = {name: moved(value) for name, value in workload.options.items()}
    start = Workload(moved(workload.q), moved(workload.k), moved(workload.v), options).call()

    def call() -> Any:
        result = start()
        result[0, 0, 0, 0].item()  # Reading one element is the public way to wait for the device.
        return result

    return Runnable(call, lambda result: result.numpy())
