"""Runs expressions over a strip's tile: queries are vectors, and the key is a scalar."""

from __future__ import annotations

import math
from collections.abc import Callable

from anyattn._backends.cpu.addressing import HeadGroup
from anyattn._backends.cpu.expressions import Evaluation, evaluating
from anyattn._backends.cpu.prefill.layout import Scratch, Strip
from anyattn._expr.derive import derive
from anyattn._expr.nodes import Expression
from anyattn._jit.flow import Variable, in_runs, loop, repeat
from anyattn._jit.ir import I1, I32, Value, constant, select, splat
from anyattn._jit.memory import Grid
from anyattn._jit.vectors import any_lane

_MOST_NODES_UNROLLED = 32


def modify_scores(
    name: str,
    group: HeadGroup,
    scratch: Scratch,
    strip: Strip,
    start: Value,
    stop: Value,
    slopes: Grid | None = None,
) -> None:
    """Applies the adjustment or `score_mod`, and puts its derivative in `slopes` if given."""
    expression = getattr(group.spec, name)

    def modify(evaluation: Evaluation, vector: Value, key: Value, row: Value) -> None:
        scores = scratch.scores.get(row, vector)
        visible = scores.differs(-math.inf) if name == "score_mod" else constant(I1, 1)
        evaluation = evaluation.given({"score": scores, "kv": key})
        result = evaluation.result(visible)
        if slopes:
            slopes.put(row, vector, splat(result, group.spec.lanes))
        scratch.scores.put(row, vector, select(visible, evaluation.step(expression.result), scores))

    _over_tile(
        name, derive(expression) if slopes else expression, group, strip, start, stop, modify
    )


def find_shown_keys(
    group: HeadGroup, scratch: Scratch, strip: Strip, start: Value, stop: Value
) -> None:
    """Computes `mask_mod` into `shown`, and notes the range of keys that any row keeps."""
    spec = scratch.layout.spec
    flags = spec.vector.as_int

    def decide(evaluation: Evaluation, vector: Value, key: Value, row: Value) -> None:
        starts, stops = (
            ends.get(vector * spec.lanes, spec.lanes)
            for ends in (strip.rows.starts, strip.rows.stops)
        )
        in_range = (key.to(I32) >= starts) & (key.to(I32) < stops)
        shown = evaluation.given({"kv": key}).result(in_range) & in_range
        scratch.shown.put(row, vector, select(shown, constant(flags, -1), 0))

    def is_hidden(key: Value) -> Value:
        seen = Variable(constant(flags, 0))
        with loop(0, strip.extent.width) as vector:
            seen.set(seen.value | scratch.shown.get(key - start, vector))
        return ~any_lane(seen.value < 0)

    assert spec.mask_mod
    _over_tile("mask_mod", spec.mask_mod, group, strip, start, stop, decide)
    first, end = Variable(start), Variable(stop)
    for edge, inside, step in ((first, 0, 1), (end, -1, -1)):
        with repeat() as trimming:
            trimming.only_while(first.value < end.value)
            trimming.only_while(is_hidden(edge.value + inside))
            edge.set(edge.value + step)
    scratch.notes.put("shown_start", first.value)
    scratch.notes.put("shown_stop", end.value)


def hide_unshown(scratch: Scratch, strip: Strip, first_shown: Value, count: Value) -> None:
    """Row 0 of the scores is row `first_shown` of `shown`."""
    with loop(0, strip.extent.width) as vector:

        def hide(first: Value, keys: int) -> None:
            shown, scores = (
                scratch.shown.from_row(first_shown + first),
                scratch.scores.from_row(first),
            )
            for at in range(keys):
                scores.put(
                    at, vector, select(shown.get(at, vector) < 0, scores.get(at, vector), -math.inf)
                )

        in_runs(0, count, 4, hide)


def _over_tile(
    name: str,
    expression: Expression,
    group: HeadGroup,
    strip: Strip,
    start: Value,
    stop: Value,
    body: Callable[[Evaluation, Value, Value, Value], None],
) -> None:
    """Calls `body(evaluation, vector, key, row of the tile)` with every leaf of the rows given."""
    spec = group.spec
    lanes = spec.lanes

    def run(evaluation: Evaluation, is_usual: bool) -> None:
        of_call = evaluation.given({"b": group.entry, "offset": group.offset()})
        with loop(0, strip.extent.width) as vector:
            heads, queries = (
                column.get(vector * lanes, lanes)
                for column in (strip.rows.heads, strip.rows.queries)
            )
            of_rows = of_call.given({"h": heads, "q": queries})

            def over_keys(first: Value, count: int) -> None:
                for row in (first + at for at in range(count)):
                    body(of_rows, vector, start + row, row)

            steps = sum(node.op != "wrap" for node in expression.nodes)
            is_short = is_usual and steps <= _MOST_NODES_UNROLLED
            in_runs(0, stop - start, 4 if is_short else 1, over_keys)

    evaluating(expression, group.job[name], spec.vector, run)
