"""A case with its data: the arguments of one call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anyattn
from anyattn._api import prepare
from anyattn._api.quantising import quantise
from anyattn._core.dtypes import QUANTISED, by_name
from anyattn._problem import counts
from anyattn._problem.cases import Case

SCALES = ("q_scale", "k_scale", "v_scale")

_CACHE_LINE = 64
# A larger array repeats its values. The period is a prime, so no two nearby rows are alike.
_PERIOD = 2_097_143


@dataclass(frozen=True)
class Workload:
    q: NDArray[Any]
    k: NDArray[Any]
    v: NDArray[Any]
    options: dict[str, Any]
    """The call's keywords."""
    score_deviation: float = field(default=1.0, kw_only=True)

    @property
    def is_quantised(self) -> bool:
        return by_name(self.q.dtype.name) in QUANTISED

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
        # A scale that is one number is an argument, not a tensor to move.
        options = {
            name: it for name, it in self.options.items() if name not in SCALES or np.ndim(it)
        }
        # Every back end does the same work, and this one refuses no problem.
        call = prepare(self.q, self.k, self.v, **{**options, "backend": "reference"})
        return counts.flops(call.problem, call.inputs), counts.bytes_moved(call.problem)


def make_workload(case: Case) -> Workload:
    """Normal inputs, the same on every run."""
    random = np.random.default_rng(0)

    options: dict[str, Any] = {}

    def normal(name: str, heads: int, length: int, size: int, deviation: float) -> NDArray[Any]:
        count = case.batch * heads * length * size
        values = random.standard_normal(min(count, _PERIOD), np.float32) * np.float32(deviation)
        if case.dtype in QUANTISED:
            stored, scale = quantise(values[None], case.dtype.name, per="tensor")
            values, options[f"{name}_scale"] = stored[0], scale.item()
        values = values.astype(case.dtype.numpy, copy=False)
        memory = _aligned_memory(count, values.dtype)
        for start in range(0, count, _PERIOD):
            memory[start : start + _PERIOD] = values[: count - start]
        if case.strided:
            return memory.reshape(case.batch, length, heads, size).swapaxes(1, 2)
        return memory.reshape(case.batch, heads, length, size)

    q = normal("q", case.heads, case.queries, case.head_size, case.score_deviation)
    k = normal("k", case.kv_heads, case.keys, case.head_size, 1)
    v = normal("v", case.kv_heads, case.keys, case.value_size, 1)
    if case.causal:
        options["causal"] = True
    if case.window:
        options["window"] = case.window
    if case.dropout_p:
        options |= {"dropout_p": case.dropout_p, "seed": 0}
    if case.shortest_padded is not None:
        lengths = random.integers(case.shortest_padded, case.keys + 1, (case.batch, 1, 1, 1))
        options["mask"] = aligned(np.repeat(np.arange(case.keys) < lengths, case.queries, axis=2))
    return Workload(q, k, v, options, score_deviation=case.score_deviation)


def aligned(array: NDArray[Any], dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    """A contiguous copy that starts on a cache line, as the frameworks' own tensors do."""
    copy = _aligned_memory(array.size, array.dtype if dtype is None else dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _aligned_memory(count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    size = count * dtype.itemsize
    if size + _CACHE_LINE > np.iinfo(np.intp).max:
        raise MemoryError
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype)
