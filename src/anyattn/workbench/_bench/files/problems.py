"""A user's list of problems, which may be another tool's file of results."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from anyattn._core.checks import Window, shown
from anyattn._core.dtypes import FLOAT32, DType
from anyattn._core.errors import InputError
from anyattn._problem.cases import LARGEST_SIZE, Case, dtype_named, parse_problem, problem_name
from anyattn.workbench._bench.files.results import COLUMNS as RESULT_COLUMNS
from anyattn.workbench._bench.files.sheets import Headings, Row, Sheet, plain, read_sheet
from anyattn.workbench._checks import Path, path_text

_SPELLINGS = {
    "name": "name problem problem_name case",
    "tag": "tag case_tag",
    "routine": "routine",
    "B": "B",
    "N": "N",
    "K1": "K1",
    "batch": "batch batch_size bs",
    "heads": "heads H Hq num_heads n_heads nhead q_heads num_attention_heads num_q_heads "
    "num_qo_heads num_query_heads num_heads_q nhead_q nheads_q",
    "kv_heads": "kv_heads Hkv Hk num_kv_heads n_kv_heads num_key_value_heads heads_kv "
    "num_heads_k num_heads_kv nhead_k nhead_kv nheads_k nheads_kv",
    "tokens": "S tokens length seq seq_len sequence_length N_CTX",
    "queries": "M queries Sq q_len seq_q seq_len_q q_seqlen q_tokens s_qo N_CTX_Q N_Q",
    "keys": "K2 keys Sk Skv k_len kv_len seq_k seq_kv seq_len_k seq_len_kv kv_seqlen N_CTX_K N_KV",
    "head_size": "D head_size head_dim d_head head_dim_qk hdim hdim_q D_Q",
    "value_size": "Dv value_size v_head_dim head_dim_v head_dim_vo hdim_v D_KV",
    "latent_size": "head_dim_ckv",
    "rotary_size": "head_dim_kpe",
    "dtype": "dtype type data_type precision q_dtype",
    "kv_dtype": "kv_dtype kv_cache_dtype",
    "causal": "causal is_causal",
    "mask": "mask attn_mask mask_type",
    "sliding_window": "sliding_window sliding_window_size",
    "window_left": "window_left window_size_left",
    "window_right": "window_right window_size_right",
    "options": "options",
    # A row that sets one of these is another computation than ours, and is left out.
    "window": "window window_size",
    "bias": "bias has_bias attn_bias bias_type",
    "alibi": "alibi use_alibi",
    "softcap": "softcap logits_soft_cap",
    "sinks": "sinks sink has_sink",
    "dropout": "dropout dropout_p p_drop",
    "pass": "profile_pass direction",
    # These leave the result as it is, or shorten the sequences. The row runs, with a note.
    "page_size": "page_size",
    "ragged": "random_actual_seq_len varlen",
    "shared_kv": "shared_kv",
    "layout": "layout",
}
_COLUMNS = {plain(word): column for column, words in _SPELLINGS.items() for word in words.split()}
_NOT_COMPUTED = ("window", "bias", "alibi", "softcap", "sinks", "dropout", "pass")
_NOT_REPRODUCED = ("page_size", "ragged", "shared_kv", "layout")
_UNSET = re.compile(
    r"|(0|-1)([.,]0*)?|f(alse|alsch|aux)?|no?|none|null|nan|n/a|-|no.?(mask|bias)|fwd|forward|bhsd",
    re.IGNORECASE,
)
_CAUSAL_MASKS = {"causal": False, "bottomright": False, "topleft": True}
"""Whether each counts from the first key. Ours counts from the last."""
_SIZES = {"queries": {"tokens", "queries"}, "head_size": {"K1", "head_size", "latent_size"}}
_IN_A_NAME = {"B", "N", "batch", "keys", "value_size", *_SIZES["queries"], *_SIZES["head_size"]}
_MOST_ROWS_SHOWN = 8


def read_problems(
    path: Path,
    heads: int | None = None,
    kv_heads: int | None = None,
    causal: bool = False,
    *,
    columns: Mapping[str, str] | None = None,
    dtype: DType | None = None,
) -> tuple[list[Case], list[str]]:
    """The cases, and a note on each thing in the file that was not used.

    `columns` and the options supply a column or override it, and an empty value takes it away.
    `dtype` stands in where the file's own cannot be used.
    """
    given = _given_columns(columns or {})
    options = {"kv_heads": kv_heads, "causal": causal}
    given |= {name: str(value) for name, value in options.items() if value}
    headings = Headings(
        _COLUMNS,
        texts=("name", "tag", "routine"),
        missing=lambda has: _missing([*has, *filter(given.get, given)]),
        example="B,M,N,K1,K2,dtype, or batch,heads,queries,keys,head_size,dtype, or name",
        is_wanted=_is_attention,
    )
    sheet = read_sheet(path_text("problems_file", path), headings)
    if not sheet.rows:
        raise InputError(f"{sheet.header.path} has no problems under its headings")
    if heads and "heads" in sheet.header.labels:
        given["heads"], heads = str(heads), None
    if "causal" in given and "mask" in sheet.header.labels:
        given.setdefault("mask", "")
    rows = _overridden(sheet, given)
    _check_headings(replace(sheet.header, labels=rows[0].labels), sheet.header.labels)
    checks_name = not given.keys() & {*_IN_A_NAME, "heads", "dtype"}
    cases: dict[Case, None] = {}
    passed_over = {"they are of other routines": sheet.passed_over, "they are totals": sheet.totals}
    for row in rows:
        case = _case(row, heads, dtype, checks_name)
        reason = _why_not_computed(row, case, dtype)
        if not reason and case in cases:
            reason = "they repeat an earlier problem"
        if reason:
            passed_over.setdefault(reason, []).append(row.number)
        else:
            cases[case] = None
    notes = [f"Rows left out, as {why}: {_listed(it)}" for why, it in passed_over.items() if it]
    if not cases:
        raise InputError(f"{sheet.header.path} has no problem that can run. {'. '.join(notes)}")
    return list(cases), notes + _notes_on_columns(sheet, rows, given)


def _given_columns(columns: Mapping[str, str]) -> dict[str, str]:
    given = {}
    for heading, value in columns.items():
        if plain(heading) not in _COLUMNS:
            raise InputError(
                f"--set knows no column {shown(heading)}; give one such as batch, heads, "
                "kv_heads, queries, keys, head_size, value_size, dtype or causal"
            )
        given[_COLUMNS[plain(heading)]] = value.strip()
    if tokens := given.get("tokens"):
        given = {"queries": tokens, "keys": tokens} | given | {"tokens": ""}
    return given


def _missing(has: Collection[str]) -> str | None:
    for column, choices in _SIZES.items():
        if "name" not in has and not choices.intersection(has):
            return f"{column}; add one, or pass --set {column}=N"
    return None


def _has_sizes(has: Collection[str]) -> bool:
    return all(choices.intersection(has) for choices in _SIZES.values())


def _is_attention(has: Collection[str], filled: Collection[str]) -> bool:
    """In a file of several routines, only attention has keys, or else both of the needed sizes."""
    if "routine" not in has:
        return True
    return "keys" in filled if "keys" in has else "name" in filled or _has_sizes(filled)


def _overridden(sheet: Sheet, given: Mapping[str, str]) -> list[Row]:
    has, given = sheet.header.labels, dict(given)
    for ours, theirs in (("head_size", "K1"), ("value_size", "N")):
        if ours in given and {"K1", theirs} <= has.keys():
            given[theirs] = given.pop(ours)
    if "batch" in has and given.keys() & {"batch", "heads"}:
        given.setdefault("B", "")
    absent = {column for column, value in given.items() if not value}
    if "routine" in has:  # The other routines' columns may have a heading of ours, such as `n`.
        absent |= {it for it in has if it not in given and not any(r.text(it) for r in sheet.rows)}
    rows = []
    for row in sheet.rows:
        labels = {**row.labels, **{column: f"{column} of the flags" for column in given}}
        labels = {column: label for column, label in labels.items() if column not in absent}
        rows.append(replace(row, cells={**row.cells, **given}, labels=labels))
    return rows


def _check_headings(header: Row, own: Collection[str]) -> None:
    """`own` are the columns that no flag supplied."""
    has = header.labels.keys()
    if "N" in has and "K1" not in has:
        raise header.error("N", "without K1 it could be a length or V's head size; rename it")
    if {"B", "K1", "heads"} <= has and "batch" not in has:
        raise header.error("B", "it could be the batch, or that times the heads; add `batch`")
    for one, other in (("K1", "head_size"), ("N", "value_size")):
        if {one, other} <= has:
            raise header.error(other, f"it means the same as column {header.labels[one]}")
    if {"tokens", "queries", "keys"} <= has & own:
        raise header.error("tokens", "the queries and the keys both have columns of their own")
    if not _has_sizes(has):
        lacking = _missing(has - {"name"})
        for column in sorted(has & _IN_A_NAME):
            raise header.error(column, f"sizes need a column for {lacking}")
        if "name" not in has:
            raise InputError(f"{header.path} has no column for {lacking}")


def _why_not_computed(row: Row, case: Case, dtype: DType | None) -> str | None:
    def because(column: str, cause: str, remedy: str | None = None) -> str:
        cell = f"column {row.labels[column]} is {shown(row.text(column))}"
        return f"{cell}, {cause} ({remedy or f'--set {column}= runs them without it'})"

    for column in _NOT_COMPUTED:
        if _is_set(row, column):
            return because(column, "which a file of problems cannot ask for")
    if _is_set(row, "mask"):
        from_first_key = _CAUSAL_MASKS.get(plain(row.text("mask")))
        if from_first_key is None:
            return because("mask", "which is no causal mask that we know")
        if from_first_key and case.queries != case.keys:
            return because("mask", "and the lengths differ", "--causal aligns it to the last key")
    if _is_set(row, "sliding_window") and not case.causal:
        return because("sliding_window", "and nothing says that they are causal", "pass --causal")
    if not dtype and row.text("kv_dtype").lower() not in ("", "auto"):
        with suppress(InputError):
            if dtype_named(row.text("kv_dtype")) == case.dtype:
                return None
        return because("kv_dtype", "and q has another type", "--dtype gives them one")
    return None


def _notes_on_columns(sheet: Sheet, rows: Sequence[Row], given: Collection[str]) -> list[str]:
    labels, is_of_results = sheet.header.labels, "ok" in map(plain, sheet.unused)
    results = {plain(column) for column in RESULT_COLUMNS if is_of_results}
    notes = {
        "Flags override these columns": [labels[it] for it in labels if it in given],
        "Problems run dense, contiguous and at full length, in spite of these columns": [
            labels.get(it, it) for it in _NOT_REPRODUCED if any(_is_set(row, it) for row in rows)
        ],
        "Columns not used": [title for title in sheet.unused if plain(title) not in results],
    }
    return [f"{text}: {', '.join(columns)}" for text, columns in notes.items() if columns]


def _listed(numbers: Sequence[int]) -> str:
    more = len(numbers) - _MOST_ROWS_SHOWN
    shown_rows = ", ".join(map(str, numbers[:_MOST_ROWS_SHOWN]))
    return f"{shown_rows}{f' and {more:,} more' * (more > 0)}"


def _case(row: Row, heads: int | None, dtype: DType | None, checks_name: bool) -> Case:
    if row.text("options"):
        raise row.error("options", "only the suite that this case came from can set these")
    name, own_dtype = row.text("name"), _dtype(row, dtype)
    stand_in = own_dtype or dtype
    named = _named(name, stand_in)
    if _has_sizes(row.labels) and (not name or any(map(row.text, _IN_A_NAME))):
        if "dtype" in row.labels and not (stand_in or named):
            raise row.error("dtype", "it is empty")
        case = _from_sizes(row, heads, own_dtype or (named.dtype if named else dtype or FLOAT32))
        kv_heads = 1 if row.text("latent_size") else None
    else:
        try:
            case = parse_problem(name, dtype=stand_in)
        except InputError as error:
            raise row.error("name", str(error)) from None
        kv_heads = case.kv_heads if case.kv_heads != case.heads else None
        case = replace(_grouped(row, "heads", case, heads), dtype=own_dtype or case.dtype)
    kv_heads = _size(row, "kv_heads") or kv_heads or case.heads
    if case.heads % kv_heads:
        raise _misfit(row, "kv_heads", f"{kv_heads} key/value heads must divide {case.heads} heads")
    causal = row.truth("causal") or plain(row.text("mask")) in _CAUSAL_MASKS
    case = replace(case, kv_heads=kv_heads, causal=causal, window=_window(row))
    differs = named and problem_name(named) != problem_name(case)
    if differs and checks_name:
        raise row.error("name", f"the other columns describe {problem_name(case)}; mend one")
    name = problem_name(case) if differs or not name else named.name if named else name
    return replace(case, group=row.text("tag") or "problems", name=name)


def _dtype(row: Row, stand_in: DType | None) -> DType | None:
    """None if the cell is empty, or if it is no use and another type stands in."""
    try:
        return dtype_named(row.text("dtype")) if row.text("dtype") else None
    except InputError as error:
        if stand_in:
            return None
        raise row.error("dtype", f"{error}, or pass --dtype") from None


def _from_sizes(row: Row, heads: int | None, dtype: DType) -> Case:
    """An empty cell is an error unless the column is one that follows another by default."""
    queries = _needed(row, "queries", "tokens")
    keys = _needed(row, "keys", "tokens") or queries
    if latent := _size(row, "latent_size"):  # MLA's values are the keys less their rotary part.
        head_size, value_size = latent + (_size(row, "rotary_size") or 0), latent
    else:
        head_size = _needed(row, "K1", "head_size", "latent_size")
        value_size = _size(row, "N") or _size(row, "value_size") or head_size
    first = _needed(row, "batch", "B") or 1
    case = Case("", "", 1, first, first, queries, keys, head_size, value_size, dtype)
    if "batch" not in row.labels and "heads" not in row.labels:
        return _grouped(row, "B", case, heads)
    heads = _needed(row, "heads") or heads or 1
    if "batch" in row.labels and _size(row, "B") not in (None, first * heads):
        raise row.error("B", f"it must be the batch times the heads, {first * heads}")
    return replace(case, batch=first, heads=heads)


def _grouped(row: Row, column: str, case: Case, heads: int | None) -> Case:
    """Splits the first size of a problem name into a batch and heads."""
    heads, total = _size(row, "heads") or heads or case.heads, case.batch * case.heads
    if total % heads:
        raise _misfit(row, column, f"{heads} heads must divide the first size, {total}")
    return replace(case, batch=total // heads, heads=heads)


def _window(row: Row) -> Window | None:
    """A sliding window counts the query's own key, and the two sides do not."""
    if _is_set(row, "sliding_window"):
        if _is_set(row, "window_left"):
            raise row.error("window_left", f"column {row.labels['sliding_window']} is set too")
        return _needed(row, "sliding_window") - 1, 0
    left, right = (
        row.count(side) if _is_set(row, side) or row.text(side).startswith("0") else None
        for side in ("window_left", "window_right")
    )
    return None if left is None and right is None else (left, right)


def _is_set(row: Row, column: str) -> bool:
    return not _UNSET.fullmatch(row.text(column))


def _named(name: str, dtype: DType | None) -> Case | None:
    with suppress(InputError):
        return parse_problem(name, dtype=dtype)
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
