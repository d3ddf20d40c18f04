"""Generated code that divides a call's work into units, and lays out its workspace.

Python, the C export and the MAX op all come through here. No choice made here changes a result's
bits: those follow from a sequence's recipe, and from splits that lie at fixed keys.
"""

from __future__ import annotations

from typing import NamedTuple

from anyattn._backends.cpu import indices
from anyattn._backends.cpu.abi import (
    AXES,
    CLAIM,
    DECODE_ROWS,
    KERNELS,
    MASKS,
    PHASES,
    PLACE,
    RECIPE,
    SEGMENT,
    SEQUENCE,
    SLOTS,
    SPAN,
    Status,
    aligned,
    each_member,
    element_size,
    has,
    open_job,
    recipe_of,
    require_memory,
    reserve,
    sequence_of,
    shape_of,
    view_of,
)
from anyattn._backends.cpu.sequences import read_sequences
from anyattn._backends.protocol import MOST_EXACT_QUERIES
from anyattn._jit.arithmetic import HASH_FACTOR
from anyattn._jit.flow import Variable, call, function, leave_with, loop, repeat, require, when
from anyattn._jit.ir import (
    F64,
    I1,
    I64,
    POINTER,
    Index,
    Value,
    absolute,
    as_value,
    bit_length,
    ceil_divide,
    clamp,
    constant,
    maximum,
    minimum,
    select,
)
from anyattn._jit.memory import Buffer, Fields, Record, clear
from anyattn._jit.processor import own_float_mode
from anyattn._jit.runtime.worker import HEADER
from anyattn._problem.options import MAX_OFFSET

_SECONDS_WORTH_A_THREAD = 8e-6
_SECONDS_PER_MASK_BYTE = 1 / 20e9
_UNITS_PER_THREAD = 4
_ENTRY_BITS = 48
_ENTRY_MASK = (1 << _ENTRY_BITS) - 1
_FEWEST_SHARED_KEYS = 64
_MOST_FAMILY_SPLITS = 1024
"""Of all its members, whose partials wait for one merge."""
_LEADER = Record(tag=I64, place=POINTER)


def schedule(job: Value) -> Value:
    """Returns how many threads can help, which is 0 if there is no work, or else a `Status`."""
    with own_float_mode():
        result = function("schedule", _schedule, job)
    return result


def _schedule(address: Value) -> Value:
    job = open_job(address)
    kernels = KERNELS.at(job.kernels)
    require(absolute(job.scale) <= kernels.largest_scale, Status.REFUSED)
    clear(address, HEADER.size + PHASES.size)
    job.put("workspace_used", 0)
    job.put("sequences", reserve(job, job.batch * SEQUENCE.size))
    job.put("order", reserve(job, job.batch * PLACE.size))
    require_memory(job)
    read_sequences(job, kernels)
    # The most heads that one unit may cover, if every thread is to have a few units.
    spare_heads = _choose_recipes(job, kernels) * job.kv_heads // (job.threads * _UNITS_PER_THREAD)
    with when(has(job, "block_table") & (job.order_size > 1) & (spare_heads > 1)):
        _form_families(job, spare_heads)
    _sort(Buffer(job.order, I64), job.order_size, step=len(PLACE.fields))
    needs = _divide(job, spare_heads)
    for name in MASKS:
        _reserve_spans(job, name)

    pieces = maximum(job.units, select(job.has_padding.differs(0), job.batch, 0))
    worthwhile = minimum(job.seconds / _SECONDS_WORTH_A_THREAD, job.threads.to(F64)).to(I64)
    workers = minimum(pieces, maximum(worthwhile, 1))
    job.put("workers", workers)
    _reserve_for_threads(job, kernels, needs)
    with when(kernels.bound.differs(0) & (job.units > 0)):
        call(kernels.bound, address)
    return workers


