"""The values that a user's function receives, and the tables that they can index."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial, partialmethod
from typing import Any, NoReturn

import numpy as np

from anyattn._core import dtypes
from anyattn._core.arrays import is_masked
from anyattn._core.errors import InputError
from anyattn._expr.functions import FUNCTIONS, cast, reflected_divide
from anyattn._expr.memo import apply, operator
from anyattn._expr.promotion import Type
from anyattn._expr.symbols import (
    Symbol,
    as_index,
    as_type,
    category_of,
    element_type,
    first_symbol,
    literal,
    plain,
    promoted,
    record,
)
from anyattn._expr.vectors import DOTS, MAX_WIDTH, REDUCTIONS, dot

BINARY = (
    "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
)  # fmt: skip
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_UNARY = ("neg", "pos", "abs", "invert", "floor", "ceil", "trunc", "round")
_CASTS = {
    "double": dtypes.FLOAT64, "float": dtypes.FLOAT32, "half": dtypes.FLOAT16,
    "bfloat16": dtypes.BFLOAT16, "long": dtypes.INT64, "int": dtypes.INT32, "short": dtypes.INT16,
    "char": dtypes.INT8, "byte": dtypes.UNSIGNED[0], "bool": dtypes.BOOL,
}  # fmt: skip
_HARMLESS_KEYWORDS = {"inplace": False, "out": None}
_KEYWORD_SPELLINGS = {
    "a_min": "min",
    "a_max": "max",
    "axis": "dim",
    "keepdims": "keepdim",
    "ord": "p",
}


def _new_number(like: Any, number: int, size: Any, dtype: Any = None, device: Any = None) -> Any:
    if tuple(size):
        raise InputError(f"{like._recorder.name} makes an array of shape {size}; use the shape ()")
    return as_type(number, like._type, like).to(dtype=dtype)


class _Spellings:
    """Takes operators, NumPy's and PyTorch's functions, and tensor methods."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    device = "cpu"
    _like: Traced
    """A single number of the same trace."""

    @property
    def _name(self) -> str:
        return self._like._recorder.name

    def __bool__(self) -> NoReturn:
        raise InputError(
            f"{self._name} branches on a traced value, which stands for every position at "
            "once; use where() for `if`, & | ~ for `and` `or` `not` and chained comparisons, "
            "and minimum() or maximum() for min and max"
        )

    def __float__(self) -> NoReturn:
        raise InputError(
            f"{self._name} needs a traced value as a Python number; use NumPy's or "
            "PyTorch's functions in place of math's, and .float() or .long() to convert"
        )

    def __index__(self) -> NoReturn:
        raise InputError(
            f"{self._name} uses a traced value as a plain index or number; wrap arrays "
            "and lists as anyattn.table(array)[index], and convert with .long()"
        )

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        self.__index__()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self._call(name, *operands, **keywords)

    def __array_function__(self, function: Any, types: Any, operands: Any, keywords: Any) -> Any:
        return self._call(function.__name__, *operands, **keywords)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, operands: Any = (), keywords: Any = None
    ) -> Any:
        is_method = "Tensor" in getattr(function, "__qualname__", "")
        return call_torch(function.__name__, is_method, operands, keywords or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _CASTS:
            return partial(self._cast, _CASTS[name])
        if name not in _NAMES:
            raise _UnknownAttributeError(self._unknown(name))
        return partial(self._call, name, self)

    @property
    def dtype(self) -> Any:
        return self._like._recorder.dtype_of(self._like._numbers_of(self)[0]._type.dtype)

    def astype(self, dtype: Any) -> Any:
        """Takes any framework's dtype, its name, or a value that has it."""
        found = dtype._type.dtype if isinstance(dtype, Symbol) else _dtype_meant(dtype)
        if found.kind == "other":
            raise InputError(f"{self._name} converts to {found}; use a bool, int or float type")
        return self._cast(found)

    def _cast(self, dtype: dtypes.DType) -> Any:
        return apply(_cast_by_name, self._like, self, dtype.name)

    type = type_as = astype

    def to(self, target: Any = None, dtype: Any = None, *, device: Any = None) -> Any:
        """A device changes nothing: the expression runs wherever q is."""
        if dtype is None and str(target) not in ("None", self.device):
            dtype = target
        return self if dtype is None else self.astype(dtype)

    def __matmul__(self, other: Any) -> Any:
        return self._call("matmul", self, other)

    __rmatmul__ = __matmul__

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self._call("floordiv", self, other), self._call("mod", self, other)

    def where(self, condition: Any, other: Any) -> Any:
        return self._call("where", condition, self, other)

    def _call(self, name: str, /, *operands: Any, **keywords: Any) -> Any:
        if name in ("min", "max") and _reduces(operands, keywords):
            name = f"a{name}"
        if name in _OF_VECTORS:
            try:
                return _OF_VECTORS[name](self._like, *operands, **keywords)
            except TypeError as error:
                problem = f"{self._name} cannot trace this call of {name}: {error}"
                raise InputError(problem) from error
        if name not in FUNCTIONS:
            raise InputError(self._unknown(name))
        function = FUNCTIONS[name]
        if keywords:
            keywords = {
                _KEYWORD_SPELLINGS.get(keyword, keyword): value
                for keyword, value in keywords.items()
                if _HARMLESS_KEYWORDS.get(keyword, ...) is not value
            }
            function = _by_position(name, len(operands), tuple(keywords))
        try:
            return apply(function, self._like, *operands, *keywords.values())
        except TypeError as error:
            raise InputError(
                f"{self._name} calls {name} with arguments that cannot be traced; "
                "pass only its operands, by position"
            ) from error

    def _unknown(self, name: str) -> str:
        if name == "shape":  # The first thing that JAX's functions ask for.
            return (
                f"{self._name} uses shape, which cannot be traced; its arguments stand "
                "for single numbers, and jax.numpy's functions take them only if q is a JAX array"
            )
        return (
            f"{self._name} uses {name}, which cannot be traced; write it with operators, "
            "where, minimum, maximum, clip, abs, exp, log, tanh, sigmoid, sqrt, sin, cos, floor "
            "and the like, or compute it beforehand and look it up through anyattn.table"
        )


class Traced(_Spellings, Symbol):
    """One number."""

    __slots__ = ()
    __iter__ = None

    def __repr__(self) -> str:
        return f"<traced {self._type.dtype}>"

    @property
    def _like(self) -> Traced:  # type: ignore[override]
        return self

    # FlexAttention's and_masks, or_masks and noop_mask start from these.
    new_zeros = partialmethod(_new_number, 0)
    new_ones = partialmethod(_new_number, 1)

    def __getitem__(self, index: Any) -> Any:
        items = index if isinstance(index, tuple) else (index,)
        if not all(item is None or item is ... for item in items):
            raise TypeError("a single number has no axis to index")
        return _with_axes(self, self, *[1 for item in items if item is None])

    def _is_vector(self, operand: Any) -> bool:
        if isinstance(operand, Vector):
            return True
        shape: Any = () if isinstance(operand, Symbol) else getattr(operand, "shape", ())
        return len(shape) == 1 and shape[0] != 1

    def _numbers_of(self, operand: Any) -> list[Any]:
        """A single number gives one."""
        if isinstance(operand, Vector):
            return operand._numbers
        if not self._is_vector(operand):
            return [operand]
        whole = operand if isinstance(operand, Table) else Table(operand)
        return Rows(self, whole._whole_array, whole._indices)._numbers

    def _for_each(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Vector:
        columns = [*map(self._numbers_of, operands)]
        width = max(map(len, columns))
        if other := {*map(len, columns)} - {1, width}:
            raise InputError(
                f"{self._recorder.name} combines vectors of {other.pop()} and {width} numbers"
            )
        rows = zip(*(column * (width // len(column)) for column in columns), strict=True)
        return Vector([function(*row) for row in rows])


class Vector(_Spellings):
    """A few traced numbers along one axis."""

    def __init__(self, numbers: list[Any]) -> None:
        self._like, self._given = numbers[0], numbers
        _check_width(len(numbers), self._like)

    @property
    def _numbers(self) -> list[Any]:
        return self._given

    def __repr__(self) -> str:
        return f"<traced vector of {len(self)}>"

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self._numbers),)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        items = [it for it in (index if isinstance(index, tuple) else (index,)) if it is not ...]
        (index,), numbers = items or [slice(None)], self._numbers
        if isinstance(index, Vector):
            return self._like._for_each(self.__getitem__, (index,))
        if not isinstance(index, Symbol):
            return Vector(numbers[index]) if isinstance(index, slice) else numbers[index]
        # Looking the index up in a table of the places checks its range, as for any table.
        place, found = Table(np.arange(len(numbers)))[index], numbers[0]
        for at, number in enumerate(numbers[1:], 1):
            found = number.where(place == at, found)
        return found


class Rows(Vector):
    """A table that has been indexed along some axes. It is read only if it is computed with."""

    def __init__(self, like: Traced, array: Any, indices: tuple[Any, ...]) -> None:
        self._like, self._table = like, Table(array, indices)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._table.shape

    def __getitem__(self, index: Any) -> Any:
        return self._table[index]

    @cached_property
    def _numbers(self) -> list[Any]:
        return self._table._read_vector((*self._table._indices, slice(None)), self._like)._numbers


def _check_width(width: int, like: Symbol) -> None:
    if not 1 <= width <= MAX_WIDTH:
        raise InputError(
            f"{like._recorder.name} computes with a vector of {width} numbers, and vectors may "
            f"have 1 to {MAX_WIDTH}; index it down to one number, as in anyattn.table(array)[q_idx]"
        )


def _reduces(operands: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether `min` or `max` is of one vector, and not of two operands."""
    takes_axis = len(operands) == 2 and isinstance(operands[0], Vector) and type(operands[1]) is int
    if takes_axis or "dim" in keywords:
        raise TypeError("min and max along an axis also give a place; use amin, amax or clip")
    return len(operands) == 1 and "other" not in keywords


def _reduced(name: str, like: Traced, operand: Any, *arguments: Any, **keywords: Any) -> Any:
    """Keywords are PyTorch's or NumPy's. By position, a norm's order comes before the axis."""
    names = ("p", "dim", "keepdim")["norm" not in name :]
    keywords |= zip(names, arguments, strict=False)
    given = {_KEYWORD_SPELLINGS.get(key, key): it for key, it in keywords.items() if it is not None}
    if given.pop("dim", -1) not in (0, -1):
        raise TypeError("a vector has one axis")
    keeps_axis, order = given.pop("keepdim", False), [given.pop("p")] if "p" in given else []
    if unknown := [key for key, it in given.items() if _HARMLESS_KEYWORDS.get(key, ...) is not it]:
        raise TypeError(f"it takes no {unknown[0]}")
    found = REDUCTIONS[name](like._numbers_of(operand), *order)
    return Vector([found]) if keeps_axis else found


def _with_axes(like: Traced, operand: Any, *shape: Any) -> Any:
    """`reshape` and `expand`, to no axis or one."""
    numbers = like._numbers_of(operand)
    if len(shape) == 1 and isinstance(shape[0], (tuple, list)):
        shape = tuple(shape[0])
    if shape == () and len(numbers) == 1:
        return numbers[0]
    if len(shape) != 1 or (shape[0] not in (-1, len(numbers)) and len(numbers) != 1):
        raise TypeError(f"it would have the shape {shape}, and a vector has one axis")
    return Vector(numbers * max(shape[0] // len(numbers), 1))


def _with_new_axis(like: Traced, operand: Any, *_: Any, **__: Any) -> Any:
    return _with_axes(like, operand, *getattr(operand, "shape", ()), 1)


def _squeezed(like: Traced, operand: Any, *_: Any, **__: Any) -> Any:
    numbers = like._numbers_of(operand)
    return numbers[0] if len(numbers) == 1 else operand


def _joined(like: Traced, parts: Any, *_: Any, **__: Any) -> Vector:
    numbers = [number for part in parts for number in like._numbers_of(part)]
    return Vector(promoted(numbers, "bool", like)[1])


def _stacked(like: Traced, parts: Any, *_: Any, **__: Any) -> Vector:
    return _joined(
        like, [_with_new_axis(like, part) if like._is_vector(part) else part for part in parts]
    )


_OF_VECTORS: dict[str, Callable[..., Any]] = {
    **{name: partial(_reduced, name) for name in REDUCTIONS},
    **dict.fromkeys(DOTS, lambda like, x, y: dot(like._numbers_of(x), like._numbers_of(y))),
    **dict.fromkeys(("reshape", "view", "expand", "broadcast_to"), _with_axes),
    **dict.fromkeys(("flatten", "ravel"), lambda like, x: _with_axes(like, x, -1)),
    **dict.fromkeys(("unsqueeze", "expand_dims"), _with_new_axis),
    **dict.fromkeys(("contiguous", "clone", "copy"), lambda like, x: x),
    **dict.fromkeys(("cat", "concat", "concatenate"), _joined),
    "stack": _stacked,
    "squeeze": _squeezed,
}
_NAMES = {*FUNCTIONS, *_OF_VECTORS}


def _cast_by_name(value: Any, name: str) -> Any:
    return cast(value, dtypes.by_name(name))


@lru_cache(maxsize=256)
def _by_position(name: str, count: int, keywords: tuple[str, ...]) -> Callable[..., Any]:
    """The function, with the values of these keywords after its first `count` operands."""
    return lambda *all_: FUNCTIONS[name](
        *all_[:count], **dict(zip(keywords, all_[count:], strict=True))
    )


def _dtype_meant(dtype: Any) -> dtypes.DType:
    if isinstance(dtype, str) and dtype.endswith("Tensor"):  # As in "torch.HalfTensor".
        return _CASTS.get(dtype.rpartition(".")[2][:-6].lower(), dtypes.by_name(dtype))
    if not (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        dtype = getattr(dtype, "dtype", dtype)
    if not isinstance(dtype, (type, np.dtype)):
        dtype = str(dtype).removeprefix("torch.")
    try:
        return dtypes.by_name(np.dtype(dtype).name)
    except TypeError:
        return dtypes.by_name(str(dtype))


class _UnknownAttributeError(InputError, AttributeError):
    """Still an AttributeError, for libraries that probe with `hasattr`."""


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, other: function(other, value)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, *more: apply(function, value._like, value, *more)


for _name in BINARY:
    _function = reflected_divide if _name == "truediv" else _reflected(FUNCTIONS[_name])
    setattr(Traced, f"__r{_name}__", operator(_function))
    setattr(Vector, f"__r{_name}__", _method(_function))
for _name in (*BINARY, *_COMPARISONS):
    setattr(Traced, f"__{_name}__", operator(FUNCTIONS[_name]))
    setattr(Vector, f"__{_name}__", _method(FUNCTIONS[_name]))
for _name in _UNARY:
    setattr(_Spellings, f"__{_name}__", _method(FUNCTIONS[_name]))


def call_torch(name: str, is_method: bool, operands: Any, keywords: dict[str, Any]) -> Any:
    """One of PyTorch's functions or tensor methods, with a traced value among its operands."""
    first, bare = operands[0] if operands else None, name.strip("_")
    if bare == "getitem":
        return (first if isinstance(first, (Traced, Vector)) else Table(first))[operands[1]]
    if is_method and isinstance(first, _Spellings) and name in (*dir(type(first)), *_CASTS):
        return getattr(first, name)(*operands[1:], **keywords)
    bare = bare.removeprefix("special_").removeprefix("linalg_")
    if name.startswith("__r") and bare not in _NAMES:  # __rsub__ and the like.
        bare, operands = bare[1:], operands[::-1]
    elif name == "where" and is_method:
        operands = (operands[1], operands[0], *operands[2:])
    elif name.endswith("_") and not name.startswith("__") and bare not in ("and", "or"):
        bare = name  # It would change a captured tensor in place.
    return _find_traced((*operands, *keywords.values()))._call(bare, *operands, **keywords)


def _find_traced(operands: Any) -> Any:
    nested = (
        item for operand in operands if isinstance(operand, (list, tuple)) for item in operand
    )
    return next(it for it in (*operands, *nested) if isinstance(it, _Spellings))


def _is_traced_integer(index: Any) -> bool:
    return isinstance(index, Symbol) and index._type.category == "int"


def _checked(indices: tuple[Any, ...], shape: tuple[int, ...], like: Symbol) -> tuple[Any, ...]:
    is_slicing = any(item is None or item is ... or isinstance(item, slice) for item in indices)
    if not is_slicing:
        indices = tuple(plain(item, like) for item in indices)
    if is_slicing or len(indices) > len(shape) or any(category_of(i) != "int" for i in indices):
        raise InputError(
            f"{like._recorder.name} must index a table of shape {shape} with one integer for each "
            f"axis, got {indices}; .long() converts a traced value"
        )
    return indices


def spelled_out(indices: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    """With slices in place of `...`, and none at the end that takes its whole axis."""
    found: list[Any] = []
    for item in indices:
        found += [slice(None)] * (rank + 1 - len(indices)) if item is ... else [item]
    while isinstance(found[-1], slice) and found[-1] == slice(None):
        found.pop()
    return tuple(found)


def _look_up(type: Type, *indices: Any) -> Any:
    """In the table that was captured last."""
    like = first_symbol(indices)
    symbols = [as_index(plain(index, like), like) for index in indices]
    return record("lookup", type, *symbols, slot=len(like._recorder.tables) - 1)


class Table:
    """An array that traced values can index. It is read in place on every call, never copied."""

    def __init__(self, array: Any, indices: tuple[Any, ...] = ()) -> None:
        self._whole_array = array
        self._indices = indices

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._whole_array.shape)[len(self._indices) :]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _UnknownAttributeError(
            f"a table has no {name}; index it down to one number first: table[h, q_idx].{name}"
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        indices = (*self._indices, *(index if isinstance(index, tuple) else (index,)))
        for like in indices:
            if isinstance(like, _Spellings):
                break
        else:
            return self._index_eagerly(indices)
        if not all(map(_is_traced_integer, indices)):
            like = like._like
            if any(isinstance(it, Vector) for it in indices):
                return like._for_each(lambda *each: Table(self._whole_array)[each], indices)
            indices = spelled_out(indices, len(self._whole_array.shape))
            if any(isinstance(it, slice) for it in indices):
                return self._read_vector(indices, like)
        array = like._recorder.borrow(self._whole_array)
        shape = array.form.shape
        if len(indices) != len(shape) or not all(map(_is_traced_integer, indices)):
            indices = _checked(indices, shape, like)
            if len(indices) < len(shape):
                return Rows(like, self._whole_array, indices)
        like._recorder.capture_table(array)
        return apply(_look_up, like, element_type(self._whole_array, array.form.dtype), *indices)

    def _read_vector(self, indices: tuple[Any, ...], like: Any) -> Vector:
        """Along the one axis whose index is a slice."""
        array = like._recorder.borrow(self._whole_array)
        shape, name = array.form.shape, like._recorder.name
        axis, *others = [at for at, it in enumerate(indices) if isinstance(it, slice)]
        if others or len(indices) != len(shape):
            raise InputError(
                f"{name} computes with more than one axis of a table of shape {shape}; index it "
                "down to a row or a number, with one integer for each other axis"
            )
        places = range(shape[axis])[indices[axis]]
        _check_width(len(places), like)
        rest = _checked((*indices[:axis], *indices[axis + 1 :]), shape, like)
        like._recorder.capture_table(array)
        look_up = partial(apply, _look_up, like, element_type(self._whole_array, array.form.dtype))
        steps = (apply(literal, like, like, place) for place in places)
        return Vector([look_up(*rest[:axis], step, *rest[axis:]) for step in steps])

    def _index_eagerly(self, indices: tuple[Any, ...]) -> Any:
        """Plain numbers and arrays as indices, so that a function also runs without tracing."""
        array = self._whole_array
        is_whole = all(not isinstance(item, slice) for item in indices)
        if is_whole and len(indices) < len(array.shape):
            return Table(array, indices)
        for item in indices:
            if isinstance(array, np.ndarray) and hasattr(item, "aval"):  # JAX is tracing it.
                array = item.__array_namespace__().asarray(array)
        try:
            found = array[indices]
        except IndexError as error:
            raise InputError(f"a table of shape {tuple(array.shape)}: {error}") from None
        return found if is_whole else Table(found)


def table(array: Any) -> Any:
    """Lets `score_mod` and `mask_mod` index an array: `table(slopes)[h]`.

    The array is read in place on every call, so later changes to it take effect and compile
    nothing. A list is copied into an array. PyTorch tensors can be indexed without this.
    """
    if isinstance(array, Table):
        return array
    if isinstance(array, (list, tuple, range)):
        try:
            rows, array = array, np.array(array)
        except ValueError as error:
            raise InputError(f"table takes a list of rows of one length: {error}") from None
        if is_masked(rows):
            raise InputError("table takes no masked arrays; pass array.filled(value)")
    if not hasattr(array, "__dlpack__"):
        raise InputError(f"table takes an array or a list, got {type(array).__name__}")
    return Table(array)
