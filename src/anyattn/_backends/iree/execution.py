"""Cuts a call into blocks, gives the kernel each run of their keys, and joins the results."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._backends.iree.kernel import KEY_STEP, LOWEST, Floats, Spec, kernel_for
from anyattn._backends.iree.module import KNEE
from anyattn._backends.protocol import (
    Explanation,
    Gradients,
    Residuals,
    Tiles,
    TunedTiles,
    query_class,
)
from anyattn._backends.sizes import round_up
from anyattn._core.arrays import Array
from anyattn._expr.evaluate import evaluate
from anyattn._jit.runtime.threads import get_num_threads
from anyattn._jit.target import host_target
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments
from anyattn._problem.sequences import keys_of, offsets_of, place_of, queries_of
from anyattn._problem.visibility import hidden_share, reach

_BLOCK = (1024, 1024)
_MASKED_BLOCK = (256, 256)
"""Rows and keys. The op adds keys up one by one in float32, so a long run loses accuracy."""
_RUNS_IN_FLOAT32 = 8
"""More than this are joined in float64."""
_ELEMENTS_AT_ONCE = 1 << 19
_SCORES_FOR_A_THREAD = 1 << 17
_SCORES_FOR_A_SECOND_KERNEL = 1 << 23

Kernel = Callable[..., list[Floats]]


class IreePlan:
    def __init__(self, problem: Problem, tiles: Tiles, tuned: tuple[TunedTiles, ...] = ()) -> None:
        self._tuned = {it.most_queries: IreePlan(problem, it.tiles) for it in tuned}
        self._records = {it.most_queries: it.record for it in tuned}
        self.problem, self.spec = problem, Spec.of(problem)
        rows, keys = _MASKED_BLOCK if self.spec.masked else _BLOCK
        self._given_rows, self._most_rows = tiles.block_q, rows
        self.block_kv = tiles.block_kv or keys
        self.specs = [self.spec]
        """With one more for whole runs of keys, where there are enough of them to repay it."""
        if (
            problem.heads * problem.queries * problem.keys >= _SCORES_FOR_A_SECOND_KERNEL
            and problem.keys >= self.block_kv
            and self.block_kv % KEY_STEP == 0
        ):
            self.specs.append(self.spec._replace(keys=self.block_kv))

    @property
    def block_q(self) -> int:
        """Fewer rows where a thread would have none. A mask's blocks are the least, and fixed."""
        problem = self.problem
        share = problem.batch * problem.heads * problem.queries // self._threads()
        rows = min(self._most_rows, max(share, _MASKED_BLOCK[0]))
        return self._given_rows or max(1, rows // max(problem.group, 1))

    def explain(self, inputs: Arguments) -> Explanation:
        problem = self.problem
        longest = query_class(int(queries_of(problem, inputs).max(initial=0)))
        if longest in self._tuned:
            return replace(self._tuned[longest].explain(inputs), record=self._records[longest])
        return Explanation(
            backend="iree",
            kernel="online_attention",
            target=host_target().cpu,
            threads=self._threads(),
            tiles=Tiles(self.block_q, self.block_kv),
            vector_widths=dict.fromkeys(("q", "k", "v", *problem.masks, "out"), 1),
            skipped=hidden_share(problem, inputs, self.block_q, self.block_kv),
            details={"operands": "copied to float32 by NumPy, a block at a time"},
        )

    def run(
        self, inputs: Arguments, out: Array, lse: Array | None, stats: Array | None = None
    ) -> None:
        """Each sequence gets the tiles that a call on it alone would get."""
        result = out.to_numpy(self.problem.out)
        log_sums = lse.to_numpy().reshape(result.shape[:3]) if lse else np.empty(result.shape[:3])
        if self.problem.options.q_lengths:  # No block covers the rows past them.
            result[...], log_sums[...] = 0, -np.inf
        shares: dict[IreePlan, dict[int, int]] = {}
        for entry, queries in enumerate(queries_of(self.problem, inputs).tolist()):
            shares.setdefault(self._tuned.get(query_class(queries), self), {})[entry] = queries
        for plan, share in shares.items():
            plan._run(inputs, share, result, log_sums)

    def _run(
        self,
        inputs: Arguments,
        queries: dict[int, int],
        result: NDArray[Any],
        log_sums: NDArray[Any],
    ) -> None:
        kernels = {spec.keys: kernel_for(spec) for spec in self.specs}

        def kernel(q: Floats, k: Floats, *others: Floats) -> list[Floats]:
            return kernels.get(k.shape[1], kernels[None])(q, k, *others)

        def work(block: Block, is_stopped: Callable[[], bool]) -> None:
            with np.errstate(all="ignore"):
                sums, row_max, row_sum = self._attend(kernel, block, is_stopped)
                rows = result[block.place]
                sums /= row_sum.astype(sums.dtype)[..., None]
                sums[row_sum == 0] = 0
                rows[...] = sums[..., : rows.shape[2]].reshape(rows.shape)
                log_sums[block.place] = (row_max + np.log(row_sum)).reshape(rows.shape[:2])

        _share(work, self._blocks(inputs, queries), self._threads())

    def backward(self, inputs: Arguments, residuals: Residuals, gradients: Gradients) -> None:
        raise AssertionError("`lacks` refuses training problems")

    def _threads(self) -> int:
        problem = self.problem
        scores = problem.batch * problem.heads * max(problem.queries, 16) * problem.keys
        return max(1, min(get_num_threads(), scores // _SCORES_FOR_A_THREAD))

    def _blocks(self, inputs: Arguments, lengths: dict[int, int]) -> Iterator[Block]:
        problem, spec, block_q = self.problem, self.spec, self.block_q
        rows = min(block_q, problem.queries) * problem.group
        keys = min(self.block_kv, problem.keys)
        of_a_head = rows * keys + (rows + keys) * (spec.head_size + spec.value_size)
        step = max(1, _ELEMENTS_AT_ONCE // max(of_a_head, 1))
        for entry, length in lengths.items():
            for heads in _runs(problem.kv_heads, step):
                for queries in _runs(length if problem.heads else 0, block_q):
                    yield Block(problem, inputs, entry, heads, queries)

    def _attend(
        self, kernel: Kernel, block: Block, is_stopped: Callable[[], bool]
    ) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        spec, cap = self.spec, block.inputs.softcap
        q = block.queries(spec.head_size, self.problem.scale / (cap or 1))
        scalars = [np.array(cap, np.float32)] if cap else []
        attend = partial(_without_hidden_keys, kernel) if spec.masked else kernel
        row_max = block.sinks()
        row_sum = (row_max != -np.inf).astype(np.float64)
        is_short = self.problem.keys <= _RUNS_IN_FLOAT32 * self.block_kv
        sums: NDArray[Any] = np.zeros((*block.shape, spec.value_size), "f4" if is_short else "f8")
        for keys in block.runs_of_keys(self.block_kv):
            if is_stopped():
                break
            mask = block.mask(keys) if spec.masked else _padding_mask(keys)
            if mask is None:
                continue
            k = block.stored("k", keys, spec.head_size)
            v = block.stored("v", keys, spec.value_size)
            part, in_base_2, part_sum = attend(q, k, v, mask, *scalars)
            part_max = _natural_max(in_base_2)
            new_max = np.maximum(row_max, part_max)
            rescale, part_rescale = np.exp(row_max - new_max), np.exp(part_max - new_max)
            sums *= rescale.astype(sums.dtype)[..., None]
            part *= part_rescale.astype(np.float32)[..., None]
            sums += part
            row_max, row_sum = new_max, row_sum * rescale + part_sum * part_rescale
        return sums, row_max, row_sum


def _without_hidden_keys(
    kernel: Kernel, q: Floats, k: Floats, v: Floats, mask: Floats, *scalars: Floats
) -> list[Floats]:
    """A hidden NaN gets through the op. So a row that is not finite runs again on what it sees."""
    results = kernel(q, k, v, mask, *scalars)
    for head, row in np.argwhere(~np.isfinite(results[0]).all(axis=2)):
        seen = mask[head, row] != -np.inf
        place = (slice(head, head + 1), slice(row, row + 1))
        query = q[place] if seen.any() else np.zeros_like(q[place])
        keys, values = (np.where(seen[:, None], it[place[0]], np.float32(0)) for it in (k, v))
        again = kernel(query, keys, values, mask[place], *scalars)
        for result, better in zip(results, again, strict=True):
            result[place] = better
    return results


def _share(
    work: Callable[[Block, Callable[[], bool]], None], blocks: Iterator[Block], threads: int
) -> None:
    """The caller works too, so Ctrl-C reaches it. An error on any thread stops them all."""
    lock, stop = threading.Lock(), threading.Event()

    def claim() -> Block | None:
        with lock:
            return None if stop.is_set() else next(blocks, None)

    def drain() -> None:
        try:
            while block := claim():
                work(block, stop.is_set)
        except BaseException:
            stop.set()
            raise

    with ThreadPoolExecutor(threads, "anyattn-iree") as pool:
        try:
            others = [pool.submit(drain) for _ in range(threads - 1)]
            drain()
            for other in others:
                other.result()
        finally:
            stop.set()


def _runs(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


class Block:
    """Query rows of one sequence, and the float32 operands that they give the kernel.

    An operand's first axis is over key heads. The rows of a group's heads lie end to end.
    """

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
        if not self.inputs.sinks:
            return np.full(self.shape, -np.inf)
        of_heads = self._whole("sinks")[self.entry, self.heads]
        return np.repeat(of_heads.astype(np.float64), len(self.positions)).reshape(self.shape)

    def mask(self, keys: slice) -> Floats | None:
        """What is added to the scores, with -inf for hidden keys. None if all are hidden."""
        columns = np.arange(keys.start, keys.stop)
        visible = (columns >= self.starts) & (columns < self.stops)
        addends = []
        if self.inputs.alibi_slopes:
            slopes = self._whole("alibi_slopes")[self.entry, self.heads].astype(np.float64)
            addends.append(-slopes[:, None, None] * np.abs(self.positions - columns))
        for name, form in self.problem.masks.items():
            whole = self._whole(name)[self.entry]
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

    def _whole(self, name: str) -> Any:
        return getattr(self.inputs, name).to_numpy(self.problem.forms[name])

    def _real(self, name: str, place: tuple[Any, ...]) -> NDArray[Any]:
        values: NDArray[Any] = self._whole(name)[place]
        if f"{name}_scale" in self.problem.forms:
            factors = self._whole(f"{name}_scale")[place]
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


def _natural_max(row_max: Floats) -> NDArray[np.float64]:
    """Undoes the kernel's base 2, and what `_finite_sum` halved."""
    natural = row_max.astype(np.float64) * math.log(2)
    return np.where(np.abs(natural) > KNEE, 2 * natural - np.copysign(KNEE, natural), natural)


def _padding_mask(keys: slice) -> Floats:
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
