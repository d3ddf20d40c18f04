"""Keeps K and V streaming in while the kernel computes.

Each of the two products fetches half of the next tile, one line at a time between its multiply-adds
and from both tensors in turn. Bursts of prefetches fill the miss queue and stall the arithmetic.

The tile is fetched key by key, and head by head within a key. A task has several heads only where
they lie side by side, as in pages, so this is the order of the memory.
"""

from __future__ import annotations

from itertools import chain, zip_longest

from anyattn.backends.cpu.decode.passes import Pass
from anyattn.backends.cpu.tensors import Columns
from anyattn.codegen.flow import Variable
from anyattn.codegen.ir import I64, Value, minimum, select
from anyattn.codegen.memory import prefetch


class Lookahead:
    def __init__(self, step: Pass, *, second_half: bool) -> None:
        self._heads = step.group.job.task_heads
        size = step.spec.block_kv
        rows_before = step.head * size + (size // 2 if second_half else 0)
        self._key = Variable(step.tile + size + rows_before // self._heads)
        self._head = Variable(rows_before % self._heads)
        self._last_key = step.tile + 2 * size
        job, spec = step.group.job, step.spec
        self._tensors = [
            (
                Columns(job, tensor, access),
                step.first_head_rows(tensor),
                job[f"{tensor}_head"],
                size,
            )
            for tensor, access, size in (
                ("k", spec.k, spec.head_size),
                ("v", spec.v, spec.value_size),
            )
        ]

    def take(self, count: int) -> list[Value]:
        """The cache lines of the next rows of K and V."""
        lines = []
        for _ in range(count):
            key, head = self._key.value, self._head.value
            streams = [
                columns.lines(rows.at(key) + head * head_stride, size)
                for columns, rows, head_stride, size in self._tensors
            ]
            lines += [line for line in chain(*zip_longest(*streams)) if line is not None]
            wraps = (head + 1).equals(self._heads)
            self._head.set(select(wraps, 0, head + 1))
            self._key.set(minimum(key + wraps.to(I64), self._last_key))
        return lines


def fetch_share(lines: list[Value], share: int, shares: int) -> None:
    for line in lines[len(lines) * share // shares : len(lines) * (share + 1) // shares]:
        prefetch(line, level=2)
