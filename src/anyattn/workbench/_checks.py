"""Checks of the arguments that the workbench's public functions share."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable

from anyattn._core.checks import finite_number, shown, whole_number
from anyattn._core.errors import InputError
from anyattn._problem.cases import LARGEST_SIZE

Path = str | os.PathLike[str]


def one_or_many(value: object) -> list[object]:
    is_one = isinstance(value, (str, bytes, os.PathLike))
    return list(value) if isinstance(value, Iterable) and not is_one else [value]


def texts(name: str, value: object) -> list[str]:
    items = one_or_many(value)
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"{name} must be a string or several, got {shown(value)}")
    return list(map(str, items))


def positive(name: str, value: object) -> float | None:
    number = None if value is None else finite_number(name, value)
    if number is not None and number <= 0:
        raise InputError(f"{name} must be more than 0, got {shown(value)}")
    return number


def count(name: str, value: object, highest: int = LARGEST_SIZE) -> int | None:
    return None if value is None else whole_number(name, value, 1, highest)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise InputError(f"{name} must be one of {', '.join(choices)}, got {shown(value)}")


def check_target(target: object) -> None:
    if not isinstance(target, str | None):
        raise InputError(f"the target must be a name, got {shown(target)}")


def path_text(name: str, path: object) -> str:
    text = os.fspath(path) if isinstance(path, (str, os.PathLike)) else None
    if not isinstance(text, str) or "\0" in text:
        raise InputError(f"{name} must be a path, got {shown(path)}")
    return text
