"""Asks the planner, ahead of time, what it would do for every number of query rows.

A row is one query of one of the heads that share a key/value head.
"""

from __future__ import annotations

import itertools
import math
import struct
from dataclasses import replace
from typing import NamedTuple, Protocol

from anyattn.arrays import Form
from anyattn.backends.cpu import planner
from anyattn.backends.cpu.arguments import DIVISION
from anyattn.backends.cpu.division import divide
from anyattn.backends.cpu.prefill import layout as prefill
from anyattn.backends.cpu.rows import MAX_LENGTH
from anyattn.backends.cpu.spec import AttentionSpec
from anyattn.backends.protocol import Tiles
from anyattn.codegen.compiler import Program
from anyattn.codegen.target import Target
from anyattn.problem.model import Problem

_MANY_HEADS = math.lcm(*range(1, 17), 64)
"""So many, with so many divisors, that they never limit the heads in a task."""


class Kernel(Program, Protocol):
    @property
    def spec(self) -> AttentionSpec: ...


class Recipe(NamedTuple):
    """How to run one number of rows. Sizes in bytes are enough for any lengths."""

    kernel: int
    unit_size: int
    most_units: int
    most_task_heads: int
    scratch_size: int
    partials_size: int
    """Of one unit of one head."""
    split_keys: int = 1
    unit_strips: int = 0
    """Like `split_keys`, for prefill only."""


class Kernels(NamedTuple):
    programs: tuple[Kernel, ...]
    recipes: tuple[Recipe, ...]
    """Prefill's, then decode's for 1, 2, 3... rows."""
    most_decode_queries: tuple[int, ...]
    """For groups of 1, 2, 3... heads. The last is 0, and stands for all larger groups."""
    unpaired_at: int
    """Where the recipes start again, for scales outside `planner.PAIRED_SCALES`; or 0."""


def plan_kernels(problem: Problem, tiles: Tiles, target: Target) -> Kernels:
    """Only the problem's dtypes and head sizes count."""
    limits: list[int] = []
    while not limits or limits[-1]:
        limits.append(planner.most_decode_queries(_resized(problem, len(limits) + 1, 1)))
    shapes = {
        group * queries: (group, queries)
        for group, limit in enumerate(limits, 1)
        for queries in range(1, limit + 1)
    }
    numbers: dict[Kernel, int] = {}
    recipes = []
    sizes = [(1, MAX_LENGTH), *(shapes[rows] for rows in range(1, max(shapes) + 1))]
    # The scale comes at run time, and only an ordinary one lets bfloat16 be multiplied in pairs.
    in_pairs = planner.choose(replace(problem, scale=1.0), 1, tiles, target).program.spec.in_pairs
    for scale, (group, queries) in itertools.product((1.0, 0.0) if in_pairs else (1.0,), sizes):
        sized = _resized(replace(problem, scale=scale), group, queries)
        choice = planner.choose(sized, queries, tiles, target)
        division = divide(sized, choice, [(queries, sized.keys)])
        values = struct.unpack(f"={DIVISION.format}", division.fields)
        fields = dict(zip(DIVISION.fields, values, strict=True))
        recipes.append(
            Recipe(
                kernel=numbers.setdefault(choice.program, len(numbers)),
                unit_size=fields["unit_size"],
                most_units=division.work.most_units,
                most_task_heads=fields["task_heads"],
                scratch_size=division.work.scratch_size,
                partials_size=fields["partials_size"] // fields["task_heads"],
            )
        )
        if isinstance(layout := choice.layout, prefill.Layout):
            size = layout.partials_size(choice.unit_size)
            recipes[-1] = recipes[-1]._replace(
                partials_size=size,
                split_keys=layout.spec.split_keys,
                unit_strips=size // layout.partial_size,
            )
    return Kernels(tuple(numbers), tuple(recipes), tuple(limits), len(sizes) if in_pairs else 0)


def _resized(problem: Problem, group: int, queries: int) -> Problem:
    """The longest keys, with heads side by side: that needs the most memory."""

    def form(like: Form, heads: int, length: int) -> Form:
        _, row, head, column = Form.contiguous(like.dtype, (1, 1, heads, like.shape[3])).strides
        return Form(like.dtype, (1, heads, length, like.shape[3]), (0, head, row, column))

    return replace(
        problem,
        q=form(problem.q, _MANY_HEADS * group, queries),
        k=form(problem.k, _MANY_HEADS, MAX_LENGTH),
        v=form(problem.v, _MANY_HEADS, MAX_LENGTH),
        out=form(problem.out, _MANY_HEADS * group, queries),
        batch=1,
        queries=queries,
        keys=MAX_LENGTH,
    )
