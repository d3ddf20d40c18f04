"""The values that a user's function receives, and the tables that they can index."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial, partialmethod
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
    plain,
    record,
)

_BINARY = (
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
_KEYWORD_SPELLINGS = {"a_min": "min", "a_max": "max"}


def _new_number(like: Any, number: int, size: Any, dtype: Any = None, device: Any = None) -> Any:
    if tuple(size):
        raise InputError(f"{like._recorder.name} makes an array of shape {size}; use the shape ()")
    return as_type(number, like._type, like).to(dtype=dtype)


class Traced(Symbol):
    """Takes operators, NumPy's and PyTorch's elementwise functions, and tensor methods."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    device = "cpu"

    def __repr__(self) -> str:
        return f"<traced {self._type.dtype}>"

    def __bool__(self) -> NoReturn:
        raise InputError(
            f"{self._recorder.name} branches on a traced value, which stands for every position at "
            "once; use where() for `if`, & | ~ for `and` `or` `not` and chained comparisons, "
            "and minimum() or maximum() for min and max"
        )

    def __float__(self) -> NoReturn:
        raise InputError(
            f"{self._recorder.name} needs a traced value as a Python number; use NumPy's or "
            "PyTorch's functions in place of math's, and .float() or .long() to convert"
        )

    def __index__(self) -> NoReturn:
        raise InputError(
            f"{self._recorder.name} uses a traced value as a plain index or number; wrap arrays "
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
        name, keywords = function.__name__, keywords or {}
        if name == "__getitem__":
            return Table(operands[0])[operands[1]]
        if name.startswith("__"):
            name = name.strip("_")
            if name not in FUNCTIONS and name[1:] in FUNCTIONS:  # __rsub__ and the like.
                name, operands = name[1:], operands[::-1]
        elif name == "where" and "Tensor" in function.__qualname__:
            operands = (operands[1], operands[0], *operands[2:])
        return _find_traced((*operands, *keywords.values()))._call(name, *operands, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _CASTS:
            return partial(self._cast, _CASTS[name])
        if name not in FUNCTIONS:
            raise _UnknownAttributeError(self._unknown(name))
        return partial(self._call, name, self)

    @property
    def dtype(self) -> Any:
        return self._recorder.dtype_of(self._type.dtype)

    def astype(self, dtype: Any) -> Any:
        """Takes any framework's dtype, its name, or a value that has it."""
        found = dtype._type.dtype if isinstance(dtype, Symbol) else _dtype_meant(dtype)
        if found.kind == "other":
            raise InputError(
                f"{self._recorder.name} converts to {found}; use a bool, int or float type"
            )
        return self._cast(found)

    def _cast(self, dtype: dtypes.DType) -> Any:
        return apply(_cast_by_name, self, self, dtype.name)

    type = type_as = astype

    def to(self, target: Any = None, dtype: Any = None, *, device: Any = None) -> Any:
        """A device changes nothing: the expression runs wherever q is."""
        if dtype is None and str(target) not in ("None", self.device):
            dtype = target
        return self if dtype is None else self.astype(dtype)

    # FlexAttention's and_masks, or_masks and noop_mask start from these.
    new_zeros = partialmethod(_new_number, 0)
    new_ones = partialmethod(_new_number, 1)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self._call("floordiv", self, other), self._call("mod", self, other)

    def where(self, condition: Any, other: Any) -> Any:
        return self._call("where", condition, self, other)

    def _call(self, name: str, /, *operands: Any, **keywords: Any) -> Any:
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
            return apply(function, self, *operands, *keywords.values())
        except TypeError as error:
            raise InputError(
                f"{self._recorder.name} calls {name} with arguments that cannot be traced; "
                "pass only its operands, by position"
            ) from error

    def _unknown(self, name: str) -> str:
        if name == "shape":  # The first thing that JAX's functions ask for.
            return (
                f"{self._recorder.name} uses shape, which cannot be traced; its arguments stand "
                "for single numbers, and jax.numpy's functions take them only if q is a JAX array"
            )
        return (
            f"{self._recorder.name} uses {name}, which cannot be traced; write it with operators, "
            "where, minimum, maximum, clip, abs, exp, log, tanh, sigmoid, sqrt, sin, cos, floor "
            "and the like, or compute it beforehand and look it up through anyattn.table"
        )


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


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, *more: apply(function, value, value, *more)


for _name in _BINARY:
    _function = reflected_divide if _name == "truediv" else _reflected(FUNCTIONS[_name])
    setattr(Traced, f"__r{_name}__", operator(_function))
for _name in (*_BINARY, *_COMPARISONS):
    setattr(Traced, f"__{_name}__", operator(FUNCTIONS[_name]))
for _name in _UNARY:
    setattr(Traced, f"__{_name}__", _unary(FUNCTIONS[_name]))


def _find_traced(operands: Any) -> Any:
    nested = (
        item for operand in operands if isinstance(operand, (list, tuple)) for item in operand
    )
    return first_symbol((*operands, *nested))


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
            if isinstance(like, Symbol):
                break
        else:
            return self._index_eagerly(indices)
        array = like._recorder.borrow(self._whole_array)
        shape = array.form.shape
        if len(indices) != len(shape) or not all(map(_is_traced_integer, indices)):
            indices = _checked(indices, shape, like)
            if len(indices) < len(shape):
                return Table(self._whole_array, indices)
        like._recorder.capture_table(array)
        return apply(_look_up, like, element_type(self._whole_array, array.form.dtype), *indices)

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
