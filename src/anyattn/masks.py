"""Ready-made functions for `mask_mod=`, which combine with `&`, `|` and `~`.

They follow the call's positions, so a decode step equals that row of the prefill. A `q_offset` of
a mask's own, an int or one for each batch entry, takes the place of the call's for that mask alone.
Arrays are read in place at each call.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache, partial, wraps
from typing import Any, ParamSpec

import numpy as np

from anyattn._api.types import Indices, Integers, MaskMod
from anyattn._call import host_arrays
from anyattn._core import checks
from anyattn._core.errors import InputError
from anyattn._expr.symbols import copied
from anyattn._expr.tables import table
from anyattn._expr.trace import KeptTrace, MaskBase, query_offset, takes_position
from anyattn._frameworks.torch import holds_transformed_integers, is_compiling, uncompiled

__all__ = [
    "Mask",
    "causal",
    "chunked",
    "documents",
    "neighbourhood",
    "prefix_lm",
    "sliding_window",
]

_Parameters = ParamSpec("_Parameters")

_LONGEST = 1 << 30
_integers = uncompiled(host_arrays.integers)
_PLAIN = (int, bool, type(None))


class Mask(MaskBase):
    """A function `(b, h, q_idx, kv_idx)`, perhaps with `*, q_pos`, true for the keys to keep.

    The other side of `&` or `|` may be a plain function. Wrap one, or use this class as its
    decorator, to combine it with another plain function or to invert it.
    """

    _is_shared = False

    def __init__(self, function: MaskMod) -> None:
        if not callable(function):
            raise InputError(
                f"a mask must be a function of (b, h, q_idx, kv_idx), got {checks.shown(function)}"
            )
        self._function, self._takes_position = function, takes_position(function)
        if type(function) is Mask and type(self) is Mask:
            self._kept = function._kept

    def __call__(self, b: Any, h: Any, q_idx: Any, kv_idx: Any, q_pos: Any = None) -> Any:
        """Without `q_pos`, the position is the call's, or the row outside any call."""
        if isinstance(self._function, (Mask, _Joined)):
            return self._function(b, h, q_idx, kv_idx, q_pos)
        if not self._takes_position:
            return self._function(b, h, q_idx, kv_idx)
        position = q_idx + query_offset() if q_pos is None else q_pos
        return self._function(b, h, q_idx, kv_idx, q_pos=position)

    def __and__(self, other: MaskMod) -> Mask:
        return _join(operator.and_, self, other)

    def __or__(self, other: MaskMod) -> Mask:
        return _join(operator.or_, self, other)

    __rand__ = __and__
    __ror__ = __or__

    # Sends `array & mask` to the methods above, which refuse it, and not over the elements.
    __array_ufunc__ = None

    def __invert__(self) -> Mask:
        return _join(_negated, self)

    def __bool__(self) -> bool:
        raise InputError("masks combine with &, | and ~; `and`, `or` and `not` would drop one")


def _negated(keeps: Any) -> Any:
    """`~` would turn a plain True into -2."""
    return keeps == 0


class _Joined(MaskBase):
    """Asks for no position itself, so that a mask uses one only if a part of it does."""

    def __init__(self, join: Callable[..., Any], *parts: Mask) -> None:
        self._join, self._parts = join, parts

    def __call__(self, *indices: Any) -> Any:
        # A user's part may update its arguments in place.
        kept = [it(*(indices if it._kept else [*map(copied, indices)])) for it in self._parts]
        return self._join(*kept)


def _ready_made(function: MaskMod, *values: Any) -> Mask:
    """For a function that reads nothing which can change, but for the arrays among `values`."""
    mask = Mask(function)
    mask._kept = KeptTrace(tuple(filter(host_arrays.is_array, values)))
    return mask


def _join(join: Callable[..., Any], *operands: MaskMod) -> Mask:
    parts = [part if type(part) is Mask else Mask(part) for part in operands]
    if parts[0]._is_shared and parts[-1]._is_shared and not is_compiling():
        return _shared_mask(_join_ready_made, join, *parts)
    if parts[0]._kept and parts[-1]._kept:
        return _join_ready_made(join, *parts)
    return Mask(_Joined(join, *parts))


def _join_ready_made(join: Callable[..., Any], *parts: Mask) -> Mask:
    arrays = [array for part in parts for array in part._kept.arrays]
    return _ready_made(_Joined(join, *parts), *arrays)


@lru_cache(maxsize=256, typed=True)
def _shared_mask(make: Callable[..., Mask], /, *arguments: Any, **keywords: Any) -> Mask:
    mask = make(*arguments, **keywords)
    mask._is_shared = True
    return mask


def _shared(make: Callable[_Parameters, Mask]) -> Callable[_Parameters, Mask]:
    """Equal plain numbers give the same mask, so one that is made for each call keeps its trace."""

    @wraps(make)
    def share(*arguments: Any, **keywords: Any) -> Mask:
        for value in (*arguments, *keywords.values()):
            if type(value) not in _PLAIN and (
                type(value) is not tuple or {*map(type, value)} != {int}
            ):
                return make(*arguments, **keywords)
        return (make if is_compiling() else partial(_shared_mask, make))(*arguments, **keywords)

    return share


