"""Keeps the trace of a ready-made mask, which depends on nothing but the arrays that it reads."""

from __future__ import annotations

import ctypes
import math
from typing import Any

from anyattn._core.dtypes import FLOAT32
from anyattn._expr.nodes import Function
from anyattn._expr.recorder import Borrow
from anyattn._expr.trace import MASK_LEAVES, trace


class KeptTrace:
    """These masks compute with integers alone, so one trace serves every q."""

    def __init__(self, arrays: tuple[Any, ...]) -> None:
        self.arrays = arrays
        self._last: tuple[list[Any], Function] | None = None

    def of(self, mask: Any, borrow: Borrow) -> Function:
        """Traces again if an array has another form or place, or its only element has changed."""
        seen = []
        for array in self.arrays:
            form, address, _ = borrow("an array in mask_mod", array)
            is_number = math.prod(form.shape) == 1 and form.device == "cpu"
            seen.append((form, address, is_number and ctypes.string_at(address, form.dtype.size)))
        last = self._last
        if last is None or last[0] != seen:
            last = self._last = seen, trace("mask_mod", mask, MASK_LEAVES, "bool", borrow, FLOAT32)
        return last[1]

    def __deepcopy__(self, memo: Any) -> KeptTrace:
        """A copy of the mask reads the same arrays."""
        return self
