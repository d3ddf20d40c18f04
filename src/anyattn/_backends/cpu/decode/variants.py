"""What the options do to a pass's scores and weights. Keys are vectors; a row is a scalar."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from anyattn._backends.cpu.addressing import read_number
from anyattn._backends.cpu.decode.passes import Pass
from anyattn._backends.cpu.expressions import Evaluation, evaluating
from anyattn._backends.cpu.rows import within_range
from anyattn._backends.cpu.tensors import masked, widen_masks
from anyattn._jit.flow import Variable, loop
from anyattn._jit.ir import I1, I64, Value, constant, select
from anyattn._jit.memory import Grid
from anyattn._jit.vectors import any_lane


def read_masks(step: Pass) -> None:
    """Widens the masks into the addends, and notes whether they leave any key visible."""
    scratch, spec = step.scratch, step.spec
    shows = Variable(constant(I1.vector(spec.lanes), 0))
    with loop(0, spec.pass_rows) as row:
        row_of = partial(scratch.rows.address, slot=step.first_row + row)
        addends = scratch.addends.from_row(row).from_column(-step.tile).buffer
        widen_masks(spec, step.group.job, row_of, (step.start, step.stop), addends, shows)
    scratch.mask_shows_keys.put(0, any_lane(shows.value).to(I64))


def clear_addends(step: Pass) -> None:
    with loop(0, step.spec.pass_rows) as row, loop(*step.columns()) as column:
        step.scratch.addends.put(row, column, constant(step.spec.vector, 0))


def apply_mask_mod(step: Pass) -> None:
    """Hides more keys in the addends, and notes whether any is left."""
    scratch, lanes = step.scratch, step.spec.lanes
    shows = Variable(constant(I1.vector(lanes), 0))

    def decide(evaluation: Evaluation, row: Value, column: Value) -> None:
        keys = step.keys_at(column)
        addends = within_range(scratch.addends.get(row, column, lanes), keys, *step.range_of(row))
        visible = addends.differs(-math.inf)
        shown = evaluation.given({"kv": keys}).result(visible) & visible
        shows.set(shows.value | shown)
        scratch.addends.put(row, column, select(shown, addends, -math.inf))

    _over_scores("mask_mod", step, decide)
    scratch.mask_shows_keys.put(0, any_lane(shows.value).to(I64))


def add_addends(step: Pass) -> None:
    addends, lanes = step.scratch.addends, step.spec.lanes
    _update(
        step,
        step.scratch.scores,
        lambda old, row, column: masked(old, addends.get(row, column, lanes)),
    )


def adjust_scores(step: Pass) -> None:
    scores = step.scratch.scores

    def adjust(evaluation: Evaluation, row: Value, column: Value) -> None:
        leaves = {"score": scores.get(row, column, step.spec.lanes), "kv": step.keys_at(column)}
        scores.put(row, column, evaluation.given(leaves).result(constant(I1, 0)))

    _over_scores("adjustment", step, adjust)


def apply_score_mod(step: Pass) -> None:
    scores = step.scratch.scores

    def modify(evaluation: Evaluation, row: Value, column: Value) -> None:
        keys = step.keys_at(column)
        old = within_range(scores.get(row, column, step.spec.lanes), keys, *step.range_of(row))
        visible = old.differs(-math.inf)
        new = evaluation.given({"score": old, "kv": keys}).result(visible)
        scores.put(row, column, select(visible, new, old))

    _over_scores("score_mod", step, modify)


def scale_scores(step: Pass) -> None:
    """K's scales multiply the scores, which is less work than multiplying K."""
    scales = _gather_scales(step, "k")
    _update(step, step.scratch.scores, lambda old, row, column: old * scales(column))


def scale_weights(step: Pass) -> None:
    """V's scales multiply the weights. A hidden key's weight stays 0 whatever its scale."""
    scales, scores, lanes = _gather_scales(step, "v"), step.scratch.scores, step.spec.lanes

    def scaled(old: Value, row: int, column: Value) -> Value:
        return select(scores.get(row, column, lanes).equals(-math.inf), old, old * scales(column))

    _update(step, step.scratch.weights, scaled)


def _gather_scales(step: Pass, tensor: str) -> Callable[[Value], Value]:
    dtype, rows = step.spec.scale_of(tensor), step.key_rows(f"{tensor}_scale")
    assert dtype
    with loop(step.start, step.stop) as key:
        step.scratch.scales.put(key - step.tile, read_number(step.spec, rows.at(key), dtype))
    return partial(step.scratch.scales.get, lanes=step.spec.lanes)


def _update(step: Pass, grid: Grid, new: Callable[[Value, int, Value], Value]) -> None:
    with loop(*step.columns()) as column:
        for row in range(step.spec.pass_rows):
            grid.put(row, column, new(grid.get(row, column, step.spec.lanes), row, column))


def _over_scores(name: str, step: Pass, body: Callable[[Evaluation, Value, Value], None]) -> None:
    """Calls `body(evaluation, row, column)` with every leaf of the row given."""
    group, rows = step.group, step.scratch.rows

    def run(evaluation: Evaluation, is_usual: bool) -> None:
        of_call = evaluation.given({"b": group.entry, "offset": group.offset()})
        with loop(0, step.spec.pass_rows) as row:
            slot = step.first_row + row
            of_row = of_call.given({"h": rows.heads.get(slot), "q": rows.queries.get(slot)})
            with loop(*step.columns()) as column:
                body(of_row, row, column)

    evaluating(getattr(step.spec, name), group.job[name], step.spec.vector, run)
