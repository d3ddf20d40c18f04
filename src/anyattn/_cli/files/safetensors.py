"""`.safetensors`, through the format's own library."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, deserialize

from anyattn._cli.files.stored import StoredArray, check_shape
from anyattn._core import dtypes
from anyattn._core.checks import shown
from anyattn._core.errors import InputError

_LENGTH_BYTES = 8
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


def recognises(start: bytes) -> bool:
    return start[_LENGTH_BYTES : _LENGTH_BYTES + 1] == b"{"


def list_arrays(content: bytes) -> list[StoredArray]:
    # `safe_open` would read less, but gives no float8 without PyTorch. This gives no metadata.
    try:
        tensors = dict(deserialize(content))  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise InputError(
            f"it is a truncated or damaged .safetensors file ({str(error)[:150]})"
        ) from None
    header_end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    metadata = json.loads(content[_LENGTH_BYTES:header_end]).get("__metadata__") or {}
    return [
        StoredArray(name, partial(_tensor, name, tensors[name])) for name in sorted(tensors)
    ] + [
        StoredArray(name, partial(_literal, text), is_metadata=True)
        for name, text in metadata.items()
    ]


def _tensor(name: str, fields: dict[str, Any]) -> NDArray[Any]:
    if fields["dtype"] not in _DTYPE_NAMES:
        raise InputError(f"{name!r} has dtype {shown(fields['dtype'])}, which cannot be read")
    check_shape(name, fields["shape"])
    dtype = dtypes.by_name(_DTYPE_NAMES[fields["dtype"]]).numpy
    return np.frombuffer(fields["data"], dtype).reshape(fields["shape"])


def _literal(text: str) -> NDArray[Any]:
    """Metadata is text, which people make with `str` or `json.dumps`."""
    try:
        array = np.array(json.loads(text.lower().replace("(", "[").replace(")", "]")))
    except (ValueError, RecursionError):
        return np.array(text)
    return np.array(text) if array.dtype.hasobject else array
