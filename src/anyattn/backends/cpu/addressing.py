"""Where one group of heads lies in memory: its query rows, and the keys that they share.

A group's query heads are folded into rows. Row r is query `r // group` of its head `r % group`,
so that neighbouring rows see nearly the same keys.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

from anyattn.backends.cpu.arguments import SEQUENCE, row_address
from anyattn.backends.cpu.spec import AttentionSpec
from anyattn.codegen.convert import stored_type, widen
from anyattn.codegen.flow import Variable, repeat, when
from anyattn.codegen.ir import I64, Index, Value, as_value, select
from anyattn.codegen.memory import Buffer, Fields, load
from anyattn.dtypes import DType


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
        slot = key - column * self.job.page_size
        return row_address(self.job, self.tensor, self.pages.get(column), self.kv_head, slot)


class HeadGroup:
    """The `number`-th pair of sequence and key/value head."""

    def __init__(self, spec: AttentionSpec, job: Fields, number: Value) -> None:
        self.spec, self.job, self.number = spec, job, number
        sequence = number // job.kv_heads
        self.kv_head = number - sequence * job.kv_heads
        self._own = _sequence(job, sequence) if spec.is_ragged else None
        self.entry = self._own.entry if self._own else sequence
        self.queries = (self._own or job).queries

    @property
    def rows(self) -> Value:
        return self.queries * self.job.group

    def length(self) -> Value:
        """The keys in use."""
        return self._own.length if self._own else self._given(self.job.kv_lengths, self.job.keys)

    def offset(self) -> Value:
        """The position of the first query."""
        if self._own:
            return self._own.offset
        return self._given(self.job.q_offsets, self.length() - self.queries)

    def key_rows(self, tensor: str) -> KeyRows:
        job = self.job
        if self.spec.is_paged:
            pages = Buffer(job.block_table, I64).shifted(self.entry * job.table_width)
            return PagedRows(job, tensor, self.kv_head, pages)
        start = self._own.k_start if self._own else 0
        first = row_address(job, tensor, self.entry, self.kv_head, start)
        return StridedRows(first, job[f"{tensor}_row"])

    def query_row(self, tensor: str, head: Value, query: Value) -> Value:
        """Masks are never packed: their rows count from the sequence's start."""
        is_packed = self._own and not tensor.removeprefix("grad_").startswith(("mask", "bias"))
        row = query + self._own.q_start if self._own and is_packed else query
        return row_address(self.job, tensor, self.entry, head, row)

    def _given(self, per_batch: Value, default: Value) -> Value:
        value = Variable(default)
        with when(per_batch.differs(0)):
            value.set(Buffer(per_batch, I64).get(self.entry))
        return value.value


def read_number(spec: AttentionSpec, address: Value, dtype: DType) -> Value:
    """One scale or sink."""
    return widen(load(stored_type(dtype), address), dtype, spec.scalar)


class Segment(NamedTuple):
    """The units of one sequence's `task_heads` key/value heads, from head group `group`."""

    group: Value
    start: Value
    stop: Value


def segment_of(spec: AttentionSpec, job: Fields, unit: Value) -> Segment:
    sequence: Index
    if spec.is_ragged:
        sequence = _sequence_with(job, unit)
        own = _sequence(job, sequence)
        first, size = own.first_unit, own.segment_units
    else:
        sequence, first, size = 0, as_value(0, I64), job.segment_units
    number = (unit - first) // size
    start = first + number * size
    return Segment(job.kv_heads * sequence + number * job.task_heads, start, start + size)


def _sequence(job: Fields, number: Value) -> Fields:
    return Fields((SEQUENCE,), job.sequences + number * SEQUENCE.size, fixed=True)


def _sequence_with(job: Fields, unit: Value) -> Value:
    low, high = Variable(0), Variable(job.sequence_count)
    with repeat() as search:
        search.only_while(low.value + 1 < high.value)
        middle = (low.value + high.value) >> 1
        is_later = _sequence(job, middle).first_unit <= unit
        low.set(select(is_later, middle, low.value))
        high.set(select(is_later, high.value, middle))
    return low.value
