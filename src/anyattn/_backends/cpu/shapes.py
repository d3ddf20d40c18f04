"""Generated code that checks the shapes of a call's views, and brings them to `(B, H, S, D)`.

It accepts exactly the shapes that `problem.validate` does, which then words any error. Only of an
`out` is it more wary, since Python can prove arrays apart that lie among each other.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from anyattn._backends.cpu.abi import (
    AXES,
    MASKS,
    MAX_LENGTH,
    SCALES,
    VIEW,
    element_size,
    has,
    shape_of,
    view_of,
)
from anyattn._jit.elementary import sqrt
from anyattn._jit.flow import function, require, when
from anyattn._jit.ir import F64, I64, Index, Value, absolute, maximum, minimum, select
from anyattn._jit.memory import Fields
from anyattn._problem.options import ARRAYS, FUNCTIONS, OPTIONS, Kind, names_of


def check(job: Fields) -> Index:
    """Gives 1 and fills in the job's sizes, or gives 0. Views start with their axes as given."""
    is_paged, is_packed = has(job, "block_table"), has(job, "cu_seqlens_q")
    is_ragged = is_paged | has(job, "cu_seqlens_k")
    _holds((job.q_rank >= 2) & (~is_packed | job.q_rank.equals(3)))
    kv_rank = select(is_paged, 4, job.q_rank)
    _holds(job.k_rank.equals(kv_rank) & job.v_rank.equals(kv_rank))
    _order_axes(job, is_paged, is_ragged)
    _check_tensors(job, is_ragged)
    _check_batch(job, is_paged, is_packed, is_ragged)
    _check_masks_and_indices(job, is_packed, is_ragged)
    _holds(reduce(maximum, (job.batch, job.queries, job.keys, job.k_shape2)) <= MAX_LENGTH)
    for name in names_of(Kind.PER_HEAD):
        view = view_of(job, name)
        with when(has(job, name)):
            _holds((view.rank >= 1) & (view.rank <= 2) & view.shape3.equals(job.q_shape1))
            _holds(_stretches(view.shape2, job.batch))
            shift_axes(view, 2)
    for name in names_of(Kind.PER_BATCH):
        view = view_of(job, name)
        is_one_each = view.rank.equals(1) & view.shape3.equals(job.batch)
        _holds(~has(job, name) | view.rank.equals(0) | is_one_each)
    with when(has(job, "out")):
        _check_out(job)
    with when(job.scale.differs(job.scale)):
        job.put("scale", 1 / sqrt(job.q_shape3.to(F64)))
    return 1


def _holds(condition: Value) -> None:
    require(condition, 0)


def _stretches(length: Value, full: Index) -> Value:
    return length.equals(1) | length.equals(full)


def _order_axes(job: Fields, is_paged: Value, is_ragged: Value) -> None:
    """A scale is checked against its tensor as given, and then takes the same order."""
    is_bshd = {"q": job.layout.differs(0)} | dict.fromkeys("kv", job.layout.differs(0) | is_ragged)
    for name in SCALES:
        scale, of = view_of(job, name), OPTIONS[name].of
        with when(has(job, name)):
            tensor = view_of(job, of)
            _holds(scale.rank <= tensor.rank)
            for length, full in zip(shape_of(scale), shape_of(tensor)[:3], strict=False):
                _holds(_stretches(length, full))
            scale.put("rank", tensor.rank)
            to_bhsd(scale, is_bshd[of])
            fits = scale.shape3.equals(1)
            if OPTIONS[name].per_channel:
                has_tokens = scale.shape2.differs(1) | (is_paged & scale.shape0.differs(1))
                fits = fits | (scale.shape3.equals(tensor.shape3) & ~has_tokens)
            _holds(fits)
    for name in is_bshd:
        to_bhsd(view_of(job, name), is_bshd[name])


def _check_tensors(job: Fields, is_ragged: Value) -> None:
    q, k, v = (shape_of(view_of(job, name)) for name in "qkv")
    _holds(is_ragged | q[0].equals(k[0]))
    _holds(k[0].equals(v[0]) & k[1].equals(v[1]) & k[2].equals(v[2]))
    _holds(q[3].equals(k[3]) & (q[3] > 0) & (v[3] > 0))
    group = q[1] // maximum(k[1], 1)
    _holds((group * k[1]).equals(q[1]))
    # With no query heads, there is no work for any key/value head.
    job.update(kv_heads=select(group > 0, k[1], 0), group=maximum(group, 1))
    job.update(batch=q[0], queries=q[2], keys=k[2])