@_shared
def causal(*, q_offset: Integers | None = None) -> Mask:
    """Keeps the keys up to a query's position. For use under `|` and `~`; else `causal=True`."""
    return _on_positions(lambda b, p, j: j <= p, q_offset, -_LONGEST)


def documents(
    ids: Indices, *, q_ids: Indices | None = None, q_offset: Integers | None = None
) -> Mask:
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
        return _on_positions(keeps, q_offset, 0, ids)
    if q_offset is not None and _integers("q_offset", q_offset).any():
        raise InputError("q_ids has an id for each query row, so q_offset must be left out")
    query_id = _per_token("q_ids", q_ids)
    return _ready_made(lambda b, h, i, j: query_id(b, i) == key_id(b, j), ids, q_ids)


@_shared
def prefix_lm(length: Integers, *, q_offset: Integers | None = None) -> Mask:
    """Causal, but every query sees the first `length` keys: an int, or one for each batch entry."""
    prefix = _per_batch("length", length, 0)
    return _on_positions(lambda b, p, j: (j <= p) | (j < prefix(b)), q_offset, -_LONGEST, length)


@_shared
def chunked(size: int, *, q_offset: Integers | None = None) -> Mask:
    """Cuts the positions into runs of `size`, and keeps a query's own run, later keys included."""
    size = checks.whole_number("size", size, 1, _LONGEST)
    return _on_positions(lambda b, p, j: p // size == j // size, q_offset, -_LONGEST)


@_shared
def sliding_window(
    left: int, right: int = 0, *, sink_tokens: int = 0, q_offset: Integers | None = None
) -> Mask:
    """As `window=(left, right)`, except that the first `sink_tokens` keys never slide out."""
    left = checks.whole_number("left", left, 0, _LONGEST)
    right = checks.whole_number("right", right, 0, _LONGEST)
    sink_tokens = checks.whole_number("sink_tokens", sink_tokens, 0, _LONGEST)

    def keeps(b: Any, p: Any, j: Any) -> Any:
        return (j <= p + right) & ((j >= p - left) | (j < sink_tokens))

    return _on_positions(keeps, q_offset, -_LONGEST)


@_shared
def neighbourhood(
    grid: tuple[int, int],
    size: int | tuple[int, int],
    *,
    shift_at_edges: bool = True,
    q_offset: Integers | None = None,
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
            last = extent - side
            first = first.clip(0, last) if hasattr(first, "clip") else np.clip(first, 0, last)
        return (key >= first) & (key < first + side)

    def keeps(b: Any, p: Any, j: Any) -> Any:
        in_rows = near(p // width, j // width, rows, height)
        return in_rows & near(p % width, j % width, columns, width)

    return _on_positions(keeps, q_offset, 0)


def _on_positions(keeps: MaskMod, q_offset: Any, lowest: int, *arrays: Any) -> Mask:
    """`keeps` is a function of the batch entry, the query's position and the key."""
    if q_offset is None:
        return _ready_made(lambda b, h, i, j, *, q_pos: keeps(b, q_pos, j), *arrays)
    offset = _per_batch("q_offset", q_offset, lowest)
    return _ready_made(lambda b, h, i, j: keeps(b, i + offset(b), j), q_offset, *arrays)


def _per_batch(name: str, value: Any, lowest: int) -> Callable[[Any], Any]:
    """The value for a batch entry."""
    if type(value) is int:
        checks.whole_number(name, value, lowest, _LONGEST)
        return lambda b: value
    now = _reader(name, value, (0, 1), "be one integer or one for each batch entry, got shape")
    values, is_mapped = now(), holds_transformed_integers(value)
    has_values = not (is_compiling() or is_mapped) and values.size
    for extreme in (values.min(), values.max()) if has_values else ():
        checks.whole_number(name, int(extreme), lowest, _LONGEST)

    def at(b: Any) -> Any:
        values = now()
        if values.ndim and len(values) != 1:
            return table(values)[b]
        return values.reshape(()) if is_compiling() or is_mapped else values.item()

    return at


def _per_token(name: str, value: Any) -> Callable[[Any, Any], Any]:
    """The value for a batch entry and a token."""
    now = _reader(name, value, (1, 2), "have shape (S,) or (B, S), got")
    now()

    def at(b: Any, index: Any) -> Any:
        values = now()
        if values.ndim == 2 and len(values) != 1:
            return table(values)[b, index]
        return table(values if values.ndim == 1 else values[0])[index]

    return at


def _reader(name: str, value: Any, ranks: tuple[int, int], rule: str) -> Callable[[], Any]:
    """Views an array anew each time, since a tensor's memory moves when it is resized."""
    source = value if host_arrays.is_array(value) else _integers(name, value)
    is_own_view = type(source) is np.ndarray and source.dtype in (np.int64, np.int32)
    is_own_view |= holds_transformed_integers(source)

    def now() -> Any:
        is_operand = is_compiling() and hasattr(source, "requires_grad")
        values = source if is_own_view or is_operand else _integers(name, source)
        if values.ndim not in ranks:
            raise InputError(f"{name} must {rule} {values.shape}")
        return values

    return now


def _sides(name: str, value: Any, longest: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise InputError(f"{name} must be (height, width), got {checks.shown(value)}")
    return (
        checks.whole_number(f"the height of {name}", value[0], 1, longest[0]),
        checks.whole_number(f"the width of {name}", value[1], 1, longest[1]),
    )
