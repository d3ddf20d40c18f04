"""Runs a function once on traced values, to learn its expression."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from anyattn._core.dtypes import BOOL, DType
from anyattn._core.errors import InputError
from anyattn._expr.nodes import Function, Kind, Node
from anyattn._expr.promotion import NUMPY, STRONG, Rules, type_of
from anyattn._expr.recorder import Borrow, Recorder
from anyattn._expr.symbols import as_type, category_of, plain
from anyattn._expr.traced import Traced

MASK_LEAVES = ("b", "h", "q", "kv")
SCORE_LEAVES = ("score", *MASK_LEAVES)

# Not an argument, so that a ready-made mask finds it even inside a function of four indices.
_OFFSET: ContextVar[Callable[[], Any]] = ContextVar("offset", default=lambda: 0)


def query_offset() -> Any:
    """The position of row 0 in the call that is being traced, and 0 outside any."""
    return _OFFSET.get()()


def takes_position(function: Any) -> bool:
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
    leaves: Sequence[str],
    result: Kind,
    borrow: Borrow,
    scores: DType,
    rules: Rules = NUMPY,
    dtype_of: Callable[[DType], Any] = str,
) -> Function:
    """Every call traces again, so that nothing which the function captured can be stale."""
    recorder = Recorder(name, borrow, dtype_of)
    score = type_of(scores, rules, 1, STRONG, False)
    index = type_of(rules.integer, rules, 1, STRONG, True)

    def value_of(leaf: str) -> Traced:
        if leaf == "score":
            return Traced(recorder, recorder.add(Node(leaf, score.kind, (), 0, "typed")), score)
        return Traced(recorder, recorder.add(Node(leaf, "int")), index)

    arguments = [value_of(leaf) for leaf in leaves]
    try:
        returned = call_at_offset(function, arguments, lambda: value_of("offset"))
    except (TypeError, IndexError, RuntimeError) as error:
        if isinstance(error, NotImplementedError):
            raise
        raise InputError(_why_not_traced(name, function, leaves, error)) from error
    if returned is None:
        raise InputError(f"{name} must return a value, got None")
    value = plain(returned, arguments[0])
    if result == "bool" and category_of(value) != "bool":
        raise InputError(
            f"{name} must return a boolean, such as a comparison, got {category_of(value)}; "
            "True keeps a key"
        )
    if not isinstance(value, Traced) or (result != "bool" and category_of(value) != "float"):
        value = as_type(
            value, index.but(BOOL if result == "bool" else scores, loose=True), arguments[0]
        )
    return recorder.finish(value._position, score.kind)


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
