"""Writes a result."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._core.dtypes import BFLOAT16
from anyattn._core.whole_files import whole_file


def write_npy(path: str, array: NDArray[Any]) -> np.dtype[Any]:
    """Returns the type written: `.npy` has no bfloat16, and float32 holds it exactly."""
    if array.dtype == BFLOAT16.numpy:
        array = array.astype(np.float32)
    with whole_file(path) as file:
        np.save(file, array, allow_pickle=False)
    return array.dtype
