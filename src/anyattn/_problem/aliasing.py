"""Keeps a caller's `out` away from the inputs, which are never written."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._core.arrays import Array
from anyattn._core.errors import InputError
from anyattn._expr.bounds import Bounded
from anyattn._problem.model import Inputs

# Deciding overlap exactly is NP-hard; slices of one buffer take only a few steps.
_MAX_WORK = 100_000


def check_separate(out: Array, inputs: Inputs) -> None:
    start, stop = _extent(out)
    for name, array in _named_arrays(inputs):
        if isinstance(array, Array):
            other_start, other_stop = _extent(array)
            if (
                start < other_stop
                and other_start < stop
                and share_memory(out.to_numpy(), array.to_numpy())
            ):
                raise InputError(f"out overlaps {name} in memory; pass a separate array")


def _named_arrays(inputs: Inputs) -> Iterator[tuple[str, object]]:
    yield from zip(inputs._fields, inputs, strict=True)
    for name, extra in zip(inputs.extras._fields, inputs.extras, strict=True):
        yield name, extra
        if isinstance(extra, Bounded):
            yield from ((f"a table of {name}", table) for table in extra.function.tables)


def _extent(array: Array) -> tuple[int, int]:
    start = stop = array.address
    for length, stride in zip(array.form.shape, array.form.strides, strict=True):
        if stride < 0:
            start += stride * (length - 1)
        else:
            stop += stride * (length - 1)
    return start, stop + array.form.dtype.size


def share_memory(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return bool(np.may_share_memory(first, second, _MAX_WORK))  # type: ignore[arg-type]
