"""NumPy's `.npy`, and `.npz`: a zip archive of such files."""

from __future__ import annotations

import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from anyattn._cli.files.stored import StoredArray, read_array
from anyattn._core.dtypes import BFLOAT16
from anyattn._core.errors import InputError

PICKLE_ADVICE = (
    "it is a pickle, as torch.save writes, and loading one can run code; "
    "save the tensors with safetensors or numpy.savez"
)

# What numpy.savez makes of bfloat16, the only 2-byte type that it has no name for.
_NAMELESS_PAIR = np.dtype("V2")
_NAMELESS_BYTE = np.dtype("V1")


def list_arrays(file: BinaryIO) -> list[StoredArray]:
    with _as_damage("it is a truncated or damaged .npz file"):
        archive = zipfile.ZipFile(file)
    if any(name.endswith("data.pkl") for name in archive.namelist()):
        raise InputError(PICKLE_ADVICE)
    return [
        StoredArray(
            name := member.filename[:-4], partial(read_npy, name, partial(archive.open, member))
        )
        for member in archive.infolist()
        if member.filename.lower().endswith(".npy") and not member.filename.startswith("__MACOSX/")
    ]


def read_npy(name: str, open_stream: Callable[[], IO[bytes]]) -> NDArray[Any]:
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
        array = read_array(name, stream, shape, dtype, "F" if fortran_order else "C")
        # Reaching the end is also what makes zipfile compare the checksum.
        if stream.read(1):
            raise InputError(f"{name!r} is damaged: it has more data than its shape {shape} needs")
        return array


@contextmanager
def _as_damage(message: str) -> Iterator[None]:
    """zipfile, its decompressors and NumPy's header parser raise a dozen types of error."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{message} ({str(error)[:100] or type(error).__name__})") from None
