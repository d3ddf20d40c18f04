"""Generated code that checks a call's lengths, offsets and pages, and fills in each `SEQUENCE`.

Each number is read once and copied, so that no other thread can change it once checked.
"""

from __future__ import annotations

from anyattn._backends.cpu import indices
from anyattn._backends.cpu.abi import (
    MAX_LENGTH,
    Status,
    has,
    integer_at,
    require_memory,
    reserve,
    sequence_of,
    shape_of,
    view_of,
)
from anyattn._core.checks import UNBOUNDED
from anyattn._jit.flow import Variable, loop, require, when
from anyattn._jit.ir import I64, Index, Value, as_value, bit_length, ceil_divide, minimum
from anyattn._jit.memory import Buffer, Fields
from anyattn._problem.options import MAX_OFFSET


def read_sequences(job: Fields, kernels: Fields) -> None:
    _locate_sequences(job, kernels)
    with when(has(job, "block_table")):
        _copy_pages(job)
    with when(has(job, "kv_indices")):
        require(indices.are_in_range(job), Status.REFUSED)


def _locate_sequences(job: Fields, kernels: Fields) -> None:
    q_rows, k_rows = _Rows(job, "q", job.queries), _Rows(job, "k", job.keys)
    # With fewer keys than queries, a call that says no more may mean either alignment.
    has_positions = kernels.uses_positions.differs(0) | (minimum(job.left, job.right) < UNBOUNDED)
    must_align = has_positions & has(job, "kv_lengths")
    must_align = must_align & ~has(job, "q_offset") & ~has(job, "q_lengths")
    job.put("has_padding", 0)
    with loop(0, job.batch) as entry:
        (q_start, rows), (k_start, room) = q_rows.of(entry), k_rows.of(entry)
        queries = _per_batch(job, "q_lengths", entry, rows, (0, rows))
        length = _per_batch(job, "kv_lengths", entry, room, (0, room))
        offset = _per_batch(job, "q_offset", entry, length - queries, (-MAX_OFFSET, MAX_OFFSET))
        require((rows <= job.queries) & (length <= job.keys), Status.REFUSED)
        require(~(must_align & (length > 0) & (length < rows)), Status.REFUSED)
        sequence_of(job, entry).update(
            q_start=q_start,
            queries=queries,
            padding=rows - queries,
            k_start=k_start,
            length=length,
            offset=offset,
        )
        is_padded = (queries < rows) & (job.kv_heads > 0) & kernels.is_backward.equals(0)
        job.put("has_padding", job.has_padding | is_padded.to(I64))
    q_rows.check_end()
    k_rows.check_end()


class _Rows:
    """The rows of q or k that each sequence has: all of them, unless they are packed."""

    def __init__(self, job: Fields, tensor: str, unpacked: Value) -> None:
        self._offsets = view_of(job, f"cu_seqlens_{tensor}")
        self._is_packed = self._offsets.dtype.differs(0)
        self._tokens, self._unpacked = job[f"{tensor}_shape2"], unpacked
        self._start = Variable(0)
        with when(self._is_packed):
            require(integer_at(self._offsets, 0, 0).equals(0), Status.REFUSED)

    def of(self, entry: Value) -> tuple[Value, Value]:
        """The first row and the number of rows. Entries must come in order."""
        start, count = self._start.value, Variable(self._unpacked)
        with when(self._is_packed):
            stop = integer_at(self._offsets, 0, entry + 1)
            require((stop >= start) & (stop <= self._tokens), Status.REFUSED)
            count.set(stop - start)
            self._start.set(stop)
        return start, count.value

    def check_end(self) -> None:
        require(~self._is_packed | self._start.value.equals(self._tokens), Status.REFUSED)


def _per_batch(
    job: Fields, name: str, entry: Value, default: Value, limits: tuple[Index, Index]
) -> Value:
    number = Variable(default)
    with when(has(job, name)):
        number.set(integer_at(view_of(job, name), 0, entry))
        require((number.value >= limits[0]) & (number.value <= limits[1]), Status.REFUSED)
    return number.value


def _copy_pages(job: Fields) -> None:
    """Only the pages in use are read, so the rest of the block table may hold anything."""
    page_count, _, page_size, _ = shape_of(view_of(job, "k"))
    # With this many fractional bits, a product gives the exact quotient of every key.
    shift = bit_length(page_size) + MAX_LENGTH.bit_length()
    job.update(page_shift=shift, page_factor=ceil_divide(as_value(1, I64) << shift, page_size))
    total = Variable(0)
    with loop(0, job.batch) as entry:
        total.set(total.value + ceil_divide(sequence_of(job, entry).length, page_size))
    unused = Variable(reserve(job, total.value * I64.size))
    require_memory(job)
    with loop(0, job.batch) as entry:
        sequence, pages = sequence_of(job, entry), Buffer(unused.value, I64)
        count = ceil_divide(sequence.length, page_size)
        with loop(0, count) as column:
            page = integer_at(view_of(job, "block_table"), entry, column)
            require((page >= 0) & (page < page_count), Status.REFUSED)
            pages.put(column, page)
        sequence.put("pages", pages.address)
        unused.set(pages.at(count))
