"""The records' file, which is JSON."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, fields
from typing import Any, NamedTuple

from anyattn._backends.protocol import Tiles
from anyattn._backends.records.model import Likeness, TuningRecord

VERSION = 1
MAX_BYTES = 16 << 20


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value.isprintable()


# By the annotations of the records' fields.
_IS_VALID: dict[str, Callable[[Any], bool]] = {
    "str": _is_text,
    "bool": lambda it: type(it) is bool,
    "int": lambda it: type(it) is int and 0 < it < 2**63,
    "int | None": lambda it: it is None or type(it) is int,
    "float": lambda it: type(it) in (int, float) and 0 <= it < 1e9,
    "tuple[str, ...]": lambda it: type(it) is list and all(map(_is_text, it)),
}
_PARTS = {"Likeness": Likeness, "Tiles": Tiles}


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
            records.append(_build(TuningRecord, entry))
        except ValueError as error:
            damage = damage or f"record {number}: {error}"
    return Contents(records, damage)


def _build(kind: Any, entry: object) -> Any:
    values = {}
    for field in fields(kind):
        if not isinstance(entry, dict) or field.name not in entry:
            raise ValueError(f"{field.name} is missing")
        value, annotation = entry[field.name], str(field.type)
        if annotation in _PARTS:
            value = _build(_PARTS[annotation], value)
        elif not _IS_VALID[annotation](value):
            raise ValueError(f"{field.name} is not valid")
        values[field.name] = tuple(value) if isinstance(value, list) else value
    return kind(**values)
