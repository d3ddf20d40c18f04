"""CSV files as people and spreadsheets save them: rows of text and numbers under known headings."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from anyattn._core.checks import shown
from anyattn._core.errors import InputError

MOST_BYTES = 8 << 20
MOST_ROWS = 10_000
_MOST_TITLE_ROWS = 50
_LARGEST_COUNT = 10**18
_TRUTHS = dict.fromkeys(("true", "yes", "y", "t", "1", "wahr", "vrai"), True)
_TRUTHS |= dict.fromkeys(("false", "no", "n", "f", "0", "falsch", "faux", ""), False)
_TOTAL = re.compile("(grand|sub)?total|sum|average|mean|geomean")

DECIMAL_MARKS = ".,"

_LONGEST_NUMBER = 64
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_TAKEN_FOR_A_VALUE = re.compile(rf"[\W\d]|(true|false)\s*$|({_MONTH})[a-z]*\W*\d", re.IGNORECASE)
# Where the semicolon is the delimiter, a spreadsheet starts a cell after one, quoted or not.
_INNER_START = r""";(?=[ "]*[-=+@'])"""


class Headings(NamedTuple):
    columns: Mapping[str, str]
    """The column that each heading stands for, by the heading's `plain` form."""
    texts: Collection[str]
    """The columns that hold no numbers."""
    missing: Callable[[Collection[str]], str | None]
    """What a file with these columns lacks."""
    example: str
    is_wanted: Callable[[Collection[str], Collection[str]], bool] = lambda has, filled: True
    """Whether to read a row, by the file's columns and those that the row fills."""


@dataclass(frozen=True)
class Row:
    path: str
    number: int
    """As a spreadsheet counts."""
    cells: Mapping[str, str]
    labels: Mapping[str, str]
    """Each column's place and its heading as it was written."""
    decimal_marks: str

    def error(self, column: str, cause: str) -> InputError:
        return InputError(f"{self.path}, row {self.number}, column {self.labels[column]}: {cause}")

    def text(self, column: str) -> str:
        return as_given(self.cells.get(column, ""))

    def truth(self, column: str) -> bool:
        text = self.text(column)
        word = re.sub(r"^([01])[.,]0+$", r"\1", text.lower())
        if word not in _TRUTHS:
            raise self.error(column, f"{shown(text)} is neither true nor false")
        return _TRUTHS[word]

    def measure(self, column: str) -> float | None:
        """None if the cell is empty."""
        values = readings(self.text(column), self.decimal_marks)
        return self._only(column, values, "a number of 0 or more")

    def count(self, column: str) -> int | None:
        """None if the cell is empty."""
        values = readings(self.text(column), self.decimal_marks)
        whole = {it for it in values if it < _LARGEST_COUNT and it.is_integer()}
        value = self._only(column, whole, "a whole number")
        return None if value is None else int(value)

    def _only(self, column: str, values: set[float], wanted: str) -> float | None:
        text = self.text(column)
        if text and not values:
            raise self.error(column, f"{shown(text)} is not {wanted}")
        if len(values) > 1:
            meanings = " or ".join(f"{value:g}" for value in sorted(values))
            raise self.error(column, f"{shown(text)} could be {meanings}; write one of those")
        return min(values, default=None)


class Sheet(NamedTuple):
    header: Row
    rows: list[Row]
    unused: list[str]
    """The headings that stand for no column, and have something under them."""
    passed_over: list[int]
    """The rows that were not wanted."""
    totals: list[int]
    """The rows that sum up the others."""


def plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def read_sheet(path: str, headings: Headings) -> Sheet:
    text = _text_of(path)
    candidates = []
    for delimiter in ",;\t|":
        for number, cells in islice(_records(path, text, delimiter), _MOST_TITLE_ROWS + 1):
            known = {column for cell in cells if (column := headings.columns.get(plain(cell)))}
            missing = headings.missing(known)
            if len(known) > bool(missing):
                rank = (not missing, len(known), -number, len(cells))
                candidates.append((rank, delimiter, number, missing))
    if not candidates:
        raise InputError(f"{path} has no row of headings such as {headings.example}")
    # A title can hold a heading's word, so the row with the most of them wins.
    _, delimiter, number, missing = max(candidates, key=lambda it: it[0])
    if missing:
        raise InputError(f"{path}, row {number}: there is no column for {missing}")
    return _sheet(
        path, delimiter, islice(_records(path, text, delimiter), number - 1, None), headings
    )


def _text_of(path: str) -> str:
    from bs4 import UnicodeDammit

    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    if not data:
        raise InputError(f"{path} is empty")
    if len(data) > MOST_BYTES:
        raise InputError(f"{path} is larger than {MOST_BYTES >> 20} MiB")
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive; save it as CSV")
    return str(UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup)


def _records(path: str, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for number, cells in enumerate(reader, 1):
            printable = ("".join(it if it.isprintable() else " " for it in cell) for cell in cells)
            yield number, [cell.strip() for cell in printable]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None


def _sheet(
    path: str, delimiter: str, records: Iterator[tuple[int, list[str]]], headings: Headings
) -> Sheet:
    heading_number, titles = next(records)
    columns = [headings.columns.get(plain(title)) for title in titles]
    labels = [f"{place} ({title})" for place, title in enumerate(titles, 1)]
    first_labels = {column: labels[columns.index(column)] for column in columns if column}
    rows, passed_over, totals, used = [], [], [], set[int]()
    for number, cells in records:
        is_comment = cells and cells[0].startswith(("#", "```")) and not any(cells[1:])
        if not any(cells) or is_comment or list(map(plain, cells)) == list(map(plain, titles)):
            continue
        if any(cells[len(titles) :]):
            raise InputError(
                f"{path}, row {number}, column {len(titles) + 1}: the row is longer than the "
                f"headings; put a cell that holds {shown(delimiter)} in quotes"
            )
        filled = [place for place, cell in enumerate(cells) if cell]
        if _TOTAL.fullmatch(plain(cells[filled[0]])):
            totals.append(number)
            continue
        if not headings.is_wanted(first_labels, set(filter(None, (columns[it] for it in filled)))):
            passed_over.append(number)
            continue
        # Several headings may stand for one column, if no row gives it two values.
        places: dict[str, int] = {}
        for place in filled:
            column = columns[place]
            first = places.setdefault(column, place) if column else place
            if not _agree(cells[first], cells[place]):
                raise InputError(
                    f"{path}, row {number}, column {labels[place]}: it means the same as column "
                    f"{labels[first]}, and has another value; keep one"
                )
        own_labels = first_labels | {column: labels[place] for column, place in places.items()}
        rows.append((number, {it: cells[place] for it, place in places.items()}, own_labels))
        used.update(filled)
        if len(rows) > MOST_ROWS:
            raise InputError(f"{path} has more than {MOST_ROWS:,} rows")
    numbers = {row[it] for _, row, _ in rows for it in row if it not in headings.texts}
    marks = _decimal_marks(numbers, delimiter)
    return Sheet(
        Row(path, heading_number, {}, first_labels, marks),
        [Row(path, *row, marks) for row in rows],
        [titles[place] for place in sorted(used) if titles[place] and not columns[place]],
        passed_over,
        totals,
    )


def _agree(one: str, other: str) -> bool:
    return one == other or readings(one, DECIMAL_MARKS) == readings(other, DECIMAL_MARKS) != set()


def _decimal_marks(numbers: Collection[str], delimiter: str) -> str:
    """Those that the file may be using: a cell such as `0,5` settles it for `1.000`."""
    fitting = [it for it in DECIMAL_MARKS if not any(_rules_out(cell, it) for cell in numbers)]
    if len(fitting) == 1:
        return fitting[0]
    return "." if fitting and delimiter == "," else DECIMAL_MARKS


def _rules_out(cell: str, mark: str) -> bool:
    return bool(readings(cell, DECIMAL_MARKS)) and not readings(cell, mark)


def as_text(text: str) -> str:
    """With an apostrophe where a spreadsheet would see a formula, a number, a date or a truth."""
    text = re.sub(_INNER_START, ";'", text)
    return f"'{text}" if _TAKEN_FOR_A_VALUE.match(text) else text


def as_given(cell: str) -> str:
    """The reverse of `as_text`."""
    return cell.removeprefix("'").replace(";'", ";")


def readings(text: str, decimal_marks: str) -> set[float]:
    """The numbers of 0 or more that the text can mean, with any of these marks."""
    values = set()
    for mark in decimal_marks if len(text) <= _LONGEST_NUMBER else "":
        between_thousands = f"[ '_{DECIMAL_MARKS.replace(mark, '')}]"
        grouped = rf"[1-9]\d?\d?({between_thousands}\d\d\d)+([{mark}]\d*)?"
        ungrouped = rf"(\d+([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
        if re.fullmatch(rf"\+?({grouped}|{ungrouped})", text):
            values.add(float(re.sub(between_thousands, "", text).replace(mark, ".")))
    return set(filter(math.isfinite, values))
