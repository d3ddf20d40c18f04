"""Checks of the arguments that are plain values: numbers, flags, windows, lengths."""

from __future__ import annotations

import math
import operator
import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._core.arrays import is_masked
from anyattn._core.errors import InputError

Window = tuple[int | None, int | None]

UNBOUNDED = 1 << 61
"""A window this wide hides nothing at any allowed offset."""


def shown(value: object) -> str:
    """A value, cut short enough for a one-line message."""
    return " ".join(reprlib.repr(value).split())


def copied(value: Any) -> NDArray[Any]:
    """A new array of the value. What forms none, such as uneven rows, gets the dtype object."""
    try:
        return np.array(None if is_masked(value) else value)
    except (TypeError, ValueError, RuntimeError):
        return np.array(None)


def flag(name: str, value: Any) -> bool:
    if isinstance(value, (bool, np.bool_)) or (isinstance(value, int) and value in (0, 1)):
        return bool(value)
    raise InputError(f"{name} must be True or False, got {shown(value)}")


def finite_number(name: str, value: Any) -> float:
    try:
        number = float(value) if type(value) is float or _is_real(value) else math.nan
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{name} must be a finite number, got {shown(value)}")
    return number


def whole_number(name: str, value: Any, lowest: int, highest: int) -> int:
    number = _as_int(value)
    if number is None or not lowest <= number <= highest:
        raise InputError(
            f"{name} must be a whole number from {lowest} to {highest}, got {shown(value)}"
        )
    return number


def layout(value: Any) -> str:
    if str(value) not in ("bhsd", "bshd"):
        raise InputError(f'layout must be "bhsd" or "bshd", got {shown(value)}')
    return str(value)


def window(value: Any) -> Window:
    if isinstance(value, (tuple, list)) and len(value) == 2:
        sides = [UNBOUNDED if side is None else _as_int(side) for side in value]
        left, right = sides
        if left is not None and right is not None and left >= 0 and right >= 0:
            return (left if left < UNBOUNDED else None, right if right < UNBOUNDED else None)
    raise InputError(
        "window must be (left, right), each a whole number of 0 or more, or None for no bound; "
        f"got {shown(value)}"
    )


def per_batch(name: str, value: Any, batch: int, lowest: int, highest: int) -> NDArray[np.int64]:
    """One integer for each batch entry, copied so that it cannot change after this check."""
    if isinstance(value, int):
        return np.array([whole_number(name, value, lowest, highest)], np.int64).repeat(batch)
    values = copied(value)
    if values.dtype.kind not in "iu" and values.size:
        raise InputError(
            f"{name} must hold integers from {lowest} to {highest}, got {shown(value)}"
        )
    if values.shape not in ((), (batch,)):
        raise InputError(
            f"{name} must be one integer or one for each batch entry, shape ({batch},); "
            f"got shape {values.shape}"
        )
    numbers = values.reshape(-1).tolist()
    for extreme in (min(numbers), max(numbers)) if numbers else ():
        if not lowest <= extreme <= highest:
            raise InputError(f"{name} must lie from {lowest} to {highest}, got {extreme}")
    return values.astype(np.int64) if values.ndim else np.full(batch, values, np.int64)


def _is_real(value: Any) -> bool:
    """Rules out what `float` would take quietly: text, flags, complex numbers, `[x]` arrays."""
    if isinstance(value, (np.ndarray, np.generic)):
        return value.ndim == 0 and value.dtype.kind not in "bcSUO" and not is_masked(value)
    return not isinstance(value, (str, bytes, bool))


def _as_int(value: Any) -> int | None:
    if isinstance(value, bool) or (isinstance(value, np.ndarray) and is_masked(value)):
        return None
    try:
        return operator.index(value)
    except TypeError:
        return None
