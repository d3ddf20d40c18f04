"""Labelled rows, in the columns that an `Explanation` prints in."""

from __future__ import annotations

from collections.abc import Mapping


def print_rows(rows: Mapping[str, str]) -> None:
    for label, value in rows.items():
        print(f"{label:<15} {value}")
