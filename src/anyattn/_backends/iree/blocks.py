"""A block of query rows of one sequence, and the float32 operands that it gives the kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._backends.iree.kernel import KEY_STEP, LOWEST, Floats
from anyattn._backends.iree.signature import KNEE
from anyattn._backends.iree.tuning import round_up
from anyattn._expr.evaluate import evaluate
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments
from anyattn._problem.sequences import keys_of, offsets_of, place_of
from anyattn._problem.visibility import reach


class Block:
    """An operand's first axis is over key heads. The rows of a group's heads lie end to end."""

    def __init__(
        self, problem: Problem, inputs: Arguments, entry: int, kv_heads: slice, rows: slice
    ) -> None:
        self.problem, self.inputs, self.entry = problem, inputs, entry
        self.kv_heads, self.rows = kv_heads, rows
        self.heads = slice(kv_heads.start * problem.group, kv_heads.stop * problem.group)
        self.shape = (kv_heads.stop - kv_heads.start, problem.group * (rows.stop - rows.start))
        length = keys_of(problem, inputs)[entry]
        self.offset = offsets_of(problem, inputs)[entry]
        self.positions = np.arange(rows.start, rows.stop, dtype=np.int64)[:, None] + self.offset
        left, right = reach(problem)
        self.starts = np.clip(self.positions - left, 0, length)
        self.stops = np.clip(self.positions + right + 1, 0, length)

    @property
    def place(self) -> tuple[int, slice, slice]:
        """Where its rows lie in q and in the results."""
        entry, rows = place_of(self.inputs.cu_seqlens_q, self.entry, self.rows)
        return entry, self.heads, rows

    def runs_of_keys(self, block_kv: int) -> Iterator[slice]:
        """Those within some row's range, cut at the multiples of `block_kv`."""
        start, stop = int(self.starts[0, 0]), int(self.stops[-1, 0])
        for edge in range(start - start % block_kv, stop if start < stop else 0, block_kv):
            yield slice(max(edge, start), min(edge + block_kv, stop))

    def queries(self, size: int, gain: float) -> Floats:
        scaled = self._real("q", self.place).astype(np.float64) * gain
        return _padded(scaled, len(self.positions), size).reshape(*self.shape, size)

    def stored(self, name: str, keys: slice, size: int) -> Floats:
        """A run of k or v."""
        return _padded(self._gathered(name, keys), _padded_length(keys), size)

    def _gathered(self, name: str, keys: slice) -> NDArray[Any]:
        table = self.inputs.block_table
        if table is None:
            entry, run = place_of(self.inputs.cu_seqlens_k, self.entry, keys)
            return self._real(name, (entry, self.kv_heads, run))
        page, slot = np.divmod(np.arange(keys.start, keys.stop), self.problem.k.shape[2])
        by_key = self._real(name, (table[self.entry, page], self.kv_heads, slot))
        return by_key.swapaxes(0, 1)

    def sinks(self) -> NDArray[np.float64]:
        """One for each row, and -inf without any."""
        sinks = self.inputs.sinks
        if not sinks:
            return np.full(self.shape, -np.inf)
        of_heads = sinks.to_numpy(self.problem.options.sinks)[self.entry, self.heads]
        return np.repeat(of_heads.astype(np.float64), len(self.positions)).reshape(self.shape)

    def mask(self, keys: slice) -> Floats | None:
        """What is added to the scores, with -inf for hidden keys. None if all are hidden."""
        columns = np.arange(keys.start, keys.stop)
        visible = (columns >= self.starts) & (columns < self.stops)
        addends = list(self._alibi(columns))
        for name, form in self.problem.masks.items():
            whole = getattr(self.inputs, name).to_numpy(form)[self.entry]
            part = whole[self.heads if form.strides[1] else slice(1), self.rows, keys]
            if part.dtype == np.bool_:
                visible = visible & part
            else:
                addends.append(part.astype(np.float64))
                visible = visible & (addends[-1] != -np.inf)
        if mask_mod := self.inputs.mask_mod:
            heads, rows, _ = np.ogrid[self.heads, self.rows, :1]
            leaves = {"b": self.entry, "h": heads, "q": rows, "kv": columns, "offset": self.offset}
            visible = visible & evaluate(mask_mod, leaves, visible)
        if not visible.any():
            return None
        shape = (self.heads.stop - self.heads.start, len(self.positions), _padded_length(keys))
        mask = np.empty(shape, np.float32)
        mask[..., len(columns) :] = -np.inf
        mask[..., : len(columns)] = np.where(visible, _finite_sum(addends), np.float32(-np.inf))
        return mask.reshape(*self.shape, -1)

    def _alibi(self, columns: NDArray[Any]) -> Iterator[NDArray[Any]]:
        if slopes := self.inputs.alibi_slopes:
            of_heads = slopes.to_numpy(self.problem.options.alibi_slopes)[self.entry, self.heads]
            yield -of_heads.astype(np.float64)[:, None, None] * np.abs(self.positions - columns)

    def _real(self, name: str, place: tuple[Any, ...]) -> NDArray[Any]:
        values: NDArray[Any] = getattr(self.inputs, name).to_numpy(getattr(self.problem, name))[
            place
        ]
        if scale := getattr(self.inputs, f"{name}_scale"):
            factors = scale.to_numpy(getattr(self.problem.options, f"{name}_scale"))[place]
            values = values.astype(np.float64) * factors.astype(np.float64)
        return values


def _finite_sum(addends: list[NDArray[Any]]) -> Any:
    """In float32, where finite numbers stay finite."""
    if not addends:
        return np.float32(0)
    total = sum(addends[1:], addends[0])
    if np.abs(total).max(where=np.isfinite(total), initial=0) > KNEE or len(addends) > 1:
        total = np.where(total == np.inf, total, np.clip(total, LOWEST, -LOWEST))
        total = np.clip(total, (total - KNEE) / 2, (total + KNEE) / 2)
    return total.astype(np.float32)


def natural_max(row_max: Floats) -> NDArray[np.float64]:
    """Undoes the kernel's base 2, and what `_finite_sum` halved."""
    natural = row_max.astype(np.float64) * math.log(2)
    return np.where(np.abs(natural) > KNEE, 2 * natural - np.copysign(KNEE, natural), natural)


def padding_mask(keys: slice) -> Floats:
    is_key = np.arange(_padded_length(keys)) < keys.stop - keys.start
    return np.where(is_key, np.float32(0), np.float32(-np.inf))


def _padded_length(keys: slice) -> int:
    return round_up(keys.stop - keys.start, KEY_STEP)


def _padded(values: NDArray[Any], length: int, size: int) -> Floats:
    if values.shape[1:] == (length, size):
        return np.ascontiguousarray(values, np.float32)
    padded = np.zeros((len(values), length, size), np.float32)
    padded[:, : values.shape[1], : values.shape[2]] = values
    return padded
