"""Runs a function once on traced values, to learn its expression."""

from __future__ import annotations

import ctypes
import inspect
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any

from anyattn._core.dtypes import BOOL, FLOAT32, DType
from anyattn._core.errors import InputError
from anyattn._expr.memo import apply
from anyattn._expr.nodes import Function, Kind, Node
from anyattn._expr.promotion import NUMPY, STRONG, Rules, Type, type_of
from anyattn._expr.recorder import Borrow, Recorder
from anyattn._expr.symbols import as_type, category_of, plain
from anyattn._expr.traced import Traced
from anyattn._expr.vectors import Vector

MASK_LEAVES = ("b", "h", "q", "kv")
SCORE_LEAVES = ("score", *MASK_LEAVES)

# Not an argument, so that a ready-made mask finds it even inside a function of four indices.
_OFFSET: ContextVar[Callable[[], Any]] = ContextVar("offset", default=lambda: 0)
taped_offsets: list[Any] = []
"""The same for `torch.compile`, which reads no context variable. Only its own copy is filled."""


class MaskBase:
    """What tracing knows of `masks.Mask`, which finds the position itself."""

    _kept: Any = None
    """The `KeptTrace` of a ready-made mask."""


def query_offset() -> Any:
    """The position of row 0 in the call that is being traced, and 0 outside any."""
    return taped_offsets[-1] if taped_offsets else _OFFSET.get()()


def takes_position(function: Any) -> bool:
    if type(function) is MethodType:
        function = function.__func__
    if type(function) is FunctionType and not (
        hasattr(function, "__wrapped__") or hasattr(function, "__signature__")
    ):
        code = function.__code__
        first, count = code.co_argcount, code.co_kwonlyargcount
        return count > 0 and "q_pos" in code.co_varnames[first : first + count]
    if type(function).__base__ is MaskBase:
        return False
    try:
        parameter = inspect.signature(function).parameters.get("q_pos")
    except (TypeError, ValueError):  # Built-in functions may have no signature.
        return False
    return parameter is not None and parameter.kind is parameter.KEYWORD_ONLY


def call_at_offset(function: Any, arguments: Sequence[Any], offset: Callable[[], Any]) -> Any:
    """`offset` is called only if the function asks for a position."""
    token = _OFFSET.set(offset)
    try:
        if takes_position(function):
            return function(*arguments, q_pos=arguments[-2] + offset())
        return function(*arguments)
    finally:
        _OFFSET.reset(token)


def trace(
    name: str,
    function: Any,
    leaves: tuple[str, ...],
    result: Kind,
    borrow: Borrow,
    scores: DType,
    rules: Rules = NUMPY,
    dtype_of: Callable[[DType], Any] = str,
) -> Function:
    """The function runs on every call, so that nothing which it captured can be stale."""
    recorder = Recorder(name, borrow, dtype_of)
    root, key = recorder.state, (leaves, scores, rules)
    start = root.known.get(key) or root.remember(key, _start(recorder, *key))
    recorder.state, types, index, score = start
    arguments = [Traced(recorder, *leaf) for leaf in types]
    try:
        returned = call_at_offset(
            function, arguments, lambda: apply(_offset, last := Traced(recorder, *types[-1]), last)
        )
    except (TypeError, IndexError, RuntimeError) as error:
        if isinstance(error, NotImplementedError):
            raise
        raise InputError(_why_not_traced(name, function, leaves, error)) from error
    is_own = type(returned) is Traced and returned._recorder is recorder
    if not is_own or returned._type.category != result:
        type_ = index.but(BOOL if result == "bool" else scores, loose=True)
        returned = _as_result(returned, type_, Traced(recorder, *types[0]))
    return recorder.finish(returned._position, score)


def _start(recorder: Recorder, leaves: Sequence[str], scores: DType, rules: Rules) -> Any:
    score = type_of(scores, rules, 1, STRONG, False)
    index = type_of(rules.integer, rules, 1, STRONG, True)
    for leaf in leaves:
        recorder.add(
            Node(leaf, score.kind, (), 0, "typed") if leaf == "score" else Node(leaf, "int")
        )
    types = [(at, score if leaf == "score" else index) for at, leaf in enumerate(leaves)]
    return recorder.state, types, index, score.kind


def _offset(index: Traced) -> Traced:
    return Traced(index._recorder, index._recorder.add(Node("offset", "int")), index._type)


def _as_result(returned: Any, type: Type, like: Traced) -> Any:
    name = like._recorder.name
    if returned is None:
        raise InputError(f"{name} must return a value, got None")
    if isinstance(returned, Vector) and len(returned) != 1:
        raise InputError(
            f"{name} must return one number, got a vector of {len(returned)}; reduce it, as with "
            "sum(), or index anyattn.table(array) with one integer for each axis"
        )
    value = plain(returned[0] if isinstance(returned, Vector) else returned, like)
    if type.category == "bool" and category_of(value) != "bool":
        raise InputError(
            f"{name} must return a boolean, such as a comparison, got {category_of(value)}; "
            "True keeps a key"
        )
    if isinstance(value, Traced) and category_of(value) == type.category:
        return value
    return apply(as_type, like, value, type, like)


def _why_not_traced(name: str, function: Any, leaves: Sequence[str], error: Exception) -> str:
    try:
        inspect.signature(function).bind(
            *leaves, **({"q_pos": 0} if takes_position(function) else {})
        )
    except TypeError:
        spelled = ", ".join(f"{leaf}_idx" if leaf in ("q", "kv") else leaf for leaf in leaves)
        return f"{name} must be a function of ({spelled}), or of ({spelled}, *, q_pos)"
    except ValueError:  # Built-in functions may have no signature.
        pass
    return (
        f"{name} could not be traced ({error}); use operators, NumPy's or PyTorch's elementwise "
        "functions, and arrays indexed through anyattn.table"
    )


class KeptTrace:
    """The trace of a ready-made mask, which depends on nothing but the arrays that it reads.

    These masks compute with integers alone, so one trace serves every q.
    """

    def __init__(self, arrays: tuple[Any, ...]) -> None:
        self.arrays = arrays
        self.captures: Any = None
        """As the CPU's kernels take them, if there is no table."""
        self._last: tuple[list[Any], Function, list[Any]] | None = None

    def of(self, mask: Any, borrow: Borrow) -> Function:
        """Traces again if an array has another form or place, or its only element has changed."""
        seen, owners = [], []
        for array in self.arrays:
            form, address, owner = borrow("an array in mask_mod", array)
            if form.device != "cpu":  # The mask reads a copy on the host, which would go stale.
                return trace("mask_mod", mask, MASK_LEAVES, "bool", borrow, FLOAT32)
            is_number = math.prod(form.shape) == 1
            seen.append((form, address, is_number and ctypes.string_at(address, form.dtype.size)))
            owners.append(owner)  # Where borrowing copies, no later copy can then get this address.
        last = self._last
        if last is None or last[0] != seen:
            function = trace("mask_mod", mask, MASK_LEAVES, "bool", borrow, FLOAT32)
            last = self._last = seen, function, owners
        return last[1]

    def __deepcopy__(self, memo: Any) -> KeptTrace:
        """A copy of the mask reads the same arrays."""
        return self
