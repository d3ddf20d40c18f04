"""Keeps the records in one file. Readers need no lock, since it is only ever replaced whole."""

from __future__ import annotations

import os
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from anyattn._backends.records.model import Likeness, TuningRecord
from anyattn._backends.records.text import MAX_BYTES, Contents, decode, encode
from anyattn._core.errors import InputError
from anyattn._core.whole_files import check_writable_folder, whole_file
from anyattn._jit import cache

Records = dict[Likeness, TuningRecord]

_WAIT_SECONDS = 30
_NEWER = "is in the format of a newer anyattn"


def path() -> Path:
    """Beside the kernels' folder, so that pruning or deleting that leaves the records."""
    return cache.folder().parent / "tuning" / "records.json"


def in_use(backend: str) -> Records:
    """Read once, so that another process's tuning cannot change the bits in the middle of a run."""
    return _snapshot(os.environ.get("ANYATTN_CACHE_DIR"), backend)


@lru_cache(maxsize=8)
def _snapshot(folder: str | None, backend: str) -> Records:
    return {calls: record for calls, record in read().items() if calls.backend == backend}


def forget() -> None:
    _snapshot.cache_clear()


def read() -> Records:
    """No fault of the file may fail a call, so each is a warning."""
    try:
        file = path()
    except OSError:
        return {}
    contents = Contents([])
    try:
        contents = _contents(file)
        if contents.damage:
            with _locked(file, seconds=1):
                contents = _mended(file)
    except (OSError, InputError) as error:
        damage = f"is damaged ({contents.damage}) and stays" if contents.damage else "is not used"
        _warn(f"{file} {damage}: {getattr(error, 'strerror', None) or error}")
    if contents.is_newer:
        _warn(f"{file} {_NEWER}, so its tuning records are not used")
    return _by_calls(contents)


def check_writable() -> None:
    """Raises now, before a search, what `change` would raise after it."""
    with _as_input_error():
        check_writable_folder(path().parent)
        _refuse_newer(_contents(path()))


def change(edit: Callable[[Records], Records]) -> Records:
    """Returns the records as they were."""
    with _as_input_error(), _locked(path(), _WAIT_SECONDS):
        contents = _mended(path())
        _refuse_newer(contents)
        _write(path(), encode(edit(_by_calls(contents)).values()))
    return _by_calls(contents)


def _by_calls(contents: Contents) -> Records:
    return {record.calls: record for record in contents.records}


def _contents(file: Path) -> Contents:
    if not os.path.exists(file):
        return Contents([])
    if not file.is_file():  # Opening a named pipe would wait for a writer.
        raise OSError(f"{file.name} is not a regular file")
    with file.open("rb") as stream:
        return decode(stream.read(MAX_BYTES + 1))


def _mended(file: Path) -> Contents:
    """Under the lock: sets a damaged file aside, and keeps in use those records that are whole."""
    contents = _contents(file)
    if contents.damage:
        aside = file.with_name(f"damaged-{uuid.uuid4().hex[:8]}.json")
        os.replace(file, aside)
        if contents.records:
            _write(file, encode(contents.records))
        _warn(
            f"the tuning records' file was damaged ({contents.damage}) and is set aside as "
            f"{aside}; records still in use: {len(contents.records)}"
        )
    return contents


def _write(file: Path, data: bytes) -> None:
    if len(data) > MAX_BYTES:
        raise InputError(f"{file} is full; remove some tuning records")
    with whole_file(str(file)) as stream:
        stream.write(data)


def _refuse_newer(contents: Contents) -> None:
    if contents.is_newer:
        raise InputError(
            f"{path()} {_NEWER} and is left as it is; upgrade, or set another ANYATTN_CACHE_DIR"
        )


@contextmanager
def _locked(file: Path, seconds: float) -> Iterator[None]:
    """The system frees the lock of a process that is killed."""
    from filelock import FileLock

    file.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    file.parent.mkdir(exist_ok=True)
    with FileLock(file.with_suffix(".lock"), timeout=seconds):
        for unfinished in file.parent.glob(".anyattn-*.part"):  # What a killed writer left.
            unfinished.unlink()
        yield


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot change the tuning records: {error}") from None


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
