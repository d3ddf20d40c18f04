"""Numbers and text as a spreadsheet's cells hold them."""

from __future__ import annotations

import math
import re

DECIMAL_MARKS = ".,"

_LONGEST_NUMBER = 64
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_TAKEN_FOR_A_VALUE = re.compile(rf"[\W\d]|(true|false)\s*$|({_MONTH})[a-z]*\W*\d", re.IGNORECASE)
# Where the semicolon is the delimiter, a spreadsheet starts a cell after one, quoted or not.
_INNER_START = r""";(?=[ "]*[-=+@'])"""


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
