"""Python's way into the scheduler: generated built-ins that read a call's own objects.

`read` takes the commonest forms of each kind of argument, and names the others for Python to parse.
It never says why it refuses a call: Python's validation does. `entry.Frame` calls all of this.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from anyattn._backends.cpu import shapes
from anyattn._backends.cpu.abi import (
    AXES,
    DTYPE_CODES,
    GRADIENTS,
    JOB,
    VIEW,
    Status,
    element_size,
    has,
    shape_of,
    view_of,
)
from anyattn._backends.cpu.mma import PAIRED_SCALES
from anyattn._backends.cpu.schedule import schedule
from anyattn._backends.cpu.worker import work
from anyattn._core.checks import UNBOUNDED
from anyattn._core.dtypes import DLPACK_TYPES, FLOAT64, INT32, INT64
from anyattn._jit import cpython
from anyattn._jit.cpython import Python, define_builtin
from anyattn._jit.flow import (
    Variable,
    function,
    leave_with,
    loop,
    require,
    result_of,
    stack_slot,
    when,
)
from anyattn._jit.ir import (
    I1,
    I8,
    I32,
    I64,
    POINTER,
    Index,
    Value,
    absolute,
    as_value,
    constant,
    minimum,
    select,
)
from anyattn._jit.memory import Buffer, Fields, Record, load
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
    Option,
    names_of,
)

TEXTS = ("cpu", "bhsd", "bshd", "requires_grad", "is_neg", "storage_offset")
TYPES = ("ndarray", "array", "block", "dtype", "tiles", "tensor", "parameter")
KNOWN = cpython.API + Record(
    **dict.fromkeys((*TEXTS, *TYPES, "dtype_codes", "describe_tensor", "teams"), POINTER)
)
"""The objects that the code knows. Those of PyTorch are null until a tensor has been seen."""

ADJUSTMENT_WORDS = 24
FRAME = JOB + Record(
    known=POINTER,
    q_source=I64,
    # Set while autograd is the caller, so that tensors which need gradients are read too.
    in_autograd=I64,
    **dict.fromkeys(names_of(Kind.FLAG, Kind.LAYOUT), I64),
    **{f"adjustment{word}": I64 for word in range(ADJUSTMENT_WORDS)},
)

BORROWED, NDARRAY, TENSOR = 1, 2, 3
"""What an array was read from."""

_LOWEST_SURE_ADDRESS = 1 << 40


@dataclass(frozen=True)
class Binding:
    layout: tuple[int, ...] = cpython.LAYOUT

    def emit(self) -> None:
        define_worker(work)
        define_builtin("read", 1, _read)
        define_builtin("place", 3, _place)
        define_builtin("launch", 4, _launch)


def _open(address: Value) -> tuple[Fields, Python]:
    frame = FRAME.at(address)
    return frame, Python(KNOWN.at(frame.known))


def _read(address: Value, arguments: Value) -> Value:
    """`read(arguments)`: their structure as bytes, or an int if they cannot be run as they are.

    The int has a bit for each argument that needs parsing, or is 0 if the shapes are wrong.
    """
    frame, python = _open(address)
    unread, sources = Variable(0), {}
    for index, (name, option) in enumerate(OPTIONS.items()):
        sources[name] = _READERS[option.kind](frame, python, name, python.item(arguments, index))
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
    _, python = _open(address)
    view = VIEW.at(address + python.integer(offset)[0])
    with when(_array(address, view.address, array).equals(0)):
        leave_with(python.new_int(0))
    shapes.to_bhsd(view, python.is_(is_bshd, "true"))
    return python.new_int(_structure_of(view))


def _structure_of(view: Fields) -> Value:
    """Its dtype, and whether its last axis is contiguous."""
    is_contiguous = view.column.equals(element_size(view)) | (view.shape3 <= 1)
    return view.dtype >> 8 << 1 | is_contiguous.to(I64)


def _launch(address: Value, kernels: Value, threads: Value, out: Value, lse: Value) -> Value:
    """`launch(kernels, threads, out, lse)`: schedules the call, and runs it if it is brief.

    Returns the threads that must still run it, or a `Status`. `out` is None if the frame has one.
    With a negative number of threads, it is only scheduled.
    """
    frame, python = _open(address)
    frame.put("kernels", python.integer(kernels)[0].as_pointer())
    with when(~python.is_(out, "none")):
        with when(_array(address, frame.address_of("out"), out, trusted=True).equals(0)):
            leave_with(python.new_int(Status.REFUSED))
        shapes.to_bhsd(view_of(frame, "out"), frame.layout.differs(0))
    frame.update(lse=0, lse_dtype=0)
    with when(~python.is_(lse, "none")):
        with when(_array(address, frame.address_of("lse"), lse, trusted=True).equals(0)):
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


# Each reader fills in the frame from one argument, and gives 0 if it cannot.


def _read_array(frame: Fields, python: Python, name: str, thing: Value) -> Value:
    option, view = OPTIONS[name], view_of(frame, name)
    source = Variable(int(option.kind != Kind.TENSOR))
    view.put("dtype", 0)
    with when(~python.is_(thing, "none")):
        source.set(array_reader(option)(frame.address, view.address, thing))
    return source.value


def array_reader(option: Option) -> Callable[[Value, Value, Value], Value]:
    if option.kind in (*INTEGER_ARRAYS, Kind.INDICES):
        return lambda *values: function("read_integers", _integers, *values)
    if option.takes_numbers:
        return lambda *values: function("read_floats", _floats, *values)
    if option.kind == Kind.OUT:  # Its framework must first be told that it will be written.
        return lambda *values: select(_array(*values).equals(BORROWED), constant(I64, 1), 0)
    return _array


def _integers(address: Value, target: Value, thing: Value) -> Index:
    (_, python), view = _open(address), VIEW.at(target)
    with when(python.has_type(thing, "int")):
        number, fits = python.integer(thing)
        _hold_number(view, number, DTYPE_CODES[INT64])
        leave_with(fits.to(I64))
    require(_array(address, target, thing).differs(0), 0)
    return (view.dtype.equals(DTYPE_CODES[INT32]) | view.dtype.equals(DTYPE_CODES[INT64])).to(I64)


def _floats(address: Value, target: Value, thing: Value) -> Index:
    _, python = _open(address)
    with when(python.has_type(thing, "float")):
        number = python.real(thing)
        _hold_number(VIEW.at(target), number.reinterpreted(I64), DTYPE_CODES[FLOAT64])
        leave_with((absolute(number) < float("inf")).to(I64))
    return _array(address, target, thing)


def _hold_number(view: Fields, bits: Value, dtype: int) -> None:
    view.update(data=view.address_of("number"), number=bits, dtype=dtype, rank=0)
    _clear_axes(view)


def _read_number(frame: Fields, python: Python, name: str, thing: Value) -> Value:
    """An absent number is NaN."""
    frame.put(name, float("nan"))
    is_read = Variable(python.is_(thing, "none") & (DEFAULTS[name] is None))
    with when(python.has_type(thing, "float")):
        number, (lowest, highest) = python.real(thing), OPTIONS[name].within
        frame.put(name, number)
        is_read.set((number >= lowest) & (number <= highest))
    return is_read.value.to(I64)


def _read_seed(frame: Fields, python: Python, name: str, thing: Value) -> Value:
    """With dropout, the seed must have become the block that holds a `DROPOUT`."""
    frame.put("dropout", 0)
    with when(frame.dropout_p.differs(0) & python.has_type(thing, "block")):
        frame.put("dropout", python.contents(thing))
    return (frame.dropout_p.equals(0) | frame.dropout.differs(0)).to(I64)


def _read_function(frame: Fields, python: Python, name: str, thing: Value) -> Value:
    """A function must have become the block that holds its captures."""
    frame.put(name, 0)
    with when(python.has_type(thing, "block")):
        frame.put(name, python.contents(thing))
    return (python.is_(thing, "none") | frame[name].differs(0)).to(I64)


def _read_flag(frame: Fields, python: Python, name: str, thing: Value) -> Value:
    frame.put(name, python.is_(thing, "true").to(I64))
    return (python.is_(thing, "true") | python.is_(thing, "false")).to(I64)


def _read_window(frame: Fields, python: Python, name: str, thing: Value) -> Value:
    frame.update(left=UNBOUNDED, right=UNBOUNDED)
    sides_read = Variable(select(python.is_(thing, "none"), constant(I64, 2), 0))
    with when(python.has_type(thing, "tuple")), when(python.length(thing).equals(2)):
        for index, field in enumerate(("left", "right")):
            side = python.item(thing, index)
            sides_read.set(sides_read.value + python.is_(side, "none").to(I64))
            with when(python.has_type(side, "int")):
                number, fits = python.integer(side)
                frame.put(field, minimum(number, UNBOUNDED))
                sides_read.set(sides_read.value + (fits & (number >= 0)).to(I64))
    return sides_read.value.equals(2).to(I64)


def _read_layout(frame: Fields, python: Python, name: str, thing: Value) -> Value:
    is_read = Variable(python.is_(thing, "bhsd"))
    frame.put(name, 0)
    with when(~is_read.value & python.has_type(thing, "str")):
        is_bshd = python.is_text(thing, "bshd")
        frame.put(name, is_bshd.to(I64))
        is_read.set(is_bshd | python.is_text(thing, "bhsd"))
    return is_read.value.to(I64)


def _read_setting(frame: Fields, python: Python, name: str, thing: Value) -> Value:
    """Python adds the settings to the structure, so they need only be fit for a key."""
    is_read = python.is_(thing, "none")
    for type in ("str", "dtype", "tiles"):
        is_read = is_read | python.has_type(thing, type)
    return is_read.to(I64)


_READERS: dict[Kind, Callable[[Fields, Python, str, Value], Value]] = {
    **dict.fromkeys((Kind.TENSOR, Kind.OUT, *READ_IN_PLACE, *INTEGER_ARRAYS), _read_array),
    Kind.NUMBER: _read_number,
    Kind.SEED: _read_seed,
    Kind.FUNCTION: _read_function,
    Kind.FLAG: _read_flag,
    Kind.WINDOW: _read_window,
    Kind.LAYOUT: _read_layout,
    Kind.SETTING: _read_setting,
}


# The three kinds of array. Each is read into the last axes of a view.


def _array(frame: Value, view: Value, thing: Value, *, trusted: bool = False) -> Value:
    """What it was read from, or 0. A `trusted` tensor is one that this package allocated."""
    return function("read_array", _any_array, frame, view, thing, int(trusted))


def _any_array(address: Value, target: Value, thing: Value, trusted: Value) -> Index:
    (frame, python), view = _open(address), VIEW.at(target)
    with when(python.has_type(thing, "tensor") | python.has_type(thing, "parameter")):
        _tensor(python, view, thing, trusted.differs(0), frame.in_autograd.differs(0))
        leave_with(TENSOR)
    with when(python.has_type(thing, "ndarray")):
        # NumPy's C struct, whose layout is part of its ABI.
        fields = Buffer(thing + cpython.OBJECT_HEAD, POINTER)
        view.update(data=fields.get(0), dtype=_dtype_code(python, fields.get(5)))
        shape, strides = Buffer(fields.get(2), I64), Buffer(fields.get(3), I64)
        _put_axes(view, load(I32, fields.at(1)).to(I64), shape.get, strides.get)
        leave_with(NDARRAY)
    require(python.has_type(thing, "array"), 0)
    form, data = python.item(thing, 0), python.integer(python.item(thing, 1))[0]
    dtype, lengths, steps, device = (python.item(form, index) for index in range(4))
    require(python.is_text(device, "cpu"), 0)
    view.update(data=data.as_pointer(), dtype=_dtype_code(python, dtype))
    _put_axes(
        view,
        python.length(lengths),
        lambda axis: python.integer(python.item(lengths, axis))[0],
        lambda axis: python.integer(python.item(steps, axis))[0],
    )
    return BORROWED


def _dtype_code(python: Python, dtype: Value) -> Value:
    code = python.look_up("dtype_codes", dtype)
    require(code.differs(0), 0)
    return python.integer(code)[0]


def _tensor(python: Python, view: Fields, thing: Value, trusted: Value, in_autograd: Value) -> None:
    """Through DLPack's exchange API, which fills in a `DLTensor` and makes no object."""

    def give_up_if(condition: Value) -> None:
        with when(condition):
            python.clear_error()
            leave_with(0)

    def give_up_unless_false(answer: Value) -> None:
        python.release(answer)
        give_up_if(~python.is_(answer, "false"))

    with when(~trusted):
        give_up_unless_false(python.method_result(thing, "is_neg"))
        with when(~in_autograd):
            give_up_unless_false(python.attribute(thing, "requires_grad"))
    described = stack_slot(I64, 6)
    give_up_if(result_of(I32, python.known.describe_tensor, thing, described).differs(0))
    words, halves = Buffer(described, I64), Buffer(described, I32)
    data, is_on_host = words.get(0) + words.get(5), halves.get(2).equals(1)
    code = as_value(0, I64)
    for dtype, (type_code, bits) in DLPACK_TYPES.items():
        code = select(
            halves.get(5).equals(type_code | bits << 8 | 1 << 16), DTYPE_CODES[dtype], code
        )
    require(is_on_host & code.differs(0), 0)
    view.update(data=data.as_pointer(), dtype=code)
    size = element_size(view)
    shape, strides = (Buffer(Buffer(described, POINTER).get(at), I64) for at in (3, 4))
    _put_axes(view, halves.get(4).to(I64), shape.get, lambda axis: strides.get(axis) * size)
    # A view of freed or absent storage has its bare offset for an address.
    has_elements = (view.shape0 * view.shape1 * view.shape2 * view.shape3).differs(0)
    with when((data < _LOWEST_SURE_ADDRESS) & has_elements):
        offset = python.method_result(thing, "storage_offset")
        give_up_if(offset.equals(0))
        is_bare = data.equals(python.integer(offset)[0] * size) | data.equals(0)
        python.release(offset)
        require(~is_bare, 0)


def _put_axes(
    view: Fields, rank: Value, length: Callable[[Value], Value], stride: Callable[[Value], Value]
) -> None:
    require(rank <= len(AXES), 0)
    view.put("rank", rank)
    _clear_axes(view)
    lengths, strides = (
        Buffer(view.address_of(first), I64).shifted(len(AXES) - rank)
        for first in ("shape0", "batch")
    )
    with loop(0, rank) as axis:
        count = length(axis)
        lengths.put(axis, count)
        strides.put(axis, select(count.equals(1), 0, stride(axis)))


def _clear_axes(view: Fields) -> None:
    view.update(**dict.fromkeys(AXES, 0), **{f"shape{axis}": 1 for axis in range(len(AXES))})
