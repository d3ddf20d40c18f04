"""Python's way into the scheduler: generated built-ins that read a call's own objects.

`read` takes the commonest forms of each kind of argument, and names the others for Python to parse.
It never says why it refuses a call: Python's validation does. `entry.Frame` calls all of this.
"""

from __future__ import annotations

from dataclasses import dataclass

from anyattn._backends.cpu import shapes
from anyattn._backends.cpu.abi import (
    AXES,
    GRADIENTS,
    VIEW,
    Status,
    element_size,
    has,
    shape_of,
    view_of,
)
from anyattn._backends.cpu.mma import PAIRED_SCALES
from anyattn._backends.cpu.readers import BORROWED, FRAME, READERS, TENSOR, open_frame, read_array
from anyattn._backends.cpu.schedule import schedule
from anyattn._backends.cpu.worker import work
from anyattn._jit import cpython
from anyattn._jit.cpython import Python, define_builtin
from anyattn._jit.flow import (
    Variable,
    function,
    leave_with,
    stack_slot,
    when,
)
from anyattn._jit.ir import (
    I1,
    I8,
    I64,
    POINTER,
    Value,
    absolute,
    constant,
    select,
)
from anyattn._jit.memory import Buffer, Fields, load
from anyattn._jit.runtime import ready
from anyattn._jit.runtime.team import SECONDS_WORTH_INTERRUPTING
from anyattn._jit.runtime.worker import ENTRY, define_worker
from anyattn._problem.options import (
    DEFAULTS,
    FUNCTIONS,
    INTEGER_ARRAYS,
    OPTIONS,
    READ_IN_PLACE,
    Kind,
    names_of,
)


@dataclass(frozen=True)
class Binding:
    layout: tuple[int, ...] = cpython.LAYOUT

    def emit(self) -> None:
        define_worker(work)
        define_builtin("read", 1, _read)
        define_builtin("place", 3, _place)
        define_builtin("launch", 4, _launch)


def _read(address: Value, arguments: Value) -> Value:
    """`read(arguments)`: their structure as bytes, or an int if they cannot be run as they are.

    The int has a bit for each argument that needs parsing, or is 0 if the shapes are wrong.
    """
    frame, python = open_frame(address)
    unread, sources = Variable(0), {}
    for index, (name, option) in enumerate(OPTIONS.items()):
        sources[name] = READERS[option.kind](frame, python, name, python.item(arguments, index))
        unread.set(unread.value | sources[name].equals(0).to(I64) << index)
    with when(unread.value.differs(0)):
        leave_with(python.new_int(unread.value))
    for name in ("stats", *GRADIENTS):
        view_of(frame, name).put("dtype", 0)
    with when(function("check_shapes", lambda it: shapes.check(FRAME.at(it)), address).equals(0)):
        leave_with(python.new_int(0))
    is_adjusted = (frame.softcap > 0) | has(frame, "alibi_slopes")
    frame.update(
        adjustment=select(is_adjusted, frame.address_of("adjustment0"), 0),
        units_share_gradients=0,
        right=select(frame.causal.differs(0), 0, frame.right),
    )
    frame.put("q_source", sources["q"])
    return _structure(frame, python)


