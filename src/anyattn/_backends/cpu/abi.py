"""The records that a caller, the scheduler and the kernels share in memory.

A front end (Python's binding or the C interface) fills in a job's `CALL`. The scheduler adds its
`SCHEDULE` and a `SEQUENCE` for each batch entry, with a `RECIPE` from the call's `KERNELS`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

from anyattn._core import dtypes
from anyattn._jit.flow import Variable, define, loop, require, when
from anyattn._jit.ir import F64, I32, I64, POINTER, Index, Value
from anyattn._jit.memory import CACHE_LINE, Fields, Record, load
from anyattn._jit.runtime.worker import HEADER, shared_counters
from anyattn._problem.options import ARRAYS, DIFFERENTIABLE, FUNCTIONS, Kind, names_of

MAX_LENGTH = 1 << 30
"""Key numbers are compared in 32-bit lanes. As the most batch entries, it bounds the workspace."""
DECODE_ROWS = 16
"""A sequence with fewer rows than this may use the decode kernel."""

ALIGNMENT = 2 * CACHE_LINE
"""Of the workspace, and of each thread's part of it."""

AXES = ("batch", "head", "row", "column")
MASKS = names_of(Kind.SCORES)
SCALES = names_of(Kind.SCALE)
GRADIENTS = tuple(f"grad_{it}" for it in ("out", "lse", *DIFFERENTIABLE) if it != "alibi_slopes")
"""The slopes are a table of the adjustment, whose gradient goes through `windows`."""
EXPRESSIONS = ("adjustment", *FUNCTIONS)
"""The adjustment is softcap and ALiBi together."""

DTYPE_CODES = {dtype: number << 8 | dtype.size for number, dtype in enumerate(dtypes.ALL, 1)}
"""The low byte of a code is the size of an element. No array has the code 0."""

# An array as `(B, H, S, D)`. Strides are in bytes, and 0 along an axis of length 1.
VIEW = Record(
    data=POINTER,
    **dict.fromkeys(AXES, I64),
    **{f"shape{axis}": I64 for axis in range(len(AXES))},
    rank=I64,
    dtype=I64,
    # The memory of an array that was given as one number.
    number=I64,
)
_VIEWS = (*names_of(*ARRAYS), "out", "lse", "stats", *(f"{it}_spans" for it in MASKS), *GRADIENTS)

CALL = Record(
    # An array's name gives its address, and `q_row` and the like the rest of its view.
    **{
        name if field == "data" else f"{name}_{field}": type
        for name in _VIEWS
        for field, type in VIEW.fields.items()
    },
    **dict.fromkeys(names_of(Kind.NUMBER), F64),
    # Each points to the values that an expression captured, or is null.
    **dict.fromkeys(EXPRESSIONS, POINTER),
    dropout=POINTER,
    batch=I64,
    kv_heads=I64,
    group=I64,
    # In a ragged batch, these two only bound the lengths.
    queries=I64,
    keys=I64,
    # How far a query sees on each side, by the window and causality.
    left=I64,
    right=I64,
    # Whether tasks of different heads or batch entries add to the same gradient of a mask.
    units_share_gradients=I64,
    # Where tasks sum the gradients of tables, if any are wanted.
    windows=POINTER,
    kernels=POINTER,
    threads=I64,
    workspace=POINTER,
    workspace_size=I64,
    # The table of `waiting`. It is null in a C library, whose threads never wait.
    sleepers=POINTER,
)

SCHEDULE = Record(
    seconds=F64,
    workspace_used=I64,
    # With `Status.NO_RECIPE`, the slot to fill and the number of queries that it is for.
    wanted_slot=I64,
    wanted_queries=I64,
    sequences=POINTER,
    # The sequences that have any work, heaviest first, as `PLACE`s.
    order=POINTER,
    order_size=I64,
    has_padding=I64,
    # key // page_size is (key * page_factor) >> page_shift.
    page_factor=I64,
    page_shift=I64,
    # Split-KV: a `SEGMENT` for each segment, and buffers for the partial results of those begun.
    segments=POINTER,
    buffers=POINTER,
    buffer_size=I64,
    buffer_count=I64,
    buffers_taken=POINTER,
    # For the backward kernel: a word for each unit, and one more.
    progress=POINTER,
    # A `CLAIM` for each thread.
    claims=POINTER,
    # The range of the lengths and offsets, for the bounds of expressions.
    **dict.fromkeys(("most_queries", "most_keys", "lowest_offset", "highest_offset"), I64),
)
PHASES = shared_counters(
    "next_mask_row", "scanned_mask_rows", "next_padding", "finished_units", "next_claim"
)
CLAIM = shared_counters("start", "stop")
"""The units that a thread has claimed, and that no thread has begun."""

JOB = HEADER + PHASES + SCHEDULE + CALL

# A segment is `task_heads` key/value heads of one sequence. Its units of work are every block of
# `unit_rows` rows for the first split of the keys, then for the next, and so on.
SEQUENCE = Record(
    q_start=I64,
    queries=I64,
    # The rows of q after the queries in use.
    padding=I64,
    k_start=I64,
    length=I64,
    offset=I64,
    pages=POINTER,
    recipe=POINTER,
    first_split=I64,
    splits=I64,
    row_units=I64,
    task_heads=I64,
    first_segment=I64,
    # Sequences that share pages form a family, and only its leader has a `PLACE`. The leader's
    # segments and units cover every member. Any other sequence leads a family of one.
    next_member=I64,
    # Up to this key, a member shares pages with the one before or after it.
    shared_stop=I64,
    # The rest is the leader's.
    last_member=I64,
    members=I64,
    most_splits=I64,
    total_splits=I64,
    member_scratch_size=I64,
)
PLACE = Record(entry=I64, first_unit=I64)
SEGMENT = Record(finished_units=I64, buffer=I64)


