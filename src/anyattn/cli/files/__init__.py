"""Finds the arrays in a file, by its content and not its name. Nothing is ever unpickled."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from anyattn.cli.files import npz, safetensors
from anyattn.cli.files.stored import StoredArray
from anyattn.errors import InputError

_ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")
_OTHER_STARTS = {
    b"\x93NUMPY": "it holds one array; save all three with numpy.savez(file, q=q, k=k, v=v)",
    b"\x80": npz.PICKLE_ADVICE,
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the data with `git lfs pull`",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
}


@contextmanager
def open_arrays(path: str) -> Iterator[list[StoredArray]]:
    """The arrays in an `.npz` or `.safetensors` file, each readable while this is open."""
    try:
        with open(path, "rb") as file:
            yield _list_arrays(file if file.seekable() else io.BytesIO(file.read()))
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}") from None


def _list_arrays(file: BinaryIO) -> list[StoredArray]:
    start = file.read(32)
    if not start:
        raise InputError("it is empty")
    if start.startswith(_ZIP_STARTS):
        return npz.list_arrays(file)
    if safetensors.recognises(start):
        return safetensors.list_arrays(file)
    for other, advice in _OTHER_STARTS.items():
        if start.startswith(other):
            raise InputError(advice)
    raise InputError("it is not an .npz or .safetensors file, or its start is damaged")
