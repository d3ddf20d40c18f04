"""Ready-made functions for `mask_mod=`, which combine with `&`, `|` and `~`.

They follow the call's positions, so a decode step equals that row of the prefill. A `q_offset` of
a mask's own, an int or one for each batch entry, takes the place of the call's for that mask alone.
Arrays are read in place at each call.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from anyattn._call import host_arrays
from anyattn._core import checks
from anyattn._core.errors import InputError
from anyattn._expr.tables import table
from anyattn._expr.trace import query_offset, takes_position

__all__ = [
    "Mask",
    "causal",
    "chunked",
    "documents",
    "neighbourhood",
    "prefix_lm",
    "sliding_window",
]

_MaskMod = Callable[..., Any]

_LONGEST = 1 << 30


class Mask:
    """A function `(b, h, q_idx, kv_idx)`, perhaps with `*, q_pos`, true for the keys to keep.

    The other side of `&` or `|` may be a plain function. Wrap one, or use this class as its
    decorator, to combine it with another plain function or to invert it.
    """

    def __init__(self, function: _MaskMod) -> None:
        if not callable(function):
            raise InputError(
                f"a mask must be a function of (b, h, q_idx, kv_idx), got {checks.shown(function)}"
            )
        self._function, self._takes_position = function, takes_position(function)

    def __call__(self, b: Any, h: Any, q_idx: Any, kv_idx: Any, q_pos: Any = None) -> Any:
        """Without `q_pos`, the position is the call's, or the row outside any call."""
        if isinstance(self._function, (Mask, _Joined)):
            return self._function(b, h, q_idx, kv_idx, q_pos)
        if not self._takes_position:
            return self._function(b, h, q_idx, kv_idx)
        position = q_idx + query_offset() if q_pos is None else q_pos
        return self._function(b, h, q_idx, kv_idx, q_pos=position)

    def __and__(self, other: _MaskMod) -> Mask:
        return Mask(_Joined(operator.and_, self, Mask(other)))

    def __or__(self, other: _MaskMod) -> Mask:
        return Mask(_Joined(operator.or_, self, Mask(other)))

    __rand__ = __and__
    __ror__ = __or__

    # Sends `array & mask` to the methods above, which refuse it, and not over the elements.
    __array_ufunc__ = None

    def __invert__(self) -> Mask:
        # `~` would turn a plain True into -2.
        return Mask(_Joined(np.logical_not, self))

    def __bool__(self) -> bool:
        raise InputError("masks combine with &, | and ~; `and`, `or` and `not` would drop one")


class _Joined:
    """Asks for no position itself, so that a mask uses one only if a part of it does."""

    def __init__(self, join: Callable[..., Any], *parts: Mask) -> None:
        self._join, self._parts = join, parts

    def __call__(self, *indices: Any) -> Any:
        return self._join(*(part(*indices) for part in self._parts))


def causal(*, q_offset: Any = None) -> Mask:
    """Keeps the keys up to a query's position. For use under `|` and `~`; else `causal=True`."""
    return _on_positions(lambda b, p, j: j <= p, q_offset, -_LONGEST)


def documents(ids: Any, *, q_ids: Any = None, q_offset: Any = None) -> Mask:
    """Keeps the keys of a query's own document.

    Args:
        ids: An integer for each key, `(Sk,)` or `(B, Sk)`, equal within a document.
        q_ids: The same for each query row. Without it, a query has the id at its position.
    """
    key_id = _per_token("ids", ids)

    def keeps(b: Any, p: Any, j: Any) -> Any:
        # A query before the first key has no id, and must not get one counted from the end.
        return key_id(b, p - (p < 0) * _LONGEST) == key_id(b, j)

    if q_ids is None:
        return _on_positions(keeps, q_offset, 0)
    if q_offset is not None and host_arrays.integers("q_offset", q_offset).any():
        raise InputError("q_ids has an id for each query row, so q_offset must be left out")
    query_id = _per_token("q_ids", q_ids)
    return Mask(lambda b, h, q_idx, kv_idx: query_id(b, q_idx) == key_id(b, kv_idx))


def prefix_lm(length: Any, *, q_offset: Any = None) -> Mask:
    """Causal, but every query sees the first `length` keys: an int, or one for each batch entry."""
    prefix = _per_batch("length", length, 0)
    return causal(q_offset=q_offset) | (lambda b, h, q_idx, kv_idx: kv_idx < prefix(b))


