"""The ways to spell an operation: operators, NumPy's and PyTorch's functions, and tensor methods.

Each becomes a name and its operands, which `Traced._call` carries out.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from anyattn._core import dtypes
from anyattn._core.errors import InputError
from anyattn._expr.functions import FUNCTIONS, cast, reflected_divide
from anyattn._expr.memo import apply
from anyattn._expr.recorder import DEVICES
from anyattn._expr.symbols import Symbol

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


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, other: function(other, value)


OPERATORS = {
    **{f"__{name}__": FUNCTIONS[name] for name in (*BINARY, *_COMPARISONS)},
    **{f"__r{name}__": _reflected(FUNCTIONS[name]) for name in BINARY},
    "__rtruediv__": reflected_divide,
}
"""Those of two operands."""


class UnknownAttributeError(InputError, AttributeError):
    """Still an AttributeError, for libraries that probe with `hasattr`."""


class Spellings:
    """What a traced number and a traced vector have in common."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    device = "cpu"
    _like: Any
    """A `Traced` of the same trace."""

    @property
    def _name(self) -> str:
        name: str = self._like._recorder.name
        return name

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
        return self._like._call(name, *operands, **keywords)

    def __array_function__(self, function: Any, types: Any, operands: Any, keywords: Any) -> Any:
        return self._like._call(function.__name__, *operands, **keywords)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, operands: Any = (), keywords: Any = None
    ) -> Any:
        is_method = "Tensor" in getattr(function, "__qualname__", "")
        return call_torch(function.__name__, is_method, operands, keywords or {})

    def __getattr__(self, name: str) -> Any:
        if name in ("_position", "_given", "_table"):  # `_forget` has taken it.
            raise InputError(
                f"{self._name} updates a value in place, as in x += y, and then uses it under "
                "another name; write x = x + y, and use the new x wherever the sum is meant"
            )
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _CASTS:
            return partial(self._cast, _CASTS[name])
        if name not in self._like._NAMES:
            raise UnknownAttributeError(self._unknown(name))
        return partial(self._like._call, name, self)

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
        if dtype is None and not str(target).startswith(DEVICES):
            dtype = target
        return self if dtype is None else self.astype(dtype)

    def __matmul__(self, other: Any) -> Any:
        return self._like._call("matmul", self, other)

    __rmatmul__ = __matmul__

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self._like._call("floordiv", self, other), self._like._call("mod", self, other)

    def where(self, condition: Any, other: Any) -> Any:
        return self._like._call("where", condition, self, other)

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


def _cast_by_name(value: Any, name: str) -> Any:
    return cast(value, dtypes.by_name(name))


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


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, *more: apply(function, value._like, value, *more)


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    """In PyTorch another name for the value would see the change, and NumPy's numbers hide it."""

    def method(value: Any, other: Any) -> Any:
        result = getattr(value, name)(other)
        if value._like._type.rules.framework != "jax":
            value._forget()
        return result

    return method


for _name, _function in OPERATORS.items():
    setattr(Spellings, _name, _method(_function))
for _name in BINARY:
    setattr(Spellings, f"__i{_name}__", _in_place(f"__{_name}__"))
for _name in _UNARY:
    setattr(Spellings, f"__{_name}__", _method(FUNCTIONS[_name]))


def named(keywords: dict[str, Any]) -> dict[str, Any]:
    """Under one spelling each, and without those that change nothing."""
    return {
        _KEYWORD_SPELLINGS.get(keyword, keyword): value
        for keyword, value in keywords.items()
        if _HARMLESS_KEYWORDS.get(keyword, ...) is not value
    }


def call_torch(name: str, is_method: bool, operands: Any, keywords: dict[str, Any]) -> Any:
    """One of PyTorch's functions or tensor methods, with a traced value among its operands."""
    first, bare = operands[0] if operands else None, name.strip("_")
    if isinstance(first, Spellings):
        like = first._like
        if bare == "getitem":
            return first[operands[1]]  # type: ignore[index]
        if is_method and (name in _CASTS or any(name in vars(it) for it in type(first).__mro__)):
            return getattr(first, name)(*operands[1:], **keywords)
    else:
        like = _first_traced((*operands, *keywords.values()))._like
        if bare == "getitem":
            return like._table_of(first)[operands[1]]
    bare = bare.removeprefix("special_").removeprefix("linalg_")
    if name.startswith("__r") and bare not in like._NAMES:  # __rsub__ and the like.
        bare, operands = bare[1:], operands[::-1]
    elif name == "where" and is_method:
        operands = (operands[1], operands[0], *operands[2:])
    elif name.endswith("_") and not name.startswith("__") and bare not in ("and", "or"):
        bare = name  # It would change a captured tensor in place.
    return like._call(bare, *operands, **keywords)


def _first_traced(operands: Any) -> Any:
    for operand in operands:
        if isinstance(operand, Spellings):
            return operand
        if isinstance(operand, (list, tuple)) and (found := _first_traced(operand)) is not None:
            return found
    return None
