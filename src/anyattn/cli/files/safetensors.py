"""`.safetensors`: the length of a JSON header, the header, then little-endian data.

Read here because the format's own library has no bfloat16 without a framework.
"""

from __future__ import annotations

import io
import json
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from numpy.typing import NDArray

from anyattn import dtypes
from anyattn.cli.files.stored import StoredArray, byte_count, read_array
from anyattn.errors import InputError
from anyattn.problem.options import shown

_LENGTH_BYTES = 8
_LARGEST_HEADER = 100_000_000  # The format's own limit.
_DTYPE_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class _Entry(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    start: int
    stop: int


def recognises(start: bytes) -> bool:
    return start[_LENGTH_BYTES : _LENGTH_BYTES + 1] == b"{"


def list_arrays(file: BinaryIO) -> list[StoredArray]:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    header_length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    data_start = _LENGTH_BYTES + header_length
    if data_start > size or header_length > _LARGEST_HEADER:
        raise InputError(
            f"it is truncated or damaged: it has {size:,} bytes "
            f"and claims a safetensors header of {header_length:,}"
        )
    try:
        header = json.loads(file.read(header_length))
    except (ValueError, RecursionError):
        raise InputError("its safetensors header is damaged: it is not valid JSON") from None
    header.pop("__metadata__", None)
    entries = [_entry(name, fields, data_start) for name, fields in header.items()]
    for entry in entries:
        if entry.stop > size:
            raise InputError(f"it is truncated: {entry.name!r} runs past its {size:,} bytes")
    return [StoredArray(entry.name, partial(_read, file, entry)) for entry in entries]


def _entry(name: str, fields: Any, data_start: int) -> _Entry:
    match fields:
        case {
            "dtype": str(dtype),
            "shape": list(shape),
            "data_offsets": [int(start), int(stop)],
        } if 0 <= start <= stop:
            return _Entry(name, dtype, shape, data_start + start, data_start + stop)
    raise InputError(f"its safetensors header is damaged at {name!r}: {shown(fields)}")


def _read(file: BinaryIO, entry: _Entry) -> NDArray[Any]:
    if entry.dtype not in _DTYPE_NAMES:
        raise InputError(f"{entry.name!r} has dtype {shown(entry.dtype)}, which cannot be read")
    dtype = dtypes.by_name(_DTYPE_NAMES[entry.dtype]).numpy
    if byte_count(entry.name, entry.shape, dtype) != entry.stop - entry.start:
        raise InputError(
            f"its safetensors header is damaged: {entry.name!r} has {entry.stop - entry.start:,} "
            f"bytes, which is not {entry.dtype} of shape {shown(entry.shape)}"
        )
    file.seek(entry.start)
    # As integers, since the types that NumPy lacks have no byte order.
    bits = dtypes.by_name(f"uint{8 * dtype.itemsize}").numpy.newbyteorder("<")
    return read_array(entry.name, file, entry.shape, bits).view(dtype)
