"""Estimates a case's time and memory from its sizes, before anything is allocated."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from anyattn._backends.protocol import Backend
from anyattn._core.dtypes import FLOATING
from anyattn._problem.cases import ONNX_RUNTIME, ONNX_RUNTIME_GQA, Case
from anyattn.workbench._bench.contenders import OWN_NAMES, set_up
from anyattn.workbench._bench.limits import LARGEST_READ
from anyattn.workbench._bench.timing import format_seconds, time_once
from anyattn.workbench._bench.variants import make_workload
from anyattn.workbench._checks import positive

DEFAULT_SECONDS = 30.0

_PILOT = Case("pilot", "pilot", 1, 4, 4, 64, 64, 64, 64)
_PILOT_SECONDS = 0.01
_LONGEST_PILOT = 8192
_SLOWEST_FLOPS = 1e6
_FILLING_BYTES_PER_SECOND = 1e9
_CALLS = 2
"""One to check and one to time."""
_FORMS_OF_A_PEER = 3
_TRAINING_COST = 3.5
# Variants and training hold further copies, and are checked whole in float64.
_COPIES_OF_A_VARIANT = 8
_ASSUMED_MEMORY = 8e9


@dataclass
class Budget:
    seconds: float
    gigabytes: float
    backend: Backend
    threads: int

    @classmethod
    def checked(cls, seconds: object, gigabytes: object, backend: Backend, threads: int) -> Budget:
        seconds = positive("max_seconds", seconds) or DEFAULT_SECONDS
        return cls(
            seconds, positive("max_gigabytes", gigabytes) or _half_of_memory(), backend, threads
        )

    def why_skipped(self, case: Case, rivals: int) -> str | None:
        if reason := self.why_too_large(case):
            return reason
        if missing := self.backend.why_unsupported(case.problem(self.backend.array_device())):
            return f'the "{self.backend.name}" back end does not support {missing}'
        flops = case.rough_flops * (_TRAINING_COST if case.training else 1)
        flops *= _CALLS * (1 + _FORMS_OF_A_PEER * rivals)
        seconds = _own_bytes(case) / _FILLING_BYTES_PER_SECOND
        if seconds + flops / _SLOWEST_FLOPS > self.seconds:
            seconds += flops / self._flops_per_second
        if seconds > self.seconds:
            needed = format_seconds(seconds)
            return f"it would take about {needed}, past --max-seconds {self.seconds:g}"
        return None

    def peers_left_out(self, case: Case, rivals: Sequence[str]) -> dict[str, str]:
        """Those that do not fit in memory beside us and the others, with the reasons."""
        used, left_out = _own_bytes(case), {}
        for name in (it for it in rivals if it not in OWN_NAMES):
            if reason := self._too_large(used + _peer_bytes(case, name)):
                left_out[name] = reason
            else:
                used += _peer_bytes(case, name)
        return left_out

    def why_too_large(self, case: Case) -> str | None:
        return self._too_large(_own_bytes(case))

    def _too_large(self, size: int) -> str | None:
        if size <= self.gigabytes * 1e9:
            return None
        return f"it needs about {size / 1e9:.3g} GB, past --max-gigabytes {self.gigabytes:.3g}"

    @cached_property
    def _flops_per_second(self) -> float:
        """The back end's rate on a problem that is long enough to hide its overhead."""
        case = _PILOT
        while True:
            runnable = set_up(make_workload(case), self.backend, self.threads)
            runnable.before_turn()
            seconds = min(time_once(runnable.call) for _ in range(3)) / runnable.repeats
            if seconds > _PILOT_SECONDS or case.keys >= _LONGEST_PILOT:
                return case.rough_flops / seconds
            case = replace(case, queries=2 * case.queries, keys=2 * case.keys)


def _own_bytes(case: Case) -> int:
    out = case.batch * case.heads * case.queries * case.value_size
    out_size = case.dtype.size if case.dtype in FLOATING else 4
    arrays = (case.elements - out) * case.dtype.size + out * out_size
    if case.shortest_padded is not None:
        arrays += 2 * case.batch * case.queries * case.keys
    if case.variant or case.training:
        arrays *= _COPIES_OF_A_VARIANT + 2 * (case.layers - 1)
    else:
        arrays *= case.layers
    one_exact_head = 2 * 8 * case.keys * (case.head_size + case.value_size)
    return arrays + out + max(min(arrays, LARGEST_READ), one_exact_head)


def _peer_bytes(case: Case, name: str) -> int:
    """Each form may hold float32 copies, a dense mask and, in ONNX Runtime, every score."""
    scores = case.queries * case.keys
    has_mask = case.window or (case.causal and case.queries != case.keys)
    squares = (
        case.batch * case.heads if name in (ONNX_RUNTIME, ONNX_RUNTIME_GQA) else bool(has_mask)
    )
    return _FORMS_OF_A_PEER * 4 * (case.elements * case.layers + squares * scores)


def _half_of_memory() -> float:
    """Gigabytes, of the machine or of its container."""
    sizes = []
    with suppress(AttributeError, ValueError, OSError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(ValueError, OSError):
            sizes.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(sizes, default=_ASSUMED_MEMORY) / 2e9
