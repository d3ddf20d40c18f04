"""The ways to compute a workload that compete in a benchmark."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

import anyattn
from anyattn._problem.cases import ONE_THREAD, PLAIN
from anyattn.workbench._bench.workload import Runnable, Workload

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


def own_libraries(backend: str) -> tuple[Library, Library, Library]:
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


def device_for(backend: str) -> str:
    """Where the arrays must be for that back end."""
    if backend != "triton" or os.environ.get("TRITON_INTERPRET") == "1" or not find_spec("torch"):
        return "cpu"
    import torch

    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"


def set_up(workload: Workload, backend: str, threads: int) -> Runnable:
    """anyattn's public call, on arrays that are where the back end reads them."""
    device, is_plain = device_for(backend), not (workload.plain or workload.device)
    if backend != "cpu":
        workload = workload.with_options(backend=backend)
    if device.startswith("cuda"):
        workload = replace(workload, device=device)
    if workload.device:
        from anyattn.workbench._bench import tensors

        runnable = tensors.ours(workload)
    elif (
        backend == "webgpu" and is_plain and workload.q.ndim == 4 and workload.q.flags.c_contiguous
    ):
        runnable = _on_webgpu(workload)
    else:
        runnable = Runnable(workload.call())

    def before_turn() -> None:
        anyattn.set_num_threads(threads)
        runnable.before_turn()

    return runnable._replace(before_turn=before_turn)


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
