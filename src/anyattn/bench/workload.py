"""A case with its data: the arguments of one call."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anyattn
from anyattn.api import prepare
from anyattn.cases import Case
from anyattn.problem import counts

_CACHE_LINE = 64


@dataclass(frozen=True)
class Workload:
    q: NDArray[Any]
    k: NDArray[Any]
    v: NDArray[Any]
    options: dict[str, Any]
    """The call's keywords."""

    def call(self) -> Callable[[], Any]:
        return partial(anyattn.attention, self.q, self.k, self.v, **self.options)

    def exact(self) -> NDArray[np.float64]:
        options = {**self.options, "backend": "reference", "out_dtype": "float64"}
        result: NDArray[np.float64] = anyattn.attention(self.q, self.k, self.v, **options)
        return result

    def as_array(self, result: Any) -> NDArray[Any]:
        """What a call returned, shaped as `exact`."""
        return np.asarray(result)

    def without_dropout(self) -> Workload:
        return replace(self, options={**self.options, "dropout_p": 0.0})

    def flops_and_bytes(self) -> tuple[int, int]:
        call = prepare(self.q, self.k, self.v, **self.options)
        return counts.flops(call.problem, call.inputs), counts.bytes_moved(call.problem)


def make_workload(case: Case) -> Workload:
    """Unit normal inputs, the same on every run."""
    random = np.random.default_rng(0)

    def normal(heads: int, length: int, size: int) -> NDArray[Any]:
        shape = (case.batch, heads, length, size)
        if math.prod(shape) * 8 > np.iinfo(np.intp).max:
            raise MemoryError
        return aligned(random.standard_normal(shape, np.float32), case.dtype.numpy)

    q = normal(case.heads, case.queries, case.head_size)
    k = normal(case.kv_heads, case.keys, case.head_size)
    v = normal(case.kv_heads, case.keys, case.value_size)
    options: dict[str, Any] = {}
    if case.causal:
        options["causal"] = True
    if case.window:
        options["window"] = case.window
    if case.dropout_p:
        options |= {"dropout_p": case.dropout_p, "seed": 0}
    if case.shortest_padded is not None:
        lengths = random.integers(case.shortest_padded, case.keys + 1, (case.batch, 1, 1, 1))
        options["mask"] = aligned(np.repeat(np.arange(case.keys) < lengths, case.queries, axis=2))
    return Workload(q, k, v, options)


def aligned(array: NDArray[Any], dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    """A contiguous copy that starts on a cache line, as the frameworks' own tensors do."""
    dtype = array.dtype if dtype is None else dtype
    size = array.size * dtype.itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    copy = memory[start : start + size].view(dtype).reshape(array.shape)
    copy[...] = array
    return copy
