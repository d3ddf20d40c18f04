"""The values that a user's function receives."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partialmethod
from typing import Any

from anyattn._core.errors import InputError
from anyattn._expr.functions import FUNCTIONS
from anyattn._expr.memo import apply, operator
from anyattn._expr.spellings import OPERATORS, Spellings, named
from anyattn._expr.symbols import Symbol, as_type
from anyattn._expr.tables import Rows, Table, indexed
from anyattn._expr.vectors import OF_VECTORS, Vector, reduces, with_axes


def _new_number(like: Any, number: int, size: Any, dtype: Any = None, device: Any = None) -> Any:
    if tuple(size):
        raise InputError(f"{like._recorder.name} makes an array of shape {size}; use the shape ()")
    return as_type(number, like._type, like).to(dtype=dtype)


class Traced(Spellings, Symbol):
    """One number. Vectors and tables reach each other, and every function, through one."""

    __slots__ = ()
    __iter__ = None
    _NAMES = frozenset((*FUNCTIONS, *OF_VECTORS))
    _table_of = Table

    def __repr__(self) -> str:
        return f"<traced {self._type.dtype}>"

    @property
    def _like(self) -> Traced:
        return self

    def _forget(self) -> None:
        del self._position

    # FlexAttention's and_masks, or_masks and noop_mask start from these.
    new_zeros = partialmethod(_new_number, 0)
    new_ones = partialmethod(_new_number, 1)

    def __getitem__(self, index: Any) -> Any:
        items = index if isinstance(index, tuple) else (index,)
        if not all(item is None or item is ... for item in items):
            raise TypeError("a single number has no axis to index")
        return with_axes(self, self, *[1 for item in items if item is None])

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, operands: Any = (), keywords: Any = None
    ) -> Any:
        if function.__name__ == "__getitem__":  # The commonest call, so it takes a short cut.
            tensor, index = operands
            return indexed(tensor, index if isinstance(index, tuple) else (index,))
        return super().__torch_function__(function, types, operands, keywords)

    def _call(self, name: str, /, *operands: Any, **keywords: Any) -> Any:
        if name in ("min", "max") and reduces(operands, keywords):
            name = f"a{name}"
        if name in OF_VECTORS:
            try:
                return OF_VECTORS[name](self, *operands, **keywords)
            except TypeError as error:
                problem = f"{self._name} cannot trace this call of {name}: {error}"
                raise InputError(problem) from error
        if name not in FUNCTIONS:
            raise InputError(self._unknown(name))
        function = FUNCTIONS[name]
        if keywords:
            keywords = named(keywords)
            function = _by_position(name, len(operands), tuple(keywords))
        try:
            return apply(function, self, *operands, *keywords.values())
        except TypeError as error:
            raise InputError(
                f"{self._name} calls {name} with arguments that cannot be traced; "
                "pass only its operands, by position"
            ) from error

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


for _name, _function in OPERATORS.items():
    setattr(Traced, _name, operator(_function))


@lru_cache(maxsize=256)
def _by_position(name: str, count: int, keywords: tuple[str, ...]) -> Callable[..., Any]:
    """The function, with the values of these keywords after its first `count` operands."""
    return lambda *all_: FUNCTIONS[name](
        *all_[:count], **dict(zip(keywords, all_[count:], strict=True))
    )
