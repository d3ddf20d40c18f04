"""Where one group of heads lies in memory: its query rows, and the keys that they share.

A group's query heads are folded into rows. Row r is query `r // group` of its head `r % group`,
so that neighbouring rows see nearly the same keys.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

from anyattn._backends.cpu.abi import MASKS, recipe_of, row_address, sequence_of
from anyattn._backends.cpu.spec import AttentionSpec
from anyattn._core.dtypes import DType
from anyattn._jit.convert import stored_type, widen
from anyattn._jit.ir import I64, Value
from anyattn._jit.memory import Buffer, Fields, load


class KeyRows(Protocol):
    """The rows of K, V or one of their scales for one head."""

    def at(self, key: Value) -> Value: ...


class StridedRows(NamedTuple):
    first: Value
    stride: Value

    def at(self, key: Value) -> Value:
        return self.first + key * self.stride


class PagedRows(NamedTuple):
    """Only keys below the sequence's length may be asked for."""

    job: Fields
    tensor: str
    kv_head: Value
    pages: Buffer

    def at(self, key: Value) -> Value:
        column = (key * self.job.page_factor) >> self.job.page_shift
        slot = key - column * self.job.k_shape2
        return row_address(self.job, self.tensor, self.pages.get(column), self.kv_head, slot)


class HeadGroup:
    """The `number`-th pair of sequence and key/value head."""

    def __init__(self, spec: AttentionSpec, job: Fields, number: Value) -> None:
        self.spec, self.job, self.number = spec, job, number
        self.entry = number // job.kv_heads
        self.kv_head = number - self.entry * job.kv_heads
        self.sequence = sequence_of(job, self.entry)
        self.queries = self.sequence.queries

    @property
    def rows(self) -> Value:
        return self.queries * self.job.group

    @property
    def recipe(self) -> Fields:
        return recipe_of(self.sequence)

    def length(self) -> Value:
        """The keys in use."""
        return self.sequence.length

    def offset(self) -> Value:
        """The position of the first query."""
        return self.sequence.offset

    def key_rows(self, tensor: str) -> KeyRows:
        job = self.job
        if self.spec.is_paged:
            return PagedRows(job, tensor, self.kv_head, Buffer(self.sequence.pages, I64))
        first = row_address(job, tensor, self.entry, self.kv_head, self.sequence.k_start)
        return StridedRows(first, job[f"{tensor}_row"])

    def query_row(self, tensor: str, head: Value, query: Value) -> Value:
        """Masks are never packed: their rows count from the sequence's start."""
        is_mask = tensor.removeprefix("grad_").startswith(MASKS)
        row = query if is_mask else query + self.sequence.q_start
        return row_address(self.job, tensor, self.entry, head, row)


def read_number(spec: AttentionSpec, address: Value, dtype: DType) -> Value:
    """One scale or sink."""
    return widen(load(stored_type(dtype), address), dtype, spec.scalar)
