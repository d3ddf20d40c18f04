"""Where one group of heads lies in memory: its query rows, and the keys that they share.

Under GQA a group's query heads are folded into rows. Row r is query `r // group` of its head
`r % group`, so that neighbouring rows see nearly the same keys.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from anyattn._backends.cpu.abi import MASKS, recipe_of, row_address, sequence_of
from anyattn._backends.cpu.mma import FMA, Mma
from anyattn._backends.cpu.spec import Access, AttentionSpec
from anyattn._core.dtypes import DType
from anyattn._jit.convert import best_widened, narrow, stored_type, widen
from anyattn._jit.flow import Variable, loop, repeat
from anyattn._jit.ir import I64, Index, Type, Value, minimum
from anyattn._jit.memory import CACHE_LINE, Buffer, Fields, load, store
from anyattn._jit.vectors import from_lanes, lane, lane_numbers, resized, split

LOCATED_AT_ONCE = 8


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
        column, slot = page_of(self.job, key)
        return row_address(self.job, self.tensor, self.pages.get(column), self.kv_head, slot)


def page_of(job: Fields, key: Value) -> tuple[Value, Value]:
    """A key's column in the block table, and its slot in that page."""
    column = (key * job.page_factor) >> job.page_shift
    return column, key - column * job.k_shape2


class LocatedRows(NamedTuple):
    """Rows whose pages have been looked up, for a head that lies `shift` bytes further on."""

    addresses: Buffer
    shift: Value

    def at(self, key: Value) -> Value:
        return self.addresses.get(key) + self.shift


class IndexedRows(NamedTuple):
    """The rows of the keys in a list, by their places there."""

    rows: KeyRows
    keys: Buffer

    def at(self, place: Value) -> Value:
        return self.rows.at(self.keys.get(place).to(I64))


KeyRows = StridedRows | PagedRows | LocatedRows | IndexedRows
"""The rows of K, V or one of their scales for one head."""
Scaling = Callable[[Value, Index, int], Value]
"""Takes some values of a row, the column of the first, and their count."""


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

    @property
    def length(self) -> Value:
        """The keys in use."""
        return self.sequence.length

    @property
    def offset(self) -> Value:
        """The position of the first query."""
        return self.sequence.offset

    def key_rows(self, tensor: str) -> KeyRows:
        job = self.job
        if self.spec.is_paged:
            return PagedRows(job, tensor, self.kv_head, Buffer(self.sequence.pages, I64))
        first = row_address(job, tensor, self.entry, self.kv_head, self.sequence.k_start)
        return StridedRows(first, job[f"{tensor}_row"])

    def locate(self, start: Value, stop: Value, tables: Mapping[str, Buffer]) -> None:
        """Lists the addresses of these keys' rows, a page at a time. It may write a few more."""
        rows, key = {tensor: self.key_rows(tensor) for tensor in tables}, Variable(start)
        steps = lane_numbers(I64.vector(LOCATED_AT_ONCE))
        with repeat() as pages:
            first = key.value
            pages.only_while(first < stop)
            key.set(minimum(first + self.job.k_shape2 - page_of(self.job, first)[1], stop))
            for tensor, table in tables.items():
                address, stride = rows[tensor].at(first).as_integer(), self.job[f"{tensor}_row"]
                addresses = steps * stride + address
                with loop(0, key.value - first, LOCATED_AT_ONCE) as at:
                    table.viewed(I64).put(first - start + at, addresses + at * stride)

    def scaling(self, tensor: str, key: Value) -> Scaling:
        """Turns the stored values in a row of K or V into real ones. Their tangents scale alike."""
        tensor = tensor.removeprefix("grad_")
        dtype = self.spec.scale_of(tensor)
        if dtype is None:
            return self.channel_scaling(tensor, self.channels)
        scale = read_number(self.spec, self.key_rows(f"{tensor}_scale").at(key), dtype)
        return lambda values, column, count: values * scale

    def channel_scaling(self, tensor: str, row_of: Callable[[str], Value]) -> Scaling:
        """Applies a scale of K or V if it is per channel. `row_of` finds it by its name."""
        access, name = self.spec.channels_of(tensor), f"{tensor}_scale"
        if access is None:
            return lambda values, column, count: values
        scales, row = Columns(self.job, name, access), row_of(name)
        return lambda values, column, count: values * scales.read(row, column, count, values.type)

    def channels(self, name: str) -> Value:
        """This head's row of a per-channel scale."""
        return row_address(self.job, name, self.entry, self.kv_head, 0)

    def columns(self, tensor: str) -> Columns:
        return Columns(self.job, tensor, getattr(self.spec, tensor))

    def size_of(self, tensor: str) -> int:
        is_value = tensor.removeprefix("grad_") in ("v", "out")
        return self.spec.value_size if is_value else self.spec.head_size

    def query_row(self, tensor: str, head: Value, query: Value) -> Value:
        """Masks are never packed: their rows count from the sequence's start."""
        if tensor in dict(self.spec.channel_scales):
            return self.channels(tensor)
        is_mask = tensor.removeprefix("grad_").startswith(MASKS)
        row = query if is_mask else query + self.sequence.q_start
        return row_address(self.job, tensor, self.entry, head, row)


