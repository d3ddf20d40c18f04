"""Lists, adds and removes tuning records, for this process as well as on the disk."""

from __future__ import annotations

from collections.abc import Iterable

from anyattn._backends import dispatch
from anyattn._backends.records import store
from anyattn._backends.records.model import Likeness, TuningRecord
from anyattn._core.checks import shown
from anyattn._core.errors import InputError
from anyattn.workbench._checks import one_or_many


def tuning_records() -> tuple[TuningRecord, ...]:
    """All that are on the disk, for any back end and device."""
    return tuple(store.read().values())


def remove_tuning_records(records: TuningRecord | Iterable[TuningRecord]) -> int:
    """Removes these of `tuning_records()`, and returns how many were still there."""
    unwanted = one_or_many(records)
    if not all(isinstance(it, TuningRecord) for it in unwanted):
        raise InputError(f"records must be some of tuning_records(), got {shown(records)}")
    if not unwanted:
        return 0
    before = store.change(lambda old: {key: it for key, it in old.items() if it not in unwanted})
    dispatch.forget_plans()
    return sum(it in unwanted for it in before.values())


def current_record(calls: Likeness) -> TuningRecord | None:
    """As it is on disk now."""
    dispatch.forget_plans()
    return store.in_use(calls.backend).get(calls)


def keep(record: TuningRecord) -> None:
    store.change(lambda old: old | {record.calls: record})
    dispatch.forget_plans()