def _choose_recipes(job: Fields, kernels: Fields) -> Value:
    """Gives each sequence with work its kernel, its splits and a key by which to sort it.

    Returns the units that one key/value head of all of them has.
    """
    job.update(seconds=0, order_size=0, most_queries=0, most_keys=0)
    job.update(lowest_offset=MAX_OFFSET, highest_offset=-MAX_OFFSET)
    head_units = Variable(0)
    with loop(0, job.batch) as entry:
        sequence = sequence_of(job, entry)
        queries, length, offset = sequence.queries, sequence.length, sequence.offset
        with when((queries > 0) & (job.kv_heads > 0)):
            sequence.put("recipe", _recipe_for(job, queries))
            recipe, rows = recipe_of(sequence), queries * job.group
            start, stop = _keys_in_reach(job, sequence)
            with_lists, seen = has(job, "kv_indices"), minimum(stop - start, indices.listed(job))
            # A list is walked by its places, and each query has its own.
            start, stop = select(with_lists, 0, start), select(with_lists, seen, stop)
            may_split = rows <= recipe.most_split_rows
            first_split = select(may_split, start // recipe.split_keys, 0)
            splits = ceil_divide(stop, recipe.split_keys) - first_split
            splits = select(with_lists, minimum(splits, indices.MOST_SPLITS), splits)
            splits = select(may_split, maximum(splits, 1), 1)
            sequence.update(
                first_split=first_split,
                splits=splits,
                row_units=ceil_divide(rows, recipe.unit_rows),
            )
            sequence.update(members=1, most_splits=splits, total_splits=splits)
            sequence.update(next_member=entry, last_member=entry, shared_stop=0)
            head_units.set(head_units.value + sequence.splits * sequence.row_units)

            scores = rows.to(F64) * minimum(stop - start, job.left + job.right + 1).to(F64)
            moved = (rows + select(with_lists, queries, 1) * (stop - start)).to(F64)
            seconds = scores * kernels.seconds_per_score + moved * kernels.seconds_per_row
            # Sequences within a factor of two of each other keep their order.
            lightness = 0x7FF - (seconds.reinterpreted(I64) >> 52)
            place = PLACE.at(job.order + job.order_size * PLACE.size)
            place.put("entry", lightness << _ENTRY_BITS | entry)
            job.update(
                seconds=job.seconds + seconds * job.kv_heads.to(F64),
                order_size=job.order_size + 1,
                most_queries=maximum(job.most_queries, queries),
                most_keys=maximum(job.most_keys, length),
                lowest_offset=minimum(job.lowest_offset, offset),
                highest_offset=maximum(job.highest_offset, offset),
            )
    return head_units.value


def _keys_in_reach(job: Fields, sequence: Fields) -> tuple[Value, Value]:
    start = clamp(sequence.offset - job.left, 0, sequence.length)
    return start, clamp(sequence.offset + sequence.queries + job.right, start, sequence.length)


def _recipe_for(job: Fields, queries: Value) -> Value:
    rows = queries * job.group
    # The number of its `protocol.query_class`.
    doublings = bit_length(queries - 1) - (MOST_EXACT_QUERIES - 1).bit_length()
    query_class = select(queries <= MOST_EXACT_QUERIES, queries, MOST_EXACT_QUERIES + doublings)
    slot = select(rows < DECODE_ROWS, rows, DECODE_ROWS + query_class)
    recipes = job.kernels + KERNELS.size
    heads = job.batch * job.kv_heads * job.group
    slot = select(heads < RECIPE.at(recipes + slot * RECIPE.size).fewest_heads, slot + SLOTS, slot)
    address = recipes + slot * RECIPE.size
    with when(RECIPE.at(address).task.equals(0)):
        job.update(wanted_slot=slot, wanted_queries=queries)
        leave_with(Status.NO_RECIPE)
    return address


def _form_families(job: Fields, spare_heads: Value) -> None:
    """Joins sequences that share pages, and leaves only the leaders in the order.

    A hash table finds the latest leader with the same page at the same key.
    """
    bits = bit_length(job.order_size) + 1
    size = as_value(1, I64) << bits
    table = reserve(job, size * _LEADER.size)
    require_memory(job)
    clear(table, size * _LEADER.size)
    kept = Variable(job.order)
    with loop(0, job.order_size) as index:
        sort_key = PLACE.at(job.order + index * PLACE.size).entry
        entry, has_joined = sort_key & _ENTRY_MASK, Variable(constant(I1, 0))
        sequence = sequence_of(job, entry)
        recipe, (start, stop) = recipe_of(sequence), _keys_in_reach(job, sequence)
        with when((recipe.most_members > 1) & (stop - start >= _FEWEST_SHARED_KEYS)):
            # The key is rounded up, so that windows which start near each other agree on it.
            first = ceil_divide(start, recipe.split_keys) * recipe.split_keys
            first = select(first + _FEWEST_SHARED_KEYS <= stop, first, start)
            column = (first | (_FEWEST_SHARED_KEYS - 1)) * job.page_factor >> job.page_shift
            page = Buffer(sequence.pages, I64).get(column)
            kind = sequence.recipe.as_integer() + sequence.first_split
            tag = (page * HASH_FACTOR + kind) * HASH_FACTOR
            slot = Variable(tag >> (64 - bits))
            with repeat() as search:
                found = _LEADER.at(table + (slot.value & (size - 1)) * _LEADER.size)
                search.only_while(found.place.differs(0) & found.tag.differs(tag))
                slot.set(slot.value + 1)
            with when(found.place.differs(0)):
                has_joined.set(_join(job, PLACE.at(found.place), entry, column, spare_heads))
            with when(~has_joined.value):
                found.update(tag=tag, place=kept.value)
        with when(~has_joined.value):
            PLACE.at(kept.value).put("entry", sort_key)
            kept.set(kept.value + PLACE.size)
    job.put("order_size", (kept.value.as_integer() - job.order.as_integer()) // PLACE.size)


def _join(job: Fields, place: Fields, entry: Value, column: Value, spare_heads: Value) -> Value:
    """Adds an entry to a family if it fits, and shares the newest member's pages from `column`."""
    leader, sequence = sequence_of(job, place.entry & _ENTRY_MASK), sequence_of(job, entry)
    newest, recipe = sequence_of(job, leader.last_member), recipe_of(sequence)
    length, end = minimum(sequence.length, newest.length), Variable(column)
    with repeat() as search:
        search.only_while(end.value * job.k_shape2 < length)
        own, other = (Buffer(it.pages, I64).get(end.value) for it in (sequence, newest))
        search.only_while(own.equals(other))
        end.set(end.value + 1)
    shared_stop = minimum(end.value * job.k_shape2, length)
    start, stop = _keys_in_reach(job, sequence)
    # Members may take the place of a unit's heads only if they read little else.
    reads_little_else = 8 * (maximum(stop, newest.length) - shared_stop) <= stop - start
    heads = select(reads_little_else, 1, _task_heads(job, recipe, spare_heads))
    joins = (
        (end.value > column)
        & (8 * (shared_stop - start) >= stop - start)  # Less would not repay the extra partials.
        & sequence.recipe.equals(leader.recipe)
        & sequence.first_split.equals(leader.first_split)
        & (leader.members < minimum(recipe.most_members, spare_heads // heads))
        & (leader.total_splits + sequence.splits <= _MOST_FAMILY_SPLITS)
    )
    with when(joins):
        sequence.put("shared_stop", shared_stop)
        newest.update(next_member=entry, shared_stop=maximum(newest.shared_stop, shared_stop))
        leader.update(
            last_member=entry,
            members=leader.members + 1,
            most_splits=maximum(leader.most_splits, sequence.splits),
            total_splits=leader.total_splits + sequence.splits,
        )
        place.put("entry", place.entry & _ENTRY_MASK)  # It now sorts first.
    return joins


def _sort(words: Buffer, count: Value, step: int) -> None:
    """Shell's sort of every `step`-th word, which needs no memory."""
    gap = Variable(count)
    with repeat() as passes:
        passes.only_while(gap.value > 1)
        gap.set(maximum(gap.value * 5 // 11, 1))
        with loop(gap.value, count) as index:
            word, hole = words.get(index * step), Variable(index)
            with repeat() as sinking:
                earlier = hole.value - gap.value
                sinking.only_while(earlier >= 0)
                sinking.only_while(words.get(earlier * step) > word)
                words.put(hole.value * step, words.get(earlier * step))
                hole.set(earlier)
            words.put(hole.value * step, word)


class _Needs(NamedTuple):
    split_segments: Value
    partials_size: Value
    """Of the largest segment."""
    scratch_size: Value


def _divide(job: Fields, spare_heads: Value) -> _Needs:
    """Numbers the units of all the sequences, in their order."""
    units, segments, partials_size, scratch_size = (Variable(0) for _ in range(4))
    with loop(0, job.order_size) as index:
        place = PLACE.at(job.order + index * PLACE.size)
        place.update(entry=place.entry & _ENTRY_MASK, first_unit=units.value)
        sequence = sequence_of(job, place.entry)
        recipe, rows = recipe_of(sequence), sequence.queries * job.group
        heads = _task_heads(job, recipe, spare_heads // sequence.members)
        with each_member(job, place.entry) as member:
            sequence_of(job, member).put("task_heads", heads)
        units.set(units.value + job.kv_heads // heads * sequence.most_splits * sequence.row_units)

        def blocks(unit_count: Index) -> Value:
            task_rows = minimum(recipe.unit_rows * unit_count, rows)
            return heads * ceil_divide(task_rows, recipe.block_rows)

        scratch = recipe.scratch_size + blocks(recipe.most_units) * recipe.block_scratch_size
        scratch = scratch + indices.scratch_size(job)
        sequence.update(first_segment=segments.value, member_scratch_size=aligned(scratch))
        in_common = select(sequence.members > 1, recipe.family_scratch_size, 0)
        scratch = sequence.members * sequence.member_scratch_size + in_common
        scratch_size.set(maximum(scratch_size.value, scratch))
        with when(sequence.most_splits > 1):
            segments.set(segments.value + job.kv_heads // heads)
            partials = sequence.total_splits * sequence.row_units * blocks(1)
            partials = partials * recipe.block_partial_size
            partials_size.set(maximum(partials_size.value, partials))
    job.put("units", units.value)
    return _Needs(segments.value, partials_size.value, scratch_size.value)


def _task_heads(job: Fields, recipe: Fields, at_most: Value) -> Value:
    """Heads that lie side by side are read together: picking one out halves the bandwidth."""
    side_by_side = job.k_head.differs(0) & (absolute(job.k_head) < absolute(job.k_row))
    at_most = select(side_by_side, minimum(at_most, recipe.most_task_heads), 1)
    divisor = Variable(clamp(at_most, 1, job.kv_heads))
    with repeat() as search:
        search.only_while((job.kv_heads % divisor.value).differs(0))
        divisor.set(divisor.value - 1)
    return divisor.value


def _reserve_spans(job: Fields, name: str) -> None:
    """One span for each distinct row of a mask, broadcast as the mask is."""
    mask, spans = view_of(job, name), view_of(job, f"{name}_spans")
    spans.put("shape0", 0)
    with when(has(job, name) & (job.units > 0)):
        rows = as_value(1, I64)
        for axis, length in reversed([*zip(AXES[:3], shape_of(mask), strict=False)]):
            is_distinct = mask[axis].differs(0)
            spans.put(axis, select(is_distinct, rows * SPAN.size, 0))
            rows = select(is_distinct, rows * length, rows)
        spans.update(data=reserve(job, rows * SPAN.size), shape0=rows)
        row_size = select(mask.column.differs(0), mask.shape3, 1) * element_size(mask)
        seconds = rows.to(F64) * row_size.to(F64) * constant(F64, _SECONDS_PER_MASK_BYTE)
        job.put("seconds", job.seconds + seconds)


def _reserve_for_threads(job: Fields, kernels: Fields, needs: _Needs) -> None:
    # Only the segment that each thread is in, and the next one to be claimed, can be unfinished.
    buffers = minimum(needs.split_segments, job.workers + 1)
    first_counter = job.workspace_used
    job.update(
        segments=reserve(job, needs.split_segments * SEGMENT.size),
        buffers_taken=reserve(job, buffers * I64.size),
        claims=reserve(job, job.workers * CLAIM.size),
        progress=reserve(job, kernels.is_backward * (job.units + 1) * I64.size),
    )
    counters_size = job.workspace_used - first_counter
    job.update(
        buffer_count=buffers,
        buffer_size=aligned(needs.partials_size),
        scratch_size=aligned(needs.scratch_size),
    )
    job.update(
        buffers=reserve(job, buffers * job.buffer_size),
        scratch=reserve(job, job.workers * job.scratch_size),
    )
    require_memory(job)
    clear(job.workspace + first_counter, counters_size)
