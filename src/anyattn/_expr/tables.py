"""The public way to capture an array."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyattn._core.arrays import is_masked
from anyattn._core.errors import InputError
from anyattn._expr.traced import Table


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
