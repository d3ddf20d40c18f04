"""A user's list of problems."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from anyattn._core.dtypes import FLOAT32
from anyattn._core.errors import InputError
from anyattn._problem.cases import LARGEST_SIZE, Case, dtype_named, parse_problem, problem_name
from anyattn.workbench._bench.files.results import COLUMNS as RESULT_COLUMNS
from anyattn.workbench._bench.files.sheets import Headings, Row, plain, read_sheet
from anyattn.workbench._checks import Path, path_text

_SPELLINGS = {
    "name": "name problem problem_name case",
    "tag": "tag",
    "B": "B",
    "N": "N",
    "K1": "K1",
    "batch": "batch batch_size bs",
    "heads": "heads H Hq num_heads n_heads q_heads num_attention_heads",
    "kv_heads": "kv_heads Hkv num_kv_heads n_kv_heads num_key_value_heads",
    "tokens": "S tokens length seq seq_len sequence_length",
    "queries": "M queries Sq q_len seq_q seq_len_q",
    "keys": "K2 keys Sk Skv k_len kv_len seq_k seq_kv seq_len_k seq_len_kv",
    "head_size": "D head_size head_dim d_head",
    "value_size": "Dv value_size v_head_dim head_dim_v",
    "dtype": "dtype type data_type precision",
    "causal": "causal is_causal",
    "options": "options",
}
_SIZES = {"K1", "head_size"}, {"tokens", "queries"}
_IN_A_NAME = _SPELLINGS.keys() - {"name", "tag", "heads", "kv_heads", "causal", "options", "dtype"}


def _has_sizes(columns: Collection[str]) -> bool:
    return all(choices.intersection(columns) for choices in _SIZES)


_HEADINGS = Headings(
    {plain(word): column for column, words in _SPELLINGS.items() for word in words.split()},
    texts=("name", "tag"),
    suffice=lambda columns: "name" in columns or _has_sizes(columns),
    example="B,M,N,K1,K2,dtype, or batch,heads,queries,keys,head_size,dtype, or name",
)


def read_problems(
    path: Path, heads: int | None = None, kv_heads: int | None = None, causal: bool = False
) -> tuple[list[Case], list[str]]:
    """The cases, and the headings that were not used.

    The options are for a file that has no such column.
    """
    sheet = read_sheet(path_text("problems_file", path), _HEADINGS)
    options = {"heads": heads, "kv_heads": kv_heads, "causal": causal}
    _check_headings(sheet.header, [name for name, value in options.items() if value])
    if not sheet.rows:
        raise InputError(f"{sheet.header.path} has no problems under its headings")
    results = {plain(column) for column in RESULT_COLUMNS}
    unused = [title for title in sheet.unused if plain(title) not in results]
    return [_case(row, heads, kv_heads, causal) for row in sheet.rows], unused


def _check_headings(header: Row, given: Collection[str]) -> None:
    has = header.labels.keys()
    for column in sorted(has & given):
        raise header.error(column, f"--{column.replace('_', '-')} is given too; keep one")
    if "N" in has and "K1" not in has:
        raise header.error("N", "without K1 it could be a length or V's head size; rename it")
    if {"B", "K1", "heads"} <= has and "batch" not in has:
        raise header.error("B", "it could be the batch, or that times the heads; add `batch`")
    for one, other in (("K1", "head_size"), ("N", "value_size")):
        if {one, other} <= has:
            raise header.error(other, f"it means the same as column {header.labels[one]}")
    if {"tokens", "queries", "keys"} <= has:
        raise header.error("tokens", "the queries and the keys both have columns of their own")
    if not _has_sizes(has):
        for column in sorted(has & _IN_A_NAME):
            raise header.error(column, "sizes need a column each for the queries and the head size")


def _case(row: Row, heads: int | None, kv_heads: int | None, causal: bool) -> Case:
    if row.text("options"):
        raise row.error("options", "only the suite that this case came from can set these")
    name, causal = row.text("name"), causal or row.truth("causal")
    if _has_sizes(row.labels) and (not name or any(map(row.text, _IN_A_NAME))):
        case = _from_sizes(row, heads)
    else:
        try:
            case = parse_problem(name)
        except InputError as error:
            raise row.error("name", str(error)) from None
        case = _grouped(row, "heads", case, heads)
    if row.text("dtype"):
        try:
            case = replace(case, dtype=dtype_named(row.text("dtype")))
        except InputError as error:
            raise row.error("dtype", str(error)) from None
    kv_heads = _size(row, "kv_heads") or kv_heads or case.heads
    if case.heads % kv_heads:
        raise _misfit(row, "kv_heads", f"{kv_heads} key/value heads must divide {case.heads} heads")
    case = replace(case, kv_heads=kv_heads, causal=causal)
    if (named := _named(name)) and problem_name(named) != problem_name(case):
        raise row.error("name", f"the other columns describe {problem_name(case)}; mend one")
    return replace(case, group=row.text("tag") or "problems", name=name or problem_name(case))


def _from_sizes(row: Row, heads: int | None) -> Case:
    """An empty cell is an error unless the column is one that follows another by default."""
    queries, head_size = _needed(row, "queries", "tokens"), _needed(row, "K1", "head_size")
    keys = _needed(row, "keys", "tokens") or queries
    value_size = _size(row, "N") or _size(row, "value_size") or head_size
    named = _named(row.text("name"))
    if "dtype" in row.labels and not row.text("dtype") and not named:
        raise row.error("dtype", "it is empty")
    first = _needed(row, "batch", "B") or 1
    dtype = named.dtype if named else FLOAT32
    case = Case("", "", 1, first, first, queries, keys, head_size, value_size, dtype)
    if "batch" not in row.labels and "heads" not in row.labels:
        return _grouped(row, "B", case, heads)
    heads = _needed(row, "heads") or heads or 1
    if "batch" in row.labels and _size(row, "B") not in (None, first * heads):
        raise row.error("B", f"it must be the batch times the heads, {first * heads}")
    return replace(case, batch=first, heads=heads)


def _grouped(row: Row, column: str, case: Case, heads: int | None) -> Case:
    """Splits the first size of a problem name into a batch and heads."""
    heads = _size(row, "heads") or heads or case.heads
    if case.heads % heads:
        raise _misfit(row, column, f"{heads} heads must divide the first size, {case.heads}")
    return replace(case, batch=case.heads // heads, heads=heads)


def _named(name: str) -> Case | None:
    with suppress(InputError):
        return parse_problem(name)
    return None


def _size(row: Row, column: str) -> int | None:
    size = row.count(column)
    if size is not None and not 1 <= size <= LARGEST_SIZE:
        raise row.error(column, f"a size must be from 1 to {LARGEST_SIZE:,}, got {size}")
    return size


def _needed(row: Row, *columns: str) -> int:
    """The size in the first of these columns that the file has; 0 if it has none of them."""
    for column in columns:
        if column in row.labels:
            if size := _size(row, column):
                return size
            raise row.error(column, "it is empty")
    return 0


def _misfit(row: Row, column: str, cause: str) -> InputError:
    """The cause may lie in a flag, which has no column."""
    if column in row.labels:
        return row.error(column, cause)
    return InputError(f"{row.path}, row {row.number}: {cause}")
