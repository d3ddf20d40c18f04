"""Arrays in `.npy`, `.npz` and `.safetensors` files, known by content. Nothing is unpickled."""

from __future__ import annotations

import io
import json
import math
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from safetensors import SafetensorError, deserialize

from anyattn._core import dtypes
from anyattn._core.checks import shown
from anyattn._core.dtypes import BFLOAT16
from anyattn._core.errors import InputError
from anyattn._core.whole_files import whole_file

_CHUNK_BYTES = 1 << 20
_MOST_AXES = 32
# No data backs an empty array's other lengths, yet they size the work.
_LARGEST_EMPTY_ARRAY = 1 << 20

_PICKLE_ADVICE = (
    "it is a pickle, as torch.save writes, and loading one can run code; "
    "save the tensors with safetensors or numpy.savez"
)
_NPY_START = b"\x93NUMPY"
_ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")
_OTHER_STARTS = {
    b"\x80": _PICKLE_ADVICE,
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the data with `git lfs pull`",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
}

# What numpy.savez makes of bfloat16, the only 2-byte type that it has no name for.
_NAMELESS_PAIR = np.dtype("V2")
_NAMELESS_BYTE = np.dtype("V1")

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


class StoredArray(NamedTuple):
    name: str
    read: Callable[[], NDArray[Any]]
    """Gives a contiguous array in this machine's byte order."""
    is_metadata: bool = False
    """It is one of a header's free notes, most of which say nothing about the call."""


@contextmanager
def open_arrays(*paths: str) -> Iterator[list[StoredArray]]:
    """The arrays in `.npy`, `.npz` and `.safetensors` files, each readable while this is open.

    An `InputError` from here or from the body starts with the file's name, or with all of them.
    """
    with ExitStack() as files:
        arrays = []
        for path in paths:
            with naming(path):
                file: BinaryIO = files.enter_context(open(path, "rb"))
                arrays += _list_arrays(file if file.seekable() else io.BytesIO(file.read()), path)
        with naming(*paths):
            yield arrays


@contextmanager
def naming(*paths: str) -> Iterator[None]:
    """Says which files a complaint is about."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{', '.join(paths)}: cannot be read: {error.strerror or error}") from None
    except InputError as error:
        if not paths:
            raise
        raise InputError(f"{', '.join(paths)}: {error}") from None


def _list_arrays(file: BinaryIO, path: str) -> list[StoredArray]:
    start = file.read(32)
    file.seek(0)
    if not start:
        raise InputError("it is empty")
    if start.startswith(_NPY_START):
        name = Path(path).stem
        return [StoredArray(name, partial(_read_npy, name, lambda: file))]
    if start.startswith(_ZIP_STARTS):
        return _list_npz(file)
    if start[_LENGTH_BYTES:].startswith(b"{"):
        return _list_safetensors(file.read())
    for other, advice in _OTHER_STARTS.items():
        if start.startswith(other):
            raise InputError(advice)
    raise InputError("it is not an .npy, .npz or .safetensors file, or its start is damaged")


def _list_npz(file: BinaryIO) -> list[StoredArray]:
    with _as_damage("it is a truncated or damaged .npz file"):
        archive = zipfile.ZipFile(file)
    if any(name.endswith("data.pkl") for name in archive.namelist()):
        raise InputError(_PICKLE_ADVICE)
    return [
        StoredArray(
            name := member.filename[:-4], partial(_read_npy, name, partial(archive.open, member))
        )
        for member in archive.infolist()
        if member.filename.lower().endswith(".npy") and not member.filename.startswith("__MACOSX/")
    ]


def _read_npy(name: str, open_stream: Callable[[], IO[bytes]]) -> NDArray[Any]:
    with _as_damage(f"{name!r} is damaged or of an unknown type"), open_stream() as stream:
        first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About headers from Python 2, which read well.
            shape, fortran_order, dtype = read_header(stream)
        if dtype.hasobject:
            raise InputError(
                f"{name!r} holds Python objects, which are never unpickled; "
                "save it as an array of numbers"
            )
        if dtype == _NAMELESS_PAIR:
            dtype = BFLOAT16.numpy
        elif dtype == _NAMELESS_BYTE:
            raise InputError(
                f"{name!r} may be float8, but NumPy's files do not say which; use .safetensors"
            )
        elif dtype.kind not in "fiubU":
            raise InputError(f"{name!r} must hold real numbers, got dtype {dtype}")
        array = _read_array(name, stream, shape, dtype, "F" if fortran_order else "C")
        # Reaching the end is also what makes zipfile compare the checksum.
        if stream.read(1):
            raise InputError(f"{name!r} is damaged: it has more data than its shape {shape} needs")
        return array


def _check_shape(name: str, shape: Sequence[Any]) -> None:
    if (
        len(shape) > _MOST_AXES
        or not all(type(length) is int and length >= 0 for length in shape)
        or (0 in shape and math.prod(filter(None, shape)) > _LARGEST_EMPTY_ARRAY)
    ):
        raise InputError(f"the header of {name!r} has an impossible shape, {shown(shape)}")


def _read_array(
    name: str,
    stream: IO[bytes],
    shape: Sequence[int],
    dtype: np.dtype[Any],
    order: Literal["C", "F"],
) -> NDArray[Any]:
    """Grows with the bytes that really arrive, so that no header can make it allocate."""
    _check_shape(name, shape)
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


@contextmanager
def _as_damage(message: str) -> Iterator[None]:
    """zipfile, its decompressors and NumPy's header parser raise a dozen types of error."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{message} ({str(error)[:100] or type(error).__name__})") from None


def _list_safetensors(content: bytes) -> list[StoredArray]:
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
    _check_shape(name, fields["shape"])
    dtype = dtypes.by_name(_DTYPE_NAMES[fields["dtype"]]).numpy
    return np.frombuffer(fields["data"], dtype).reshape(fields["shape"])


def _literal(text: str) -> NDArray[Any]:
    """Metadata is text, which people make with `str` or `json.dumps`."""
    try:
        array = np.array(json.loads(text.lower().replace("(", "[").replace(")", "]")))
    except (ValueError, RecursionError):
        return np.array(text)
    return np.array(text) if array.dtype.hasobject else array


def write_npy(path: str, array: NDArray[Any]) -> np.dtype[Any]:
    """Returns the type written: `.npy` has no bfloat16, and float32 holds it exactly."""
    if array.dtype == BFLOAT16.numpy:
        array = array.astype(np.float32)
    with whole_file(path) as file:
        np.save(file, array, allow_pickle=False)
    return array.dtype
