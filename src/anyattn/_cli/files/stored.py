"""What the file formats share: a named array, and the reading of its bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn._core.checks import shown
from anyattn._core.errors import InputError

_CHUNK_BYTES = 1 << 20
_MOST_AXES = 32
# No data backs an empty array's other lengths, yet they size the work.
_LARGEST_EMPTY_ARRAY = 1 << 20


class StoredArray(NamedTuple):
    name: str
    read: Callable[[], NDArray[Any]]
    """Gives a contiguous array in this machine's byte order."""
    is_metadata: bool = False
    """It is one of a header's free notes, most of which say nothing about the call."""


def check_shape(name: str, shape: Sequence[Any]) -> None:
    if (
        len(shape) > _MOST_AXES
        or not all(type(length) is int and length >= 0 for length in shape)
        or (0 in shape and math.prod(filter(None, shape)) > _LARGEST_EMPTY_ARRAY)
    ):
        raise InputError(f"the header of {name!r} has an impossible shape, {shown(shape)}")


def read_array(
    name: str,
    stream: IO[bytes],
    shape: Sequence[int],
    dtype: np.dtype[Any],
    order: Literal["C", "F"] = "C",
) -> NDArray[Any]:
    """Grows with the bytes that really arrive, so that no header can make it allocate."""
    check_shape(name, shape)
    size = math.prod(shape) * dtype.itemsize
    data = bytearray()
    while len(data) < size:
        chunk = stream.read(min(_CHUNK_BYTES, size - len(data)))
        if not chunk:
            raise InputError(
                f"it is truncated: {name!r} has {len(data):,} bytes, "
                f"too few for its shape {shown(tuple(shape))}"
            )
        data += chunk
    array = np.frombuffer(data, dtype).reshape(shape, order=order)
    return array.astype(dtype if dtype.isnative else dtype.newbyteorder("="), "C", copy=False)
