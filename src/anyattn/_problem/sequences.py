"""Where a batch's sequences lie, and where their queries stand among the keys.

The checks here keep every kernel inside its arrays. What is unchecked on a device counts as absent,
so that the host sees the greatest lengths that the shapes allow.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._core.arrays import Array
from anyattn._core.checks import copied, per_batch, shown
from anyattn._core.errors import InputError
from anyattn._expr.nodes import Expression
from anyattn._problem.model import Problem
from anyattn._problem.options import MAX_OFFSET, OPTIONS, Arguments, Kind
from anyattn._problem.shapes import broadcast

Integers = NDArray[np.int64]


def is_known(integers: Any) -> bool:
    return type(integers) is np.ndarray


def rows_of(problem: Problem, inputs: Arguments) -> Integers:
    """The rows of q that belong to each batch entry, padding included."""
    return _spans(inputs.cu_seqlens_q, problem.batch, problem.queries)


def queries_of(problem: Problem, inputs: Arguments) -> Integers:
    lengths: Integers = inputs.q_lengths
    return lengths if is_known(lengths) else rows_of(problem, inputs)


def keys_of(problem: Problem, inputs: Arguments) -> Integers:
    lengths: Integers = inputs.kv_lengths
    if is_known(lengths):
        return lengths
    return _spans(inputs.cu_seqlens_k, problem.batch, problem.keys)


def offsets_of(problem: Problem, inputs: Arguments) -> Integers:
    """The position of each batch entry's first query."""
    given: Integers = inputs.q_offset
    return given if is_known(given) else keys_of(problem, inputs) - queries_of(problem, inputs)


def place_of(bounds: Integers | None, entry: int, tokens: slice) -> tuple[int, slice]:
    """Where a sequence's tokens lie in a tensor: its batch entry, and their run there."""
    if bounds is None:
        return entry, tokens
    return 0, slice(bounds[entry] + tokens.start, bounds[entry] + tokens.stop)


def _spans(bounds: Integers, batch: int, otherwise: int) -> Integers:
    return bounds[1:] - bounds[:-1] if is_known(bounds) else np.full(batch, otherwise, np.int64)


def integer_array(name: str, value: Any, axes: tuple[str, ...]) -> Integers:
    """A private copy, which cannot change after it has been checked."""
    values = copied(value)
    if values.dtype.kind not in "iu" and values.size:
        raise InputError(f"{name} must hold integers, in rows of one length; got {shown(value)}")
    if values.ndim != len(axes):
        raise InputError(f"{name} must be shaped ({', '.join(axes)}), got shape {values.shape}")
    return values.astype(np.int64, order="C", copy=False)


def offsets(name: str, value: Any) -> Integers:
    values = integer_array(name, value, ("sequences + 1",))
    if not values.size or values[0] != 0:
        raise InputError(f"{name} must start with 0, got {shown(values.tolist())}")
    falls = values[1:] < values[:-1]
    if falls.any():
        at = int(falls.argmax())
        raise InputError(
            f"{name} must never decrease, got {values[at]} and then {values[at + 1]} at entry "
            f"{at + 1}; it holds each sequence's first token, then the total"
        )
    return values


def checked_table(name: str, value: Any) -> Integers:
    """Of offsets or page numbers, which must be read before the size of the batch is known."""
    if OPTIONS[name].kind == Kind.OFFSETS:
        return offsets(name, value)
    return integer_array(name, value, ("B", "max_pages"))


def checked_per_batch(name: str, value: Any, problem: Problem) -> Integers | Array:
    if type(value) is Array:
        form = broadcast(name, value.form, "(B,)", (problem.batch,))
        return Array(form, value.address, value.owner)
    tensor = OPTIONS[name].of
    if not tensor:
        return per_batch(name, value, problem.batch, -MAX_OFFSET, MAX_OFFSET)
    pages = problem.options.block_table[1] if problem.is_paged and tensor != "q" else 1
    return per_batch(name, value, problem.batch, 0, pages * problem.forms[tensor].shape[2])


