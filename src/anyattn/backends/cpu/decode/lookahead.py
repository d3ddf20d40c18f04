"""Keeps K and V streaming in while the kernel computes.

Each of the two products fetches half of the next tile, one line at a time between its multiply-adds
and from both tensors in turn. Bursts of prefetches fill the miss queue and stall the arithmetic.
"""

from __future__ import annotations

from itertools import chain, zip_longest

from anyattn.backends.cpu.addressing import HeadGroup
from anyattn.backends.cpu.spec import AttentionSpec
from anyattn.backends.cpu.tensors import Columns
from anyattn.codegen.ir import Value
from anyattn.codegen.memory import prefetch


class Lines:
    """The cache lines of `count` keys and values, to be fetched in `shares` equal parts."""

    def __init__(
        self, spec: AttentionSpec, group: HeadGroup, key: Value, count: int, shares: int
    ) -> None:
        streams = [
            [
                line
                for at in range(count)
                for line in Columns(group.job, tensor, access).lines(rows.at(key + at), size)
            ]
            for tensor, rows, access, size in (
                ("k", group.key_rows("k"), spec.k, spec.head_size),
                ("v", group.key_rows("v"), spec.v, spec.value_size),
            )
        ]
        self._lines = [line for line in chain(*zip_longest(*streams)) if line is not None]
        self._shares = shares

    def fetch_share(self, share: int) -> None:
        first, stop = (len(self._lines) * at // self._shares for at in (share, share + 1))
        for line in self._lines[first:stop]:
            prefetch(line)
