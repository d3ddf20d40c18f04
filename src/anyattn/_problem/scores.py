"""Softcap and ALiBi as an expression, and the positions that any expression is given."""

from __future__ import annotations

from typing import Any

from anyattn._core.arrays import Array
from anyattn._core.dtypes import sum_dtype
from anyattn._expr.bounds import Bounded, bound
from anyattn._expr.intervals import Interval
from anyattn._expr.nodes import Expression, Function
from anyattn._expr.tables import Table
from anyattn._expr.trace import SCORE_LEAVES, trace
from anyattn._problem.model import Problem
from anyattn._problem.options import MAX_OFFSET, Arguments
from anyattn._problem.sequences import is_known, keys_of, offsets_of, queries_of


def box_of(problem: Problem, inputs: Arguments) -> dict[str, Interval]:
    """The range of each leaf over the call."""
    queries, keys = problem.queries, problem.keys
    if is_known(inputs.cu_seqlens_q) or is_known(inputs.q_lengths):
        queries = int(queries_of(problem, inputs).max(initial=0))
    if is_known(inputs.cu_seqlens_k) or is_known(inputs.kv_lengths):
        keys = int(keys_of(problem, inputs).max(initial=0))
    offset = _offset_range(problem, inputs)
    sizes = {"b": problem.batch, "h": problem.heads, "q": queries, "kv": keys}
    return {"offset": offset} | {leaf: Interval(0, max(n - 1, 0)) for leaf, n in sizes.items()}


def _offset_range(problem: Problem, inputs: Arguments) -> Interval:
    if not problem.integers:
        return Interval(problem.keys - problem.queries, problem.keys - problem.queries)
    if type(inputs.q_offset) is Array:
        return Interval(-MAX_OFFSET, MAX_OFFSET)
    if inputs.q_offset is None and Array in (type(getattr(inputs, it)) for it in problem.integers):
        return Interval(-problem.queries, problem.keys)
    offsets = offsets_of(problem, inputs)[queries_of(problem, inputs) > 0].tolist()
    return Interval(min(offsets, default=0), max(offsets, default=0))


def functions_of(problem: Problem, inputs: Arguments) -> dict[str, Bounded]:
    """What acts on the scores, in order and by role, with its bounds over this call.

    The "adjustment" is what happens to a score before the bias and the mask are added.
    """
    functions = {"mask_mod": inputs.mask_mod, "score_mod": inputs.score_mod}
    if inputs.softcap or inputs.alibi_slopes:
        adjustment = _trace_adjustment(problem, inputs.softcap, inputs.alibi_slopes)
        functions = {"adjustment": adjustment, **functions}
    elif not (inputs.mask_mod or inputs.score_mod):
        return {}
    box = box_of(problem, inputs)
    return {role: bound(function, box) for role, function in functions.items() if function}


def may_index_out_of_range(problem: Problem, inputs: Arguments) -> bool:
    functions = [it for it in (inputs.mask_mod, inputs.score_mod) if it and it.tables]
    return any(not bound(it, box_of(problem, inputs)).stays_in_range for it in functions)


def adjustment_expression(problem: Problem) -> Expression | None:
    cap, slopes = problem.options.softcap, problem.options.alibi_slopes
    if not (cap or slopes):
        return None
    return _trace_adjustment(problem, cap and 1.0, slopes and Array(slopes, 0, None)).expression


def softcap_numbers(cap: Any) -> tuple[Any, Any]:
    """In the order in which the adjustment captures them."""
    return 1 / cap, cap


def _trace_adjustment(problem: Problem, cap: float | None, slopes: Array | None) -> Function:
    def adjust(score: Any, b: Any, h: Any, q: Any, kv: Any, offset: Any) -> Any:
        if cap is not None:
            inverse, factor = softcap_numbers(cap)
            score = factor * (score * inverse).tanh()
        if slopes:
            table = Table(Array(problem.options.alibi_slopes, slopes.address, slopes.owner))
            score = score - table[b, h] * abs(q + offset - kv)
        return score

    leaves, scores = (*SCORE_LEAVES, "offset"), sum_dtype(problem.q.dtype)
    return trace("softcap and ALiBi", adjust, leaves, "float", _already_borrowed, scores)


def _already_borrowed(name: str, array: Array) -> Array:
    return array