class Recipe(NamedTuple):
    """How one kernel runs. A block is the rows that it works on together: a strip, or a pass."""

    unit_rows: int
    block_rows: int
    most_units: int
    scratch_size: int
    block_scratch_size: int
    most_task_heads: int = 1
    split_keys: int = 1
    most_split_rows: int = 0
    task_spans_splits: bool = False
    block_partial_size: int = 0
    most_members: int = 1
    family_scratch_size: int = 0


RECIPE = Record(
    # task(*Task)
    task=POINTER,
    # merge(job, scratch, group, partials), once all the splits of a segment are done
    merge=POINTER,
    # A call with fewer heads over its batch takes the recipe `SLOTS` further on.
    fewest_heads=I64,
    **dict.fromkeys(Recipe._fields, I64),
)

# What calls of one structure share. Two recipes for each slot follow it in memory.
KERNELS = Record(
    is_backward=I64,
    uses_positions=I64,
    largest_scale=F64,
    # On one thread, roughly. These only decide how many threads a call is worth.
    seconds_per_score=F64,
    seconds_per_row=F64,
    # scan(mask's view, spans, first row, stop row), or null
    **{f"scan_{name}": POINTER for name in MASKS},
    # bound(job), or null
    bound=POINTER,
)
SLOTS = 64
"""A sequence's slot is its number of rows if that is below `DECODE_ROWS`. If not, it is
`DECODE_ROWS` plus the rank of its queries' class, by which tuning records are kept."""

DROPOUT = Record(seed=I64, threshold=I64, gain=F64, first_row=I64, key_shift=I64)
SPAN = Record(start=I64, stop=I64, irregular=I64)
"""A row of a mask: its first and past-the-last visible key, and whether it acts in between."""


class Task(NamedTuple):
    """What a kernel is given. A group is numbered `entry * kv_heads + kv_head`."""

    job: Value
    scratch: Value
    group: Value
    """The segment's first."""
    segment_start: Value
    """The number of the segment's first unit in the whole job."""
    first_unit: Value
    """Counted from the segment's first."""
    unit_count: Value
    partials: Value
    """The segment's buffer, if its keys are split."""
    next_group: Value
    next_unit: Value
    """Where the thread is likely to go on, so that the kernel can prefetch from there."""


def define_kernel(run: Callable[[Task], None], merge: Callable[..., None] | None = None) -> None:
    """Exports the functions that a `RECIPE` points to."""
    types = [POINTER, POINTER, I64, I64, I64, I64, POINTER, I64, I64]
    define("task", types, lambda *values: run(Task(*values)), exported=True)
    define("merge", [POINTER, POINTER, I64, POINTER], merge or (lambda *_: None), exported=True)


class Status(IntEnum):
    """Why a job was not scheduled."""

    REFUSED = -1
    NO_RECIPE = -2
    NO_MEMORY = -3


def attention_job(address: Value) -> Fields:
    """A job that has been scheduled, and so no longer changes."""
    return JOB.at(address, fixed=True)


def open_job(address: Value) -> Fields:
    """A job that is still being written."""
    return JOB.at(address)


def view_of(job: Fields, name: str) -> Fields:
    return VIEW.at(job.address_of(name))


def has(job: Fields, name: str) -> Value:
    return job[f"{name}_dtype"].differs(0)


def shape_of(view: Fields) -> list[Value]:
    return [view[f"shape{axis}"] for axis in range(len(AXES))]


def element_size(view: Fields) -> Value:
    return view.dtype & 0xFF


def integer_at(view: Fields, row: Index, column: Index) -> Value:
    """An element of an int32 or int64 array."""
    address = view.data + (view.row * row + view.column * column)
    number = Variable(load(I32, address).to(I64))
    with when(element_size(view).equals(I64.size)):
        number.set(load(I64, address))
    return number.value


def sequence_of(job: Fields, entry: Value) -> Fields:
    return SEQUENCE.at(job.sequences + entry * SEQUENCE.size, fixed=job.is_fixed)


@contextmanager
def each_member(job: Fields, leader: Value) -> Iterator[Value]:
    """Loops over the entries of a family, from its leader on."""
    entry = Variable(leader)
    with loop(0, sequence_of(job, leader).members):
        yield entry.value
        entry.set(sequence_of(job, entry.value).next_member)


def recipe_of(sequence: Fields) -> Fields:
    return RECIPE.at(sequence.recipe, fixed=True)


def row_address(job: Fields, tensor: str, entry: Value, head: Value, row: Index) -> Value:
    offset = entry * job[f"{tensor}_batch"] + head * job[f"{tensor}_head"]
    return job[tensor] + (offset + row * job[f"{tensor}_row"])


def reserve(job: Fields, size: Value) -> Value:
    """The address of some workspace, which may be used only after `require_memory`."""
    used = job.workspace_used
    job.put("workspace_used", used + aligned(size))
    return job.workspace + used


def require_memory(job: Fields) -> None:
    require(job.workspace_used <= job.workspace_size, Status.NO_MEMORY)


def aligned(size: Value) -> Value:
    return (size + (ALIGNMENT - 1)) & -ALIGNMENT