def chunked(size: int, *, q_offset: Any = None) -> Mask:
    """Cuts the positions into runs of `size`, and keeps a query's own run, later keys included."""
    size = checks.whole_number("size", size, 1, _LONGEST)
    return _on_positions(lambda b, p, j: p // size == j // size, q_offset, -_LONGEST)


def sliding_window(
    left: int, right: int = 0, *, sink_tokens: int = 0, q_offset: Any = None
) -> Mask:
    """As `window=(left, right)`, except that the first `sink_tokens` keys never slide out."""
    left = checks.whole_number("left", left, 0, _LONGEST)
    right = checks.whole_number("right", right, 0, _LONGEST)
    sink_tokens = checks.whole_number("sink_tokens", sink_tokens, 0, _LONGEST)

    def keeps(b: Any, p: Any, j: Any) -> Any:
        return (j <= p + right) & ((j >= p - left) | (j < sink_tokens))

    return _on_positions(keeps, q_offset, -_LONGEST)


def neighbourhood(
    grid: tuple[int, int],
    size: int | tuple[int, int],
    *,
    shift_at_edges: bool = True,
    q_offset: Any = None,
) -> Mask:
    """Keeps a rectangle of keys around each query, for an image stored row after row.

    Args:
        grid: The image's `(height, width)`.
        size: The rectangle's side, or its `(height, width)`. An even side reaches one further
            up or to the left.
        shift_at_edges: Moves the rectangle inside the image, so that every query sees as many
            keys. If False, the part outside is cut off.
    """
    height, width = _sides("grid", grid, (_LONGEST, _LONGEST))
    sides = size if isinstance(size, (tuple, list)) else (size, size)
    shift = checks.flag("shift_at_edges", shift_at_edges)
    rows, columns = _sides("size", sides, (height, width) if shift else (_LONGEST, _LONGEST))

    def near(query: Any, key: Any, side: int, extent: int) -> Any:
        first = query - side // 2
        if shift:
            first = np.minimum(np.maximum(first, 0), extent - side)
        return (key >= first) & (key < first + side)

    def keeps(b: Any, p: Any, j: Any) -> Any:
        in_rows = near(p // width, j // width, rows, height)
        return in_rows & near(p % width, j % width, columns, width)

    return _on_positions(keeps, q_offset, 0)


def _on_positions(keeps: Callable[[Any, Any, Any], Any], q_offset: Any, lowest: int) -> Mask:
    """`keeps` is a function of the batch entry, the query's position and the key."""
    if q_offset is None:
        return Mask(lambda b, h, q_idx, kv_idx, *, q_pos: keeps(b, q_pos, kv_idx))
    offset = _per_batch("q_offset", q_offset, lowest)
    return Mask(lambda b, h, q_idx, kv_idx: keeps(b, q_idx + offset(b), kv_idx))


def _per_batch(name: str, value: Any, lowest: int) -> Callable[[Any], Any]:
    """The value for a batch entry."""
    values = host_arrays.integers(name, value)
    if values.ndim > 1:
        raise InputError(
            f"{name} must be one integer or one for each batch entry, got shape {values.shape}"
        )
    for extreme in (values.min(), values.max()) if values.size else ():
        checks.whole_number(name, int(extreme), lowest, _LONGEST)
    if values.size == 1:
        return lambda b: values.item()
    return lambda b: table(values)[b]


def _per_token(name: str, value: Any) -> Callable[[Any, Any], Any]:
    """The value for a batch entry and a token."""
    values = host_arrays.integers(name, value)
    if values.ndim not in (1, 2):
        raise InputError(f"{name} must have shape (S,) or (B, S), got {values.shape}")
    if values.ndim == 2 and len(values) != 1:
        return lambda b, index: table(values)[b, index]
    shared = values if values.ndim == 1 else values[0]
    return lambda b, index: table(shared)[index]


def _sides(name: str, value: Any, longest: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise InputError(f"{name} must be (height, width), got {checks.shown(value)}")
    return (
        checks.whole_number(f"the height of {name}", value[0], 1, longest[0]),
        checks.whole_number(f"the width of {name}", value[1], 1, longest[1]),
    )
