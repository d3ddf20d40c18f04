"""Divides a call into jobs that stay within an adapter's limits.

A job is a box of sequences, query heads and queries. It takes its keys in runs, one dispatch each,
and carries the rows' sums from one run to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn._backends.sizes import MAX_LENGTH, ceil_div
from anyattn._backends.webgpu.operands import KEYS_OF_A_THREAD, Window
from anyattn._backends.webgpu.planner import Tiling
from anyattn._backends.webgpu.targets import Target
from anyattn._core.errors import UnsupportedError
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments
from anyattn._problem.sequences import Integers, keys_of, offsets_of, queries_of, rows_of
from anyattn._problem.visibility import reach

_WORKGROUPS_WANTED = 256
_FEWEST_KEYS_OF_A_SPLIT = 256
_MOST_SPLITS = 64


class Batch(NamedTuple):
    """One number for each sequence. Query i sees the keys from i + left to i + right."""

    b: Integers
    q_entry: Integers
    q_start: Integers
    k_entry: Integers
    k_start: Integers
    left: Integers
    right: Integers
    offset_low: Integers
    offset_high: Integers
    rows: Integers
    """The queries, and the padding after them."""
    queries: Integers
    keys: Integers


BLOCK_FIELDS = (*Batch._fields[:-3], "first_row", "rows", "key_start", "key_stop", "is_padding")


def batch_of(problem: Problem, inputs: Arguments) -> Batch:
    b = np.arange(problem.batch, dtype=np.int64)
    of_q, of_k = inputs.cu_seqlens_q, inputs.cu_seqlens_k
    zeros = np.zeros_like(b)
    offset = offsets_of(problem, inputs)
    left, right = reach(problem)
    far = 2 * MAX_LENGTH
    return Batch(
        b,
        b if of_q is None else zeros,
        zeros if of_q is None else of_q[:-1],
        zeros if problem.is_ragged else b,
        zeros if of_k is None else of_k[:-1],
        np.maximum(np.minimum(offset - left, far), -far),
        np.maximum(np.minimum(offset + right, far), -far),
        offset,
        offset >> 32,
        rows_of(problem, inputs),
        queries_of(problem, inputs),
        keys_of(problem, inputs),
    )


@dataclass(frozen=True)
class Job:
    problem: Problem
    tiling: Tiling
    target: Target
    batch: Batch
    block_table: Integers | None
    heads: range
    """Whole groups, or a part of one."""
    queries: range
    """All of them, unless there is one sequence."""
    most_keys: int = 2 * MAX_LENGTH

    @property
    def fold(self) -> int:
        """The query heads whose rows share a block."""
        return min(self.problem.group, len(self.heads))

    @cached_property
    def blocks(self) -> dict[str, Integers]:
        """The `BLOCK_FIELDS` of each block. Later rows see more keys, so they come first."""
        block_q, batch = self.tiling.block_q, self.batch
        # Each sequence has a run of queries and a run of padding, which share no block.
        edges = np.stack([0 * batch.rows, batch.queries, batch.rows], axis=1)
        edges = edges.clip(self.queries.start, self.queries.stop) * self.fold
        firsts, stops = edges[:, :2].ravel(), edges[:, 1:].ravel()
        counts = (stops - firsts + block_q - 1) // block_q
        runs = np.repeat(np.arange(len(counts)), counts)
        starts = firsts[runs] + block_q * (np.cumsum(counts)[runs] - 1 - np.arange(len(runs)))
        ends = np.minimum(starts + block_q, stops[runs])
        own, is_padding = Batch._make(np.array(batch)[:, runs // 2]), runs % 2
        key_stop = np.minimum((ends - 1) // self.fold + own.right + 1, own.keys)
        key_start = np.maximum(starts // self.fold + own.left, 0)
        sees_keys = (key_start < key_stop) & (is_padding == 0)
        keys = (key_start * sees_keys, key_stop * sees_keys)
        values = (*own[:-3], starts, ends - starts, *keys, is_padding)
        return dict(zip(BLOCK_FIELDS, values, strict=True))

    @cached_property
    def keys(self) -> range:
        starts, stops = self.blocks["key_start"], self.blocks["key_stop"]
        stop = int(stops.max(initial=0))
        start = int(starts.min(where=stops > 0, initial=stop))
        return range(start - start % self.tiling.block_kv, stop)

    @cached_property
    def grid(self) -> tuple[int, int, int]:
        """Blocks, folds and splits. Keys are split only if the others cannot fill a GPU."""
        blocks, folds = len(self.blocks["b"]), len(self.heads) // self.fold
        wanted = max(_WORKGROUPS_WANTED // max(blocks * folds, 1), 1)
        possible = ceil_div(min(len(self.keys), self.most_keys), _FEWEST_KEYS_OF_A_SPLIT)
        return blocks, folds, min(wanted, possible, _MOST_SPLITS, self.target.workgroups)

    @property
    def part_bytes(self) -> int:
        blocks, folds, splits = self.grid
        return blocks * folds * splits * self.tiling.block_q * 16 * (self.tiling.value_quads + 1)

    @cached_property
    def runs(self) -> list[range]:
        tiles = max(self.grid[2], 1) * self.target.tiles_at_once
        step = min(tiles * self.tiling.block_kv, self.most_keys)
        return [self.keys[at : at + step] for at in range(0, len(self.keys), step)]

    @property
    def flops_at_once(self) -> int:
        """No dispatch has more."""
        tiling, longest_run = self.tiling, len(self.runs[0]) if self.runs else 0
        keys = np.minimum(self.blocks["key_stop"] - self.blocks["key_start"], longest_run).sum()
        return (
            int(keys) * self.grid[1] * tiling.block_q * 2 * (tiling.head_size + tiling.value_size)
        )

    @cached_property
    def sequences(self) -> range:
        return range(int(self.batch.b[0]), int(self.batch.b[-1]) + 1)

    @cached_property
    def query_window(self) -> Window:
        batch, queries = self.batch, self.queries
        stop = int(batch.q_start[-1] + min(batch.rows[-1], queries.stop))
        tokens = range(int(batch.q_start[0]) + queries.start, stop)
        return _covering(batch.q_entry), self.heads, tokens

    def key_window(self, run: range) -> Window:
        batch, group = self.batch, self.problem.group
        heads = range(self.heads.start // group, ceil_div(self.heads.stop, group))
        stops = np.minimum(batch.keys, run.stop)
        if self.block_table is None:
            tokens = range(int(batch.k_start[0]) + run.start, int((batch.k_start + stops).max()))
            return _covering(batch.k_entry), heads, tokens
        page_size = self.problem.k.shape[2]
        columns = np.arange(run.start // page_size, ceil_div(run.stop, page_size))
        pages = self.block_table[batch.b[:, None], columns][columns * page_size < stops[:, None]]
        return _covering(pages), heads, range(page_size)

    def halvings(self) -> Iterator[list[Job]]:
        """Each way to make this job smaller, the least wasteful first."""
        if (count := len(self.sequences)) > 1:
            halves = slice(count // 2), slice(count // 2, None)
            yield [self._with_batch(Batch._make(x[half] for x in self.batch)) for half in halves]
        if (count := len(self.heads)) > 1:
            unit = self.fold if count > self.fold else 1
            middle = count // unit // 2 * unit
            yield [replace(self, heads=it) for it in (self.heads[:middle], self.heads[middle:])]
        if (keys := len(self.runs[0]) if self.runs else 0) > KEYS_OF_A_THREAD:
            yield [replace(self, most_keys=1 << ((keys - 1).bit_length() - 1))]
        if len(self.sequences) == 1 and (middle := len(self.queries) // 2):
            parts = self.queries[:middle], self.queries[middle:]
            yield [replace(self, queries=part) for part in parts]

    def _with_batch(self, batch: Batch) -> Job:
        return replace(self, batch=batch, queries=range(int(batch.rows.max())))


def whole_job(problem: Problem, inputs: Arguments, tiling: Tiling, target: Target) -> Job:
    batch = batch_of(problem, inputs)
    queries = range(int(batch.rows.max()))
    return Job(problem, tiling, target, batch, inputs.block_table, range(problem.heads), queries)


def divided(job: Job, binding_sizes: Callable[[Job], list[int]]) -> Iterator[Job]:
    """Halves a job, always in the way that helps most, until its parts fit."""

    def excess(part: Job) -> float:
        (blocks, folds, _), target = part.grid, part.target
        sizes = [*binding_sizes(part), part.part_bytes, 4 * len(BLOCK_FIELDS) * blocks]
        shares = [size / target.binding_bytes for size in sizes]
        shares += [blocks / target.workgroups, folds / target.workgroups]
        return sum(
            max(share - 1, 0) for share in (*shares, part.flops_at_once / target.flops_at_once)
        )

    if not job.grid[0]:
        return
    if not excess(job):
        yield job
        return
    best = min(job.halvings(), key=lambda parts: max(map(excess, parts)), default=None)
    if best is None:
        raise UnsupportedError(
            f"one query and four keys of this call lie further apart than the "
            f"{job.target.binding_bytes:,} bytes of a binding on {job.target.name}; use smaller "
            "tables, or a smaller pool of pages"
        )
    for part in best:
        yield from divided(part, binding_sizes)


def _covering(indices: NDArray[Any]) -> range:
    return range(int(indices.min()), int(indices.max()) + 1)
