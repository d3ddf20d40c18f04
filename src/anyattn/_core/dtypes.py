"""Element types, named the same way whichever framework an array came from."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np


class DType(NamedTuple):
    name: str
    size: int
    kind: Literal["float", "int", "bool", "other"]

    def __str__(self) -> str:
        return self.name

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, self.name, self.name))


FLOAT64 = DType("float64", 8, "float")
FLOAT32 = DType("float32", 4, "float")
FLOAT16 = DType("float16", 2, "float")
BFLOAT16 = DType("bfloat16", 2, "float")
FLOAT8_E4M3FN = DType("float8_e4m3fn", 1, "float")
FLOAT8_E4M3FNUZ = DType("float8_e4m3fnuz", 1, "float")
FLOAT8_E5M2 = DType("float8_e5m2", 1, "float")
INT8 = DType("int8", 1, "int")
INT16 = DType("int16", 2, "int")
INT32 = DType("int32", 4, "int")
INT64 = DType("int64", 8, "int")
UNSIGNED = tuple(DType(f"uint{8 * size}", size, "int") for size in (1, 2, 4, 8))
BOOL = DType("bool", 1, "bool")

FLOATING = (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)
FLOATING_NAMES = "float64, float32, float16 or bfloat16"
QUANTISED = (INT8, INT32, FLOAT8_E4M3FN, FLOAT8_E4M3FNUZ, FLOAT8_E5M2)

ALL = (*FLOATING, *QUANTISED, *UNSIGNED, INT16, INT64, BOOL)
DLPACK_TYPES = {
    **{dtype: (0, 8 * dtype.size) for dtype in (INT8, INT16, INT32, INT64)},
    **{dtype: (1, 8 * dtype.size) for dtype in UNSIGNED},
    **{dtype: (2, 8 * dtype.size) for dtype in (FLOAT16, FLOAT32, FLOAT64)},
    BFLOAT16: (4, 16),
    BOOL: (6, 8),
    FLOAT8_E4M3FN: (10, 8),
    FLOAT8_E4M3FNUZ: (11, 8),
    FLOAT8_E5M2: (12, 8),
}
"""Each one's type code and bits."""

_BY_NAME = {dtype.name: dtype for dtype in ALL}


def by_name(name: str) -> DType:
    """The type of that name. An unknown one keeps its name, for validation to report."""
    return _BY_NAME.get(name) or DType(name, 0, "other")


def sum_dtype(dtype: DType) -> DType:
    """The type in which scores and sums are kept for queries of `dtype`."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def largest_of(dtype: DType) -> float:
    if dtype.kind == "int":
        return float(np.iinfo(dtype.numpy).max)
    return float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]


def dtype_of(dtype: np.dtype[Any]) -> DType:
    return by_name(dtype.name if dtype.isnative else f"{dtype.str} (not native byte order)")
