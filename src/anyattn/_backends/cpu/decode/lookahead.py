"""Keeps K and V streaming in while the kernel computes.

Each of the two products fetches half of what the next head or tile needs, a line at a time between
its multiply-adds and from both tensors in turn. Bursts of prefetches would fill the miss queue and
stall the arithmetic.
"""

from __future__ import annotations

from itertools import chain, zip_longest

from anyattn._backends.cpu.decode.passes import Pass
from anyattn._backends.cpu.tensors import Columns
from anyattn._jit.flow import Variable
from anyattn._jit.ir import Value, minimum, select
from anyattn._jit.memory import CACHE_LINE, keep_order, prefetch


class Lookahead:
    def __init__(self, step: Pass, *, second_half: bool) -> None:
        job, spec, size = step.group.job, step.spec, step.spec.block_kv
        is_last = (step.head + 1).equals(step.group.sequence.task_heads)
        coming = step._replace(head=select(is_last, 0, step.head + 1))
        first_key = select(is_last, step.tile + size, step.tile)
        self._key = Variable(first_key + (size // 2 if second_half else 0))
        self._last_key = first_key + size
        self._tensors = [
            (Columns(job, tensor, access), coming.key_rows(tensor), columns)
            for tensor, access, columns in (
                ("k", spec.k, spec.head_size),
                ("v", spec.v, spec.value_size),
            )
        ]

    def take(self, count: int) -> list[Value]:
        """The cache lines of the next rows of K and V."""
        lines = []
        for _ in range(count):
            key = self._key.value
            # A row that starts within a line shares it with the row before, which has fetched it.
            streams = [
                columns.lines(rows.at(key) + (CACHE_LINE - 1), size)
                for columns, rows, size in self._tensors
            ]
            lines += [line for line in chain(*zip_longest(*streams)) if line is not None]
            self._key.set(minimum(key + 1, self._last_key))
        return lines


def fetch_share(lines: list[Value], share: int, shares: int) -> None:
    keep_order()  # Or LLVM gathers a loop's prefetches into one burst.
    for line in lines[len(lines) * share // shares : len(lines) * (share + 1) // shares]:
        prefetch(line, level=2)
