"""Generated code that reads Python's own objects into a frame: one reader for each kind."""

from __future__ import annotations

from collections.abc import Callable

from anyattn._backends.cpu import shapes
from anyattn._backends.cpu.abi import (
    AXES,
    DTYPE_CODES,
    JOB,
    VIEW,
    element_size,
    view_of,
)
from anyattn._core.checks import UNBOUNDED
from anyattn._core.dtypes import DLPACK_TYPES, FLOAT64, INT32, INT64
from anyattn._jit import cpython
from anyattn._jit.cpython import Python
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
from anyattn._problem.options import (
    DEFAULTS,
    INTEGER_ARRAYS,
    OPTIONS,
    READ_IN_PLACE,
    Kind,
    Option,
    names_of,
)

TEXTS = ("cpu", "bhsd", "bshd", "requires_grad", "is_neg")
_TYPES = ("ndarray", "array", "block", "dtype", "tiles")
OF_PYTORCH = ("tensor", "parameter", "describe_tensor", "storage_size", "storage_offset", "handle")
"""Two exact types, three C functions, and where a tensor holds what the last two take."""
KNOWN = cpython.API + Record(
    **dict.fromkeys((*TEXTS, *_TYPES, *OF_PYTORCH, "dtype_codes", "teams"), POINTER)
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


def open_frame(address: Value) -> tuple[Fields, Python]:
    frame = FRAME.at(address)
    return frame, Python(KNOWN.at(frame.known))


# Each reader fills in the frame from one argument, and gives 0 if it cannot.


def _read_optional(frame: Fields, python: Python, name: str, thing: Value) -> Value:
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
        return lambda *values: select(read_array(*values).equals(BORROWED), constant(I64, 1), 0)
    return read_array


def _integers(address: Value, target: Value, thing: Value) -> Index:
    (_, python), view = open_frame(address), VIEW.at(target)
    with when(python.has_type(thing, "int")):
        number, fits = python.integer(thing)
        _hold_number(view, number, DTYPE_CODES[INT64])
        leave_with(fits.to(I64))
    require(read_array(address, target, thing).differs(0), 0)
    return (view.dtype.equals(DTYPE_CODES[INT32]) | view.dtype.equals(DTYPE_CODES[INT64])).to(I64)


def _floats(address: Value, target: Value, thing: Value) -> Index:
    _, python = open_frame(address)
    with when(python.has_type(thing, "float")):
        number = python.real(thing)
        _hold_number(VIEW.at(target), number.reinterpreted(I64), DTYPE_CODES[FLOAT64])
        leave_with((absolute(number) < float("inf")).to(I64))
    return read_array(address, target, thing)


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


READERS: dict[Kind, Callable[[Fields, Python, str, Value], Value]] = {
    **dict.fromkeys((Kind.TENSOR, Kind.OUT, *READ_IN_PLACE, *INTEGER_ARRAYS), _read_optional),
    Kind.NUMBER: _read_number,
    Kind.SEED: _read_seed,
    Kind.FUNCTION: _read_function,
    Kind.FLAG: _read_flag,
    Kind.WINDOW: _read_window,
    Kind.LAYOUT: _read_layout,
    Kind.SETTING: _read_setting,
}


# The three kinds of array. Each is read into the last axes of a view.


def read_array(frame: Value, view: Value, thing: Value, *, trusted: bool = False) -> Value:
    """What it was read from, or 0. A `trusted` tensor is one that this package allocated."""
    return function("read_array", _any_array, frame, view, thing, int(trusted))


def _any_array(address: Value, target: Value, thing: Value, trusted: Value) -> Index:
    (frame, python), view = open_frame(address), VIEW.at(target)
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
    with when(~trusted & (view.shape0 * view.shape1 * view.shape2 * view.shape3).differs(0)):
        _require_storage(python, view, thing)


def _require_storage(python: Python, view: Fields, thing: Value) -> None:
    """A tensor keeps its shape when its storage is shrunk or freed."""

    def ask(question: str) -> Value:
        handle, answer = thing + python.known.handle.as_integer(), stack_slot(I64)
        require(result_of(I32, python.known[question], handle, answer).equals(0), 0)
        return load(I64, answer)

    start, (first, stop) = ask("storage_offset") * element_size(view), shapes.extent(view)
    # Where the storage has no memory at all, the address is the bare offset.
    require((first > start) & (start + (stop - first) <= ask("storage_size")), 0)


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
