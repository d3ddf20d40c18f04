"""Softcap and ALiBi as an expression, and the positions that any expression is given."""

from __future__ import annotations

from typing import Any

from anyattn._core.arrays import Array
from anyattn._core.dtypes import sum_dtype
from anyattn._expr.bounds import Bounded, bound
from anyattn._expr.intervals import Interval
from anyattn._expr.nodes import Expression, Function
from anyattn._expr.trace import SCORE_LEAVES, trace
from anyattn._expr.traced import Table
from anyattn._problem.model import Inputs, Problem
from anyattn._problem.options import MAX_OFFSET
from anyattn._problem.positions import offsets_of, queries_of


def box_of(problem: Problem, inputs: Inputs) -> dict[str, Interval]:
    """The range of each leaf over the call."""
    queries, keys = problem.queries, problem.keys
    if inputs.sequences or inputs.q_lengths is not None:
        queries = int(queries_of(problem, inputs).max(initial=0))
    if inputs.kv_lengths is not None:
        keys = int(inputs.kv_lengths.max(initial=0))
    offset = _offset_range(problem, inputs)
    sizes = {"b": problem.batch, "h": problem.heads, "q": queries, "kv": keys}
    return {"offset": offset} | {leaf: Interval(0, max(n - 1, 0)) for leaf, n in sizes.items()}


def _offset_range(problem: Problem, inputs: Inputs) -> Interval:
    if inputs.unchecked and inputs.q_offsets is None:
        if "q_offsets" in inputs.unchecked:
            return Interval(-MAX_OFFSET, MAX_OFFSET)
        return Interval(-problem.queries, problem.keys)
    if inputs.q_offsets is None and inputs.kv_lengths is None and inputs.q_lengths is None:
        return Interval(problem.keys - problem.queries, problem.keys - problem.queries)
    offsets = offsets_of(problem, inputs)[queries_of(problem, inputs) > 0].tolist()
    return Interval(min(offsets, default=0), max(offsets, default=0))


def adjustment(problem: Problem, inputs: Inputs) -> Bounded:
    """What happens to a score before the bias and the mask are added."""
    slopes = inputs.extras.alibi_slopes
    function = _trace_adjustment(problem, inputs.extras.softcap, slopes.address if slopes else 0)
    return bound(function, box_of(problem, inputs))


def adjustment_expression(problem: Problem) -> Expression | None:
    variant = problem.variant
    if not (variant.softcap or variant.alibi_slopes):
        return None
    return _trace_adjustment(problem, 1.0 if variant.softcap else None, 0).expression


def softcap_numbers(cap: Any) -> tuple[Any, Any]:
    """In the order in which the adjustment captures them."""
    return 1 / cap, cap


def _trace_adjustment(problem: Problem, cap: float | None, slopes_address: int) -> Function:
    slopes = problem.variant.alibi_slopes

    def adjust(score: Any, b: Any, h: Any, q: Any, kv: Any, offset: Any) -> Any:
        if cap is not None:
            inverse, factor = softcap_numbers(cap)
            score = factor * (score * inverse).tanh()
        if slopes:
            score = score - Table(Array(slopes, slopes_address, None))[b, h] * abs(q + offset - kv)
        return score

    leaves, scores = (*SCORE_LEAVES, "offset"), sum_dtype(problem.q.dtype)
    return trace("softcap and ALiBi", adjust, leaves, "float", _already_borrowed, scores)


def _already_borrowed(name: str, array: Array) -> Array:
    return array
