"""Finds the arrays in files, by their content and not their names. Nothing is ever unpickled."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from anyattn._cli.files import npz, safetensors
from anyattn._cli.files.stored import StoredArray
from anyattn._core.errors import InputError

_NPY_START = b"\x93NUMPY"
_ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")
_OTHER_STARTS = {
    b"\x80": npz.PICKLE_ADVICE,
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the data with `git lfs pull`",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
}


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
        return [StoredArray(name, partial(npz.read_npy, name, lambda: file))]
    if start.startswith(_ZIP_STARTS):
        return npz.list_arrays(file)
    if safetensors.recognises(start):
        return safetensors.list_arrays(file.read())
    for other, advice in _OTHER_STARTS.items():
        if start.startswith(other):
            raise InputError(advice)
    raise InputError("it is not an .npy, .npz or .safetensors file, or its start is damaged")
