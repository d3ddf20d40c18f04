"""Which keys each query of a dense batch can see, and the work that it cannot avoid."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._core.checks import UNBOUNDED
from anyattn._core.dtypes import BOOL
from anyattn._expr.evaluate import evaluate
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments, Kind, names_of
from anyattn._problem.sequences import keys_of, offsets_of, queries_of

_SCORES_AT_ONCE = 1 << 22


def reach(problem: Problem) -> tuple[int, int]:
    """How far a query sees to the left and right of its position, by window and causality."""
    left, right = problem.window
    if problem.causal:
        right = 0
    return (UNBOUNDED if left is None else left, UNBOUNDED if right is None else right)


def reach_rules(keys: Any, positions: Any, causal: bool, window: Any) -> list[Any]:
    """What must all hold for a query to see a key, on the arrays of any framework."""
    left, right = window or (None, None)
    rules = [] if left is None else [keys >= positions - left]
    if causal or right is not None:
        rules.append(keys <= (positions if causal else positions + right))
    return rules


def key_ranges(
    problem: Problem, inputs: Arguments, entry: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each query's first and past-the-last key in one batch entry, leaving the mask aside."""
    rows = np.arange(problem.queries, dtype=np.int64)
    length = np.where(rows < queries_of(problem, inputs)[entry], keys_of(problem, inputs)[entry], 0)
    positions = rows + offsets_of(problem, inputs)[entry]
    left, right = reach(problem)
    return np.clip(positions - left, 0, length), np.clip(positions + right + 1, 0, length)


def visible_scores(problem: Problem, inputs: Arguments) -> int:
    """The number of query and key pairs that nothing hides."""
    return sum(
        int(counts.sum()) * (problem.heads // len(counts))
        for entry in range(problem.batch if problem.heads else 0)
        for counts in _visible_per_block(problem, inputs, entry, 1, max(problem.keys, 1))
    )


def flops(problem: Problem, inputs: Arguments) -> int:
    """Multiplies and adds of the two products, over visible scores only."""
    return 2 * visible_scores(problem, inputs) * (problem.head_size + problem.value_size)


def bytes_moved(problem: Problem) -> int:
    """The size of the inputs and the output, each element counted once."""
    forms = {name: it.without_repeats() for name, it in problem.forms.items()}
    forms["out"] = problem.out
    sizes = {name: math.prod(form.shape) * form.dtype.size for name, form in forms.items()}
    if problem.is_indexed and (listed := problem.queries * problem.listed_keys) < problem.keys:
        sizes |= {name: sizes[name] * listed // problem.keys for name in "kv"}
    return sum(sizes.values())


def without_masks(inputs: Arguments) -> Arguments:
    """For a count by positions alone, where the masks are on a device."""
    return inputs._replace(**dict.fromkeys(names_of(Kind.SCORES, Kind.INDICES, Kind.FUNCTION)))


def hidden_share(problem: Problem, inputs: Arguments, block_queries: int, block_keys: int) -> float:
    """The share of blocks in which no head of a group sees any key."""
    if 0 in (*problem.q.shape, problem.keys):
        return 0.0
    hidden = total = 0
    for entry in range(problem.batch):
        for counts in _visible_per_block(problem, inputs, entry, block_queries, block_keys):
            if len(counts) > 1:
                counts = counts.reshape(problem.kv_heads, problem.group, -1).sum(1)
            hidden += int((counts == 0).sum())
            total += counts.size
    return hidden / total


def _visible_per_block(
    problem: Problem, inputs: Arguments, entry: int, block_queries: int, block_keys: int
) -> Iterator[NDArray[np.int64]]:
    """Counts of visible pairs, `(H or 1, query blocks, key blocks)`, a run of queries at a time."""
    if not problem.keys:
        return
    starts, stops = key_ranges(problem, inputs, entry)
    edges = np.arange(0, problem.keys, block_keys)
    masks = [
        mask.to_numpy(form)[entry, : None if form.strides[1] else 1]
        for name, form in problem.masks.items()
        if (mask := getattr(inputs, name))
    ]
    mask_mod = inputs.mask_mod
    has_holes = bool(masks or mask_mod or inputs.kv_indices)
    per_query = problem.heads * problem.keys if has_holes else len(edges)
    step = max(1, _SCORES_AT_ONCE // (per_query * block_queries)) * block_queries
    for first in range(0, problem.queries, step):
        rows = slice(first, min(first + step, problem.queries))
        start, stop = starts[rows, None], stops[rows, None]
        if has_holes:
            keys = np.arange(problem.keys)
            visible = ((keys >= start) & (keys < stop))[None]
            for part in (mask[:, rows] for mask in masks):
                visible = visible & (part if part.dtype == BOOL.numpy else part != -np.inf)
            if inputs.kv_indices:
                lists = inputs.kv_indices.to_numpy(problem.options.kv_indices)[entry, :, rows]
                listed = np.zeros((*lists.shape[:2], problem.keys + 1), bool)  # One more, for -1.
                np.put_along_axis(listed, lists, True, axis=2)
                visible = visible & listed[..., :-1].repeat(problem.group, axis=0)
            if mask_mod:
                heads, queries = np.ogrid[: problem.heads, rows]
                leaves = {"b": entry, "h": heads[..., None], "q": queries[..., None], "kv": keys}
                leaves["offset"] = offsets_of(problem, inputs)[entry]
                visible = visible & evaluate(mask_mod, leaves, visible)
            counts = np.add.reduceat(visible, edges, axis=2, dtype=np.int64)
        else:
            overlap = np.minimum(stop, edges + block_keys) - np.maximum(start, edges)
            counts = np.maximum(overlap, 0)[None]
        yield np.add.reduceat(counts, np.arange(0, len(start), block_queries), axis=1)
