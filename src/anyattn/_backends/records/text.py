"""The records' file, which is JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import NamedTuple

import msgspec

from anyattn._backends.records.model import TuningRecord

VERSION = 1
MAX_BYTES = 16 << 20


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