def check_places(problem: Problem, inputs: Arguments) -> None:
    """Of a ragged batch whose integers are all on the host."""
    for tensor, bounds, name, tokens in (
        ("q", inputs.cu_seqlens_q, "q_lengths", "queries"),
        ("k", inputs.cu_seqlens_k, "kv_lengths", "keys"),
    ):
        if bounds is None:
            continue
        if bounds[-1] != (total := problem.forms[tensor].shape[2]):
            raise InputError(
                f"cu_seqlens_{tensor} must end with {tensor}'s {total} tokens, got {bounds[-1]}"
            )
        if (used := getattr(inputs, name)) is not None:
            _check_within(name, used, bounds[1:] - bounds[:-1], tokens)
    if problem.is_paged:
        _check_pages(problem, inputs.block_table, inputs.kv_lengths)
    if by_row := problem.used(Kind.SCORES, Kind.INDICES):
        needed = tuple(int(it(problem, inputs).max(initial=0)) for it in (rows_of, keys_of))
        if needed[0] > problem.queries or needed[1] > problem.keys:
            raise InputError(
                f"{' and '.join(by_row)} must cover the longest sequence, (Sq, Sk) = "
                f"{needed}; got {(problem.queries, problem.keys)}"
            )


def _check_within(name: str, used: Integers, room: Integers, tokens: str) -> None:
    if (used > room).any():
        at = int((used > room).argmax())
        raise InputError(
            f"{name}[{at}] must be at most that sequence's {room[at]} {tokens}, got {used[at]}"
        )


def _check_pages(problem: Problem, table: Integers, lengths: Integers) -> None:
    pages, _, page_size, _ = problem.k.shape
    # Read as unsigned, a negative page number is a huge one.
    faults = table.view(np.uint64) >= pages
    if faults.any():
        faults &= np.arange(table.shape[1]) * page_size < lengths[:, None]
        if faults.any():
            entry, column = np.argwhere(faults)[0]
            raise InputError(
                f"block_table[{entry}, {column}] must be the number of one of the {pages} pages, "
                f"counted from 0; got {table[entry, column]}"
            )


def check_indices(problem: Problem, indices: NDArray[Any]) -> None:
    """An index past `kv_lengths` is no fault: that rule hides it, as any other may."""
    keys = problem.k.shape[2] * (problem.options.block_table[1] if problem.is_paged else 1)
    if indices.size and (indices.min() < -1 or int(indices.max()) >= keys):
        place = np.argwhere((indices < -1) | (indices.astype(np.int64) >= keys))[0].tolist()
        raise InputError(
            f"kv_indices{place or ''} must be the number of one of the {keys} keys, counted from "
            f"0, or -1 for an unused entry; got {indices[tuple(place)]}"
        )


def check_alignment(problem: Problem, inputs: Arguments) -> None:
    """Fewer `kv_lengths` than queries nearly always means that both are padded on the right.

    The default offset would then put the real queries before the first key.
    """
    is_told = inputs.q_offset is not None or inputs.q_lengths is not None
    if is_told or not is_known(inputs.kv_lengths) or type(inputs.cu_seqlens_q) is Array:
        return
    rule = _rule_on_positions(problem) if problem.queries > 1 else None
    if not rule:
        return
    keys, queries = keys_of(problem, inputs).tolist(), rows_of(problem, inputs).tolist()
    for entry, (length, rows) in enumerate(zip(keys, queries, strict=True)):
        if 0 < length < rows:
            raise InputError(
                f"kv_lengths[{entry}] is {length}, fewer than that entry's {rows} queries, so "
                f"{rule} cannot tell where they stand; pass q_lengths if the queries are padded "
                f"on the right too, or q_offset, the position of query 0 ({length - rows} lines "
                "up the last query with the last key)"
            )


def _rule_on_positions(problem: Problem) -> str | None:
    options = problem.options
    if problem.causal:
        return "causal"
    if problem.window != (None, None):
        return "window"
    if options.alibi_slopes:
        return "alibi_slopes"
    if uses_position(options.mask_mod):
        return "mask_mod"
    return "score_mod" if uses_position(options.score_mod) else None


def uses_position(expression: Expression | None) -> bool:
    nodes = expression.nodes if expression else ()
    return any(nodes[at].op == "offset" for node in nodes for at in node.arguments)
