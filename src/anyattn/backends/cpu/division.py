"""Cuts the work of some sequences into units. No choice here changes a result's bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anyattn.backends.cpu.arguments import DIVISION
from anyattn.backends.cpu.decode import layout as decode
from anyattn.backends.cpu.planner import Choice
from anyattn.backends.cpu.prefill import layout as prefill
from anyattn.codegen.memory import CACHE_LINE, round_up
from anyattn.problem.model import Problem
from anyattn.problem.visibility import reach
from anyattn.runtime.job import Work
from anyattn.runtime.threads import usable_processors

_MOST_BYTES_PER_KEY = 4096
"""Of a decode task's heads together, so that its tiles stay in the second-level cache."""
_UNITS_PER_PROCESSOR = 4

# One core, roughly. These only decide how many threads a call is worth.
_VECTOR_FLOPS_PER_SECOND = 10e9
_BYTES_PER_SECOND = 30e9


class Division(NamedTuple):
    work: Work
    fields: bytes
    segment_units: list[int]
    """For each of the given sizes."""
    segments: int
    """Of each sequence."""


def divide(
    problem: Problem, choice: Choice, sizes: Sequence[tuple[int, int]], repeats: int = 1
) -> Division:
    """`sizes` are the sequences' numbers of queries and keys, and each stands `repeats` times."""
    layout, size, sequences = choice.layout, choice.unit_size, len(sizes) * repeats
    rows = max(queries for queries, _ in sizes) * problem.group
    heads, partials_start, partials_size = 1, 0, 0
    if isinstance(layout, decode.Layout):
        units = [max(1, -(-keys // size)) for _, keys in sizes]
        head_slots = round_up(max(rows, 1), layout.spec.pass_rows)
        heads = _heads_per_task(problem, head_slots, sum(units) * repeats)
        scratch_size = layout.scratch_size(head_slots * heads)
        if max(units) > 1:
            partials_start = _counters_size(sequences * problem.kv_heads)
            partials_size = layout.partials_size(head_slots * heads)
    else:
        units = [-(-queries * problem.group // size) for queries, _ in sizes]
        scratch_size = layout.size(min(size * choice.most_units, rows))
        splits = [key_splits(problem, choice, *each) for each in sizes]
        if max(splits) > 1:
            units = [across * down for across, down in zip(units, splits, strict=True)]
            partials_size = layout.partials_size(min(size, rows))
            strips = partials_size // layout.partial_size * sum(units) * repeats * problem.kv_heads
            partials_start = _counters_size(strips)
    segments = problem.kv_heads // heads
    total = sum(units) * repeats * segments
    seconds = repeats * _seconds(problem, layout.spec.lanes, sizes)
    if choice.kernel == "backward":
        # Five products for two, and a counter of progress for each unit.
        seconds, partials_start = 2.5 * seconds, _counters_size(total)
    work = Work(
        total,
        choice.most_units,
        seconds,
        scratch_size,
        shared_size=partials_start + total * partials_size,
        zeroed_size=partials_start,
    )
    fields = {
        "sequence_count": sequences,
        "task_heads": heads,
        "segment_units": units[0],
        "unit_size": size,
        "partials_start": partials_start,
        "partials_size": partials_size,
    }
    return Division(work, DIVISION.pack(fields), units, segments)


def key_splits(problem: Problem, choice: Choice, queries: int, keys: int) -> int:
    """Of a prefill sequence. Training is never split: the backward kernel walks a row's keys."""
    assert isinstance(choice.layout, prefill.Layout)
    has_few_rows = queries * problem.group <= prefill.MOST_SPLIT_ROWS and not problem.training
    return max(1, -(-keys // choice.layout.spec.split_keys)) if has_few_rows else 1


def _counters_size(counters: int) -> int:
    return round_up(8 * counters, CACHE_LINE)


def _heads_per_task(problem: Problem, head_slots: int, units_per_head: int) -> int:
    """Heads that lie side by side are read together: picking one out halves the bandwidth."""
    _, head_stride, key_stride, _ = problem.k.strides
    if not 0 < abs(head_stride) < abs(key_stride):
        return 1
    most = min(
        _MOST_BYTES_PER_KEY // (problem.head_size * problem.k.dtype.size),
        decode.MAX_SLOTS // head_slots,
        units_per_head * problem.kv_heads // (_UNITS_PER_PROCESSOR * usable_processors()),
    )
    return next(
        n for n in range(max(1, min(most, problem.kv_heads)), 0, -1) if problem.kv_heads % n == 0
    )


def _seconds(problem: Problem, lanes: int, sizes: Sequence[tuple[int, int]]) -> float:
    """An upper estimate of the time on one thread, with no knowledge of the masks."""
    span = sum(reach(problem))
    columns = round_up(problem.head_size, lanes) + round_up(problem.value_size, lanes)
    scores = sum(queries * min(keys, span + 1) for queries, keys in sizes) * problem.heads
    rows = sum(
        queries * problem.heads + min(keys, span + queries) * problem.kv_heads
        for queries, keys in sizes
    )
    # Softmax costs a score about as much as 16 more columns, and so does a step of a function.
    functions = (problem.variant.score_mod, problem.variant.mask_mod)
    steps = 1 + sum(bool(node.arguments) for each in functions if each for node in each.nodes)
    arithmetic = 2 * scores * (columns + 16 * steps) / (lanes * _VECTOR_FLOPS_PER_SECOND)
    return arithmetic + rows * columns * problem.k.dtype.size / _BYTES_PER_SECOND
