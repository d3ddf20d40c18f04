"""The native twin of the CPU back end's `divide`, for lengths that are known only at run time."""

from __future__ import annotations

from anyattn.backends.cpu.prefill.layout import MOST_SPLIT_ROWS
from anyattn.codegen.flow import Variable, repeat
from anyattn.codegen.ir import I64, Index, Value, absolute, clamp, maximum, minimum, select
from anyattn.codegen.memory import Fields, Record
from anyattn.export.c.kernels import Kernels, Recipe
from anyattn.export.c.linking import table

ALIGNMENT = 128

_RECIPE = Record(**dict.fromkeys(Recipe._fields, I64))
_UNITS_PER_THREAD = 4
_PRODUCTS_WORTH_A_THREAD = 1 << 19
_ROWS_HIDDEN_BY_MEMORY = 8
"""Fewer rows take no less time, since reading the keys does not shrink."""


class Division:
    """The sizes must have been checked. The result's bits depend only on the recipe."""

    def __init__(
        self, kernels: Kernels, given: Fields, threads: Value, columns: int, first_recipe: Index
    ) -> None:
        self.group = given.heads // given.kv_heads
        rows, head_groups = given.queries * self.group, given.batch * given.kv_heads
        limits = table("most_decode_queries", kernels.most_decode_queries)
        limit = limits.get(clamp(self.group, 1, len(kernels.most_decode_queries)) - 1)
        decodes = given.queries <= limit
        recipes = table("recipes", (number for recipe in kernels.recipes for number in recipe))
        self.recipe = recipe = _RECIPE.at(
            recipes.at((select(decodes, rows, 0) + first_recipe) * len(Recipe._fields))
        )

        cut = select(decodes, maximum(given.keys, 1), rows)
        splits = (maximum(given.keys, 1) + recipe.split_keys - 1) // recipe.split_keys
        splits = select(~decodes & (rows <= MOST_SPLIT_ROWS), splits, 1)
        self.segment_units = (cut + recipe.unit_size - 1) // recipe.unit_size * splits
        head_units = select(rows > 0, head_groups * self.segment_units, 0)
        most_heads = minimum(recipe.most_task_heads, head_units // (_UNITS_PER_THREAD * threads))
        side_by_side = given.k_head.differs(0) & (absolute(given.k_head) < absolute(given.k_row))
        self.task_heads = _largest_divisor(given.kv_heads, select(side_by_side, most_heads, 1))
        self.units = head_units // self.task_heads

        merges = select(decodes, self.segment_units, splits) > 1
        counters = select(decodes, head_groups, self.units * recipe.unit_strips)
        self.partials_start = select(merges, aligned(I64.size * counters), 0)
        self.partials_size = select(merges, recipe.partials_size * self.task_heads, 0)
        self.shared_size = aligned(self.partials_start + self.units * self.partials_size)
        self.scratch_size = aligned(recipe.scratch_size)

        # Both factors are capped, far above what any number of threads is worth.
        all_keys = minimum(head_groups * maximum(given.keys, 1), 1 << 25)
        products = all_keys * clamp(rows, _ROWS_HIDDEN_BY_MEMORY, 1 << 25) * columns
        worthwhile = maximum(products // _PRODUCTS_WORTH_A_THREAD, 1)
        self.workers = minimum(minimum(threads, self.units), worthwhile)


def aligned(size: Value) -> Value:
    return (size + (ALIGNMENT - 1)) & -ALIGNMENT


def _largest_divisor(number: Value, at_most: Index) -> Value:
    divisor = Variable(clamp(at_most, 1, number))
    with repeat() as search:
        search.only_while((number % divisor.value).differs(0))
        divisor.set(divisor.value - 1)
    return divisor.value