def _check_batch(job: Fields, is_paged: Value, is_packed: Value, is_ragged: Value) -> None:
    with when(is_paged):
        _, _, rows, width = shape_of(view_of(job, "block_table"))
        _holds(job.block_table_rank.equals(2) & has(job, "kv_lengths") & (job.k_shape2 > 0))
        _holds(is_packed | rows.equals(job.batch))
        longest = minimum(width, 2 * MAX_LENGTH) * minimum(job.k_shape2, 2 * MAX_LENGTH)
        job.update(batch=rows, keys=longest)
    with when(is_ragged & ~is_paged):
        _holds(is_packed & (job.cu_seqlens_k_shape3 > 0))
        job.put("batch", job.cu_seqlens_k_shape3 - 1)
    for name in names_of(Kind.OFFSETS):
        view = view_of(job, name)
        _holds(~has(job, name) | (view.rank.equals(1) & view.shape3.equals(job.batch + 1)))


def _check_masks_and_indices(job: Fields, is_packed: Value, is_ragged: Value) -> None:
    """In a ragged batch, they need only cover the longest sequence, and may be longer."""
    for name in (*MASKS, "kv_indices"):
        _, _, rows, columns = shape_of(view_of(job, name))
        with when(has(job, name) & is_ragged):
            with when(is_packed & rows.differs(1)):
                job.put("queries", minimum(job.queries, rows))
            if name in MASKS:
                job.put("keys", select(columns.equals(1), job.keys, minimum(job.keys, columns)))
    with when(has(job, "kv_indices")):
        entries, heads, rows, listed = shape_of(view_of(job, "kv_indices"))
        _holds(_stretches(entries, job.batch) & _stretches(heads, job.k_shape1))
        _holds(_stretches(rows, job.queries) | (is_ragged & (rows > job.queries)))
        _holds(listed <= MAX_LENGTH)
    for name in MASKS:
        view, scores = view_of(job, name), (job.batch, job.q_shape1, job.queries, job.keys)
        with when(has(job, name)):
            for axis, (length, full) in enumerate(zip(shape_of(view), scores, strict=True)):
                _holds(_stretches(length, full) | (is_ragged & (length > full) & (axis >= 2)))
                view.put(f"shape{axis}", full)


def _check_out(job: Fields) -> None:
    out = view_of(job, "out")
    to_bhsd(out, job.layout.differs(0))
    _holds(out.rank.equals(job.q_rank))
    wanted = [*shape_of(view_of(job, "q"))[:3], job.v_shape3]
    for length, full in zip(shape_of(out), wanted, strict=True):
        _holds(length.equals(full))
    _holds(~overlaps_itself(out))
    for name in names_of(*ARRAYS):
        with when(has(job, name)):
            _holds(function("lie_apart", lie_apart, out.address, job.address_of(name)).differs(0))
    # A function's tables are not among the views, and a bad index must leave `out` as it was.
    for name in FUNCTIONS:
        _holds(job[name].equals(0))


def overlaps_itself(view: Fields) -> Value:
    lengths, strides = shape_of(view), [absolute(view[axis]) for axis in AXES]
    has_elements: Value = reduce(operator.and_, [length > 0 for length in lengths])
    return axes_overlap(lengths, strides, element_size(view)) & has_elements


def axes_overlap(lengths: Sequence[Value], strides: Sequence[Value], size: Value) -> Value:
    """Each axis must step over all that those with smaller strides span."""
    overlaps = []
    for axis, stride in enumerate(strides):
        span = size
        for other, step in enumerate(strides):
            if other != axis:
                span = span + select(step <= stride, step * (lengths[other] - 1), 0)
        overlaps.append((lengths[axis] > 1) & (stride < span))
    return reduce(operator.or_, overlaps)


def extent(view: Fields, period: Value | None = None) -> tuple[Value, Value]:
    """The address of its lowest byte, and that after its highest.

    Axes whose strides are multiples of `period` are left out.
    """
    start = stop = view.data.as_integer()
    for axis, length in zip(AXES, shape_of(view), strict=True):
        reach = view[axis] * (length - 1)
        if period is not None:
            reach = select((absolute(view[axis]) % period).equals(0), 0, reach)
        start, stop = start + minimum(reach, 0), stop + maximum(reach, 0)
    return start, stop + element_size(view)


def lie_apart(*addresses: Value) -> Value:
    (start, stop), (other_start, other_stop) = (extent(VIEW.at(it)) for it in addresses)
    return ((stop <= other_start) | (other_stop <= start)).to(I64)


def to_bhsd(view: Fields, is_bshd: Value) -> None:
    with when(is_bshd & (view.rank > 2)):
        view.update(head=view.row, row=view.head, shape1=view.shape2, shape2=view.shape1)


def shift_axes(view: Fields, places: int) -> None:
    """Moves the axes towards the front, as from `(B, H)` to `(B, H, 1, 1)`."""
    strides, lengths = [view[axis] for axis in AXES], shape_of(view)
    for axis, name in enumerate(AXES):
        is_new = axis + places >= len(AXES)
        view.put(name, 0 if is_new else strides[axis + places])
        view.put(f"shape{axis}", 1 if is_new else lengths[axis + places])
