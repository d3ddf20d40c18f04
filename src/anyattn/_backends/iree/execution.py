"""Cuts a call into blocks, gives the kernel each run of their keys, and joins the results."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._backends.iree.blocks import Block, natural_max, padding_mask
from anyattn._backends.iree.kernel import KEY_STEP, Floats, Spec, kernel_for
from anyattn._backends.padding import fill_padding
from anyattn._backends.protocol import (
    Explanation,
    Gradients,
    Residuals,
    Tiles,
    TunedTiles,
    query_class,
)
from anyattn._core.arrays import Array
from anyattn._jit.runtime.threads import get_num_threads
from anyattn._jit.target import host_target
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments
from anyattn._problem.sequences import queries_of
from anyattn._problem.visibility import hidden_share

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
        if self.problem.options.q_lengths:
            fill_padding(self.problem, inputs, out, lse, stats)
        shares: dict[IreePlan, dict[int, int]] = {}
        for entry, queries in enumerate(queries_of(self.problem, inputs).tolist()):
            shares.setdefault(self._tuned.get(query_class(queries), self), {})[entry] = queries
        for plan, share in shares.items():
            plan._run(inputs, share, out, lse)

    def _run(
        self, inputs: Arguments, queries: dict[int, int], out: Array, lse: Array | None
    ) -> None:
        result = out.to_numpy(self.problem.out)
        log_sums = lse.to_numpy().reshape(result.shape[:3]) if lse else None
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
                if log_sums is not None:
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
            mask = block.mask(keys) if spec.masked else padding_mask(keys)
            if mask is None:
                continue
            k = block.stored("k", keys, spec.head_size)
            v = block.stored("v", keys, spec.value_size)
            part, in_base_2, part_sum = attend(q, k, v, mask, *scalars)
            part_max = natural_max(in_base_2)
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