def _structure(frame: Fields, python: Python) -> Value:
    """All that a kernel, a tuning record or the allocation of the result may depend on.

    It says which options are given, so that a warm call never passes one that a plan would refuse.
    """
    size = absolute(frame.scale)
    small = [
        frame.q_source,
        # Inference allocates a result more cheaply if it may copy the strides of q.
        _is_dense(view_of(frame, "q"), frame.layout.differs(0)) & frame.in_autograd.equals(0),
        frame.q_rank,
        *(_has_number(frame, name) for name in names_of(Kind.NUMBER)),
        (size >= PAIRED_SCALES[0]) & (size <= PAIRED_SCALES[1]),
        *(frame[name] for name in names_of(Kind.FLAG, Kind.LAYOUT)),
        *(has(frame, name) for name in names_of(*INTEGER_ARRAYS)),
        *(has(frame, name) & (view_of(frame, name).shape3 > 1) for name in names_of(Kind.SCALE)),
    ]
    for name in names_of(Kind.TENSOR, Kind.OUT, *READ_IN_PLACE):
        small.append(select(has(frame, name), _structure_of(view_of(frame, name)), 0))
    large = [frame.q_shape3, frame.v_shape3, frame.group]
    for name in FUNCTIONS:
        number = Variable(0)
        with when(frame[name].differs(0)):
            number.set(load(I64, frame[name]))  # Captures start with their expression's number.
        large.append(number.value)
    total = I64.size * len(large) + len(small)
    key = stack_slot(I64, -(-total // I64.size))
    for index, word in enumerate(large):
        Buffer(key, I64).put(index, word)
    for index, byte in enumerate(small):
        Buffer(key, I8).put(I64.size * len(large) + index, byte.to(I8))
    return python.new_bytes(key, total)


def _is_dense(view: Fields, is_bshd: Value) -> Value:
    """Whether the array was contiguous as it was given."""
    is_swapped = is_bshd & (view.rank > 2)
    axes = [(view[name], length) for name, length in zip(AXES, shape_of(view), strict=True)]
    axes[1:3] = [
        (select(is_swapped, other[0], own[0]), select(is_swapped, other[1], own[1]))
        for own, other in (axes[1:3], axes[2:0:-1])
    ]
    is_dense, size = constant(I1, 1), element_size(view)
    for stride, length in reversed(axes):
        is_dense, size = is_dense & (stride.equals(size) | length.equals(1)), size * length
    return is_dense


def _has_number(frame: Fields, name: str) -> Value:
    number = frame[name]
    return number.equals(number) if DEFAULTS[name] is None else number.differs(DEFAULTS[name])


def _place(address: Value, offset: Value, array: Value, is_bshd: Value) -> Value:
    """`place(offset, array, is_bshd)`: makes an array the view at that offset of the frame.

    Returns its structure, or 0 if it cannot be read.
    """
    _, python = open_frame(address)
    view = VIEW.at(address + python.integer(offset)[0])
    with when(read_array(address, view.address, array).equals(0)):
        leave_with(python.new_int(0))
    shapes.to_bhsd(view, python.is_(is_bshd, "true"))
    return python.new_int(_structure_of(view))


def _structure_of(view: Fields) -> Value:
    """Its dtype, and whether its last axis is contiguous."""
    return view.dtype >> 8 << 1 | _is_contiguous(view).to(I64)


def _is_contiguous(view: Fields) -> Value:
    return view.column.equals(element_size(view)) | (view.shape3 <= 1)


def _launch(address: Value, kernels: Value, threads: Value, out: Value, lse: Value) -> Value:
    """`launch(kernels, threads, out, lse)`: schedules the call, and runs it if it is brief.

    Returns the threads that must still run it, or a `Status`. `out` is None if the frame has one.
    With a negative number of threads, it is only scheduled.
    """
    frame, python = open_frame(address)
    frame.put("kernels", python.integer(kernels)[0].as_pointer())
    with when(~python.is_(out, "none")):
        out_view = view_of(frame, "out")
        source = read_array(address, out_view.address, out, trusted=True)
        # The kernels suit a borrowed array as it is, but take a new one to be contiguous.
        with when(source.equals(0) | (source.differs(BORROWED) & ~_is_contiguous(out_view))):
            leave_with(python.new_int(Status.REFUSED))
        shapes.to_bhsd(out_view, frame.layout.differs(0))
    frame.update(lse=0, lse_dtype=0)
    with when(~python.is_(lse, "none")):
        with when(read_array(address, frame.address_of("lse"), lse, trusted=True).equals(0)):
            leave_with(python.new_int(Status.REFUSED))
        shapes.shift_axes(view_of(frame, "lse"), 1)
    count = python.integer(threads)[0]
    frame.put("threads", absolute(count))
    workers = schedule(address)
    # Only Python can tell whose array was borrowed, and so which threads suit it.
    knows_team = workers.equals(1) | ((workers > 1) & frame.q_source.differs(BORROWED))
    with when(knows_team & (count > 0) & (frame.seconds < SECONDS_WORTH_INTERRUPTING)):
        job = (Value(POINTER, f"@{ENTRY}"), address, workers, frame.q_source.equals(TENSOR))
        teams = python.known.teams
        with python.without_the_gil():
            has_run = ready.run_if_ready(teams, *job)
        with when(has_run):
            leave_with(python.new_int(0))
    return python.new_int(workers)
