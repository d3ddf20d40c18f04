"""Which rows of q are in use, and where they stand among the keys."""

from __future__ import annotations

import numpy as np

from anyattn._core.errors import InputError
from anyattn._expr.nodes import Expression
from anyattn._problem.model import Inputs, Problem
from anyattn._problem.sequences import Integers


def rows_of(problem: Problem, inputs: Inputs) -> Integers:
    """The rows of q that belong to each batch entry, padding included."""
    if inputs.sequences:
        return inputs.sequences.q_rows
    return np.full(problem.batch, problem.queries, np.int64)


def queries_of(problem: Problem, inputs: Inputs) -> Integers:
    return rows_of(problem, inputs) if inputs.q_lengths is None else inputs.q_lengths


def keys_of(problem: Problem, inputs: Inputs) -> Integers:
    if inputs.kv_lengths is None:
        return np.full(problem.batch, problem.keys, np.int64)
    return inputs.kv_lengths


def offsets_of(problem: Problem, inputs: Inputs) -> Integers:
    """The position of each batch entry's first query."""
    if inputs.q_offsets is None:
        return keys_of(problem, inputs) - queries_of(problem, inputs)
    return inputs.q_offsets


def check_alignment(problem: Problem, inputs: Inputs) -> None:
    """For a call that has `kv_lengths`, and neither `q_offset` nor `q_lengths`.

    Fewer keys than queries nearly always means that both are padded on the right. The default
    offset would then put the real queries before the first key.
    """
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
    variant = problem.variant
    if problem.causal:
        return "causal"
    if problem.window != (None, None):
        return "window"
    if variant.alibi_slopes:
        return "alibi_slopes"
    if uses_position(variant.mask_mod):
        return "mask_mod"
    return "score_mod" if uses_position(variant.score_mod) else None


def uses_position(expression: Expression | None) -> bool:
    nodes = expression.nodes if expression else ()
    return any(nodes[at].op == "offset" for node in nodes for at in node.arguments)
