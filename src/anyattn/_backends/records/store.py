"""Keeps the records in one JSON file. Readers need no lock, as it is only ever replaced whole."""

from __future__ import annotations

import json
import os
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from anyattn._backends.records.model import Likeness, TuningRecord
from anyattn._core.errors import InputError
from anyattn._core.whole_files import check_writable_folder, whole_file
from anyattn._jit import cache

Records = dict[Likeness, TuningRecord]

VERSION = 1
MAX_BYTES = 16 << 20
_WAIT_SECONDS = 30
_NEWER = "is in the format of a newer anyattn"


class Contents(NamedTuple):
    records: list[TuningRecord]
    """Those that could be read."""
    damage: str | None = None
    is_newer: bool = False


def encode(records: Iterable[TuningRecord]) -> bytes:
    document = {"version": VERSION, "records": [asdict(record) for record in records]}
    return (json.dumps(document, indent=2) + "\n").encode()


def decode(data: bytes) -> Contents:
    """Takes any bytes."""
    if len(data) > MAX_BYTES:
        return Contents([], f"it has more than {MAX_BYTES >> 20} MiB")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return Contents([], "it is not JSON")
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        return Contents([], "it has no version")
    if version > VERSION:
        return Contents([], is_newer=True)
    if not isinstance(document.get("records"), list):
        return Contents([], "it has no list of records")
    records, damage = [], None
    for number, entry in enumerate(document["records"], 1):
        try:
            records.append(msgspec.convert(entry, TuningRecord))
        except (msgspec.ValidationError, UnicodeError) as error:
            damage = damage or f"record {number}: {error}"
    return Contents(records, damage)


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