class Columns:
    """The last axis of one tensor. No access touches more elements than it is asked for."""

    def __init__(self, job: Fields | Mapping[str, Value], tensor: str, access: Access) -> None:
        self.dtype = access.dtype
        self.contiguous = access.contiguous
        self._stored = stored_type(access.dtype)
        self._step: Index = access.dtype.size if access.contiguous else job[f"{tensor}_column"]

    def raw(self, row: Value, column: Index, count: int) -> Value:
        start = row + column * self._step
        if self.contiguous:
            return load(self._stored.vector(count), start)
        return from_lanes([load(self._stored, start + at * self._step) for at in range(count)])

    def read(self, row: Value, column: Index, count: int, result: Type) -> Value:
        """`count` elements as `result`, whose other lanes are zero."""
        stored = resized(self.raw(row, column, count), result.lanes)
        return widen(stored, self.dtype, result.element)

    def operands(self, row: Value, column: Index, count: int, spec: AttentionSpec) -> Value:
        """`count` elements of Q or K as one vector for their product."""
        stored = resized(self.raw(row, column, count), spec.mma.depth * spec.lanes)
        return spec.mma.pack_columns(stored, self.dtype, spec.vector)

    def vectors(
        self, row: Value, column: Value, count: int, vector: Type, mma: Mma = FMA
    ) -> list[Value]:
        """`count` elements as vectors of `mma`'s operands, widened as many at a time as is best."""
        width = vector.lanes * mma.depth
        run, vectors = max(width, best_widened(self.dtype)), []
        for at in range(0, count, run):
            size = min(run, count - at)
            lanes = run if size > width else width
            stored = resized(self.raw(row, column + at, size), lanes)
            packed = mma.pack_columns(stored, self.dtype, vector.vector(lanes // mma.depth))
            vectors += split(packed, vector.lanes)
        return vectors[: -(-count // width)]

    def write(self, row: Value, column: Index, count: int, values: Value) -> None:
        """Stores the first `count` lanes."""
        start, stored = row + column * self._step, narrow(values, self.dtype)
        if self.contiguous:
            store(start, resized(stored, count))
        else:
            for at in range(count):
                store(start + at * self._step, lane(stored, at))

    def lines(self, row: Value, count: int) -> list[Value]:
        """Addresses worth prefetching for a row of `count` elements."""
        size = count * self.dtype.size if self.contiguous else 0
        return [row + offset for offset in range(0, size, CACHE_LINE)]


def read_number(spec: AttentionSpec, address: Value, dtype: DType) -> Value:
    """One scale or sink."""
    return widen(load(stored_type(dtype), address), dtype, spec.scalar)
