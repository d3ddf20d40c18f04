"""The kernel for `kv_indices`: each query, with its GQA group, is a decode over gathered rows.

Decode's steps run unchanged, over places in the query's set of keys. Only the addresses of K and V,
and the rules that depend on a key's position, look the place up.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from anyattn._backends.cpu import indices
from anyattn._backends.cpu.abi import Task, attention_job, define_kernel, row_address
from anyattn._backends.cpu.addressing import HeadGroup, IndexedRows, KeyRows
from anyattn._backends.cpu.block_mask import Verdict, box_of_rows, classify
from anyattn._backends.cpu.decode import attend_split
from anyattn._backends.cpu.outlining import outlined
from anyattn._backends.cpu.passes import DecodeSpec, Heads
from anyattn._backends.cpu.rows import KeyRange
from anyattn._backends.cpu.softmax import OnlineSoftmax
from anyattn._jit.convert import stored_type
from anyattn._jit.flow import loop, when
from anyattn._jit.ir import I64, Value, ceil_divide, constant, minimum, select
from anyattn._jit.memory import Buffer, Fields
from anyattn._jit.runtime.worker import still_wanted

MOST_ROWS = 64


@dataclass(frozen=True)
class IndexedSpec(DecodeSpec):
    rows: int
    """The heads of one query that are attended together. It divides the group."""


@dataclass(frozen=True)
class IndexedProgram:
    """A unit of work is one split of the keys for a block of rows. Splits are counted first."""

    spec: IndexedSpec

    def emit(self) -> None:
        define_kernel(self._attend, self._merge)

    def _attend(self, task: Task) -> None:
        splits = HeadGroup(self.spec, attention_job(task.job), task.group).sequence.splits
        with loop(task.first_unit, task.first_unit + task.unit_count) as unit:
            heads = QueryHeads(self.spec, task.job, task.scratch, task.group, unit // splits)
            with when(still_wanted(heads.group.job)):
                with when(unit.equals(task.first_unit) | (unit % splits).equals(0)):
                    heads.describe_rows()
                    heads.load_queries()
                    heads.read_list()
                state = select(splits > 1, heads.partial(task.partials, unit), heads.own_state)
                attend_split(heads, state, heads.keys_of(unit % splits))
                with when(splits.equals(1)):
                    heads.store_rows()

    def _merge(self, job: Value, scratch: Value, group: Value, partials: Value) -> None:
        sequence = HeadGroup(self.spec, attention_job(job), group).sequence
        with loop(0, sequence.row_units) as block:
            heads = QueryHeads(self.spec, job, scratch, group, block)
            heads.describe_rows()

            @contextmanager
            def each_partial() -> Iterator[OnlineSoftmax]:
                with loop(block * sequence.splits, (block + 1) * sequence.splits) as unit:
                    yield self.spec.softmax_at(heads.partial(partials, unit))

            self.spec.softmax_at(heads.own_state).merge(heads.slots, each_partial)
            heads.store_rows()


class IndexedGroup(HeadGroup):
    """Some heads of one query, whose keys are those of a set."""

    def __init__(self, spec: IndexedSpec, job: Fields, number: Value, keys: indices.KeySet) -> None:
        super().__init__(spec, job, number)
        self._rows, self._set = spec.rows, keys

    @property
    def rows(self) -> Value:
        return constant(I64, self._rows)

    @property
    def length(self) -> Value:
        return self._set.count

    def key_rows(self, tensor: str) -> KeyRows:
        return IndexedRows(super().key_rows(tensor), self._set.keys)

    def locate(self, start: Value, stop: Value, tables: Mapping[str, Buffer]) -> None:
        rows = {tensor: self.key_rows(tensor) for tensor in tables}
        with loop(start, stop) as place:
            for tensor, table in tables.items():
                table.put(place - start, rows[tensor].at(place))


class QueryHeads(Heads):
    """One block of rows. Its scratch memory starts with the query's set of keys."""

    spec: IndexedSpec

    def __init__(
        self, spec: IndexedSpec, job: Value, scratch: Value, group: Value, block: Value
    ) -> None:
        self._set = indices.KeySet(attention_job(job), scratch)
        self._first_row = block * spec.rows
        super().__init__(spec, job, scratch + indices.scratch_size(attention_job(job)), group)
        self.state = (job, scratch, group, block)

    def rebuilt(self, *state: Value) -> QueryHeads:
        return QueryHeads(self.spec, *state)

    def group_at(self, job: Fields, number: Value) -> HeadGroup:
        return IndexedGroup(self.spec, job, number, self._set)

    def positions_from(self, place: Value) -> Value:
        return self._set.keys.get(place, self.spec.lanes)

    def span_of(self, places: KeyRange) -> KeyRange:
        first, last = (self._set.keys.get(at).to(I64) for at in (places.start, places.stop - 1))
        return KeyRange(first, last + 1)

    @contextmanager
    def runs_of(self, places: KeyRange) -> Iterator[tuple[Value, KeyRange]]:
        with loop(*places) as place:
            yield place, self.span_of(KeyRange(place, place + 1))

    def keys_of(self, split: Value) -> KeyRange:
        """The splits follow from the set alone, and not from the length of its list."""
        spec, count = self.spec, self._set.count
        size = ceil_divide(count, indices.MOST_SPLITS * spec.split_keys) * spec.split_keys
        stop = select(self.group.sequence.splits > 1, minimum((split + 1) * size, count), count)
        return KeyRange(split * size, stop)

    def classify(self, keys: KeyRange) -> Verdict:
        rows = box_of_rows(self.group, self._first_row, self._first_row + self.spec.rows)
        return classify(self.group, rows, self.span_of(keys))

    @outlined
    def describe_rows(self) -> None:
        whole = HeadGroup(self.spec, self.group.job, self.group.number)
        self.rows.clear_summary()
        self.rows.fill(whole, self._first_row, self.group.rows, (0, self.slots))

    @outlined
    def read_list(self) -> None:
        group, job = self.group, self.group.job
        row = row_address(
            job, "kv_indices", group.entry, group.kv_head, self._first_row // job.group
        )
        assert self.spec.kv_indices
        self._set.read(row, stored_type(self.spec.kv_indices), *self.rows.keys)
