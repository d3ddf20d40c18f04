"""Attention in plain float64 NumPy, for checking.

It shares no position, block or softmax logic with the other back ends, so that it can catch them.
It holds the scores of only a few query rows at a time.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn.arrays import Array
from anyattn.backends.protocol import Explanation, Tiles, why_not_on_host
from anyattn.expr.evaluate import evaluate
from anyattn.problem.model import Inputs, Problem

Floats = NDArray[np.float64]

_SCORES_AT_ONCE = 1 << 20


def why_unsupported(problem: Problem) -> str | None:
    return why_not_on_host(problem)


def plan(problem: Problem, tiles: Tiles) -> ReferencePlan:
    return ReferencePlan(problem, tiles.block_q or max(1, _SCORES_AT_ONCE // max(problem.keys, 1)))


@dataclass(frozen=True)
class ReferencePlan:
    problem: Problem
    rows_at_once: int

    def explain(self, inputs: Inputs) -> Explanation:
        names = ("q", "k", "v", *self.problem.masks, "out")
        return Explanation(
            backend="reference",
            kernel="float64",
            target="NumPy",
            threads=1,
            tiles=Tiles(),
            vector_widths=dict.fromkeys(names, 1),
            skipped=0.0,
        )

    def run(self, inputs: Inputs, out: Array, lse: Array | None) -> None:
        problem = self.problem
        result = out.to_numpy(problem.out)
        log_sums = lse.to_numpy().reshape(result.shape[:3]) if lse else np.empty(result.shape[:3])
        sinks = inputs.extras.sinks and inputs.extras.sinks.to_numpy(problem.variant.sinks)
        with np.errstate(all="ignore"):
            for b, h in np.ndindex(problem.batch, problem.heads):
                (q_entry, q_rows), (k_entry, k_rows) = self._places(inputs, b)
                keys = self._real_values(inputs, "k", (k_entry, h // problem.group, k_rows))
                values = self._real_values(inputs, "v", (k_entry, h // problem.group, k_rows))
                offset = (
                    len(k_rows) - len(q_rows) if inputs.q_offsets is None else inputs.q_offsets[b]
                )
                sink = -np.inf if sinks is None else float(sinks[b, h])
                for first in range(0, len(q_rows), self.rows_at_once):
                    rows = np.arange(first, min(first + self.rows_at_once, len(q_rows)))
                    place = (q_entry, h, q_rows[rows])
                    scores = problem.scale * (self._real_values(inputs, "q", place) @ keys.T)
                    scores = self._modify(scores, inputs, b, h, rows[:, None], offset)
                    result[place], log_sums[place] = _weigh(scores, values, sink)

    def _places(self, inputs: Inputs, b: int) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
        """The batch and row indices of one sequence's queries, and of its keys."""
        problem, sequences = self.problem, inputs.sequences
        keys = np.arange(problem.keys if inputs.kv_lengths is None else inputs.kv_lengths[b])
        if not (sequences and problem.ragged):
            return (b, np.arange(problem.queries)), (b, keys)
        rows = sequences.q_starts[b] + np.arange(sequences.q_lengths[b])
        queries = (0 if problem.ragged.packed_queries else b, rows)
        if sequences.block_table is None:
            return queries, (0, sequences.k_starts[b] + keys)
        page, slot = np.divmod(keys, problem.k.shape[2])
        return queries, (sequences.block_table[b, page], slot)

    def _real_values(self, inputs: Inputs, tensor: str, place: tuple[Any, ...]) -> Floats:
        stored = getattr(inputs, tensor).to_numpy(getattr(self.problem, tensor))
        values: Floats = stored[place].astype(np.float64)
        scale = getattr(inputs.extras, f"{tensor}_scale")
        if scale:
            form = getattr(self.problem.variant, f"{tensor}_scale")
            values *= scale.to_numpy(form)[place].astype(np.float64)
        return values

    def _modify(
        self, scores: Floats, inputs: Inputs, b: int, h: int, i: Any, offset: Any
    ) -> Floats:
        """The final scores of rows `i`, with -inf for every hidden key."""
        problem, extras = self.problem, inputs.extras
        p, j = i + offset, np.arange(scores.shape[1])[None, :]
        if extras.softcap is not None:
            scores = extras.softcap * np.tanh(scores / extras.softcap)
        if extras.alibi_slopes:
            slope = float(extras.alibi_slopes.to_numpy(problem.variant.alibi_slopes)[b, h])
            scores = scores - slope * np.abs(p - j)
        left, right = problem.window
        visible: NDArray[Any] = np.ones(scores.shape, bool)
        if problem.causal:
            visible &= j <= p
        if left is not None:
            visible &= j >= p - left
        if right is not None:
            visible &= j <= p + right
        for name, form in problem.masks.items():
            mask = inputs.dense_mask(name).to_numpy(form)[b, h, i[:, 0], : j.size]
            if mask.dtype == np.bool_:
                visible &= mask
            else:
                addend = mask.astype(np.float64)
                visible &= addend != -np.inf
                total = scores + addend
                # Finite numbers never add up to the -inf that hides a key.
                finite = np.isfinite(scores) & np.isfinite(addend)
                scores = np.where(finite, np.nan_to_num(total), total)
        leaves = {"score": scores, "b": b, "h": h, "q": i, "kv": j}
        if extras.mask_mod:
            visible &= evaluate(extras.mask_mod.function, leaves, visible)
        if extras.score_mod:
            scores = evaluate(extras.score_mod.function, leaves, visible)
        return np.where(visible, scores, -np.inf)


def _weigh(scores: Floats, values: Floats, sink: float) -> tuple[Floats, Floats]:
    """Softmax times values, and the log of the denominator."""
    peak = scores.max(axis=1, keepdims=True, initial=sink)
    peak[peak == -np.inf] = 0
    weights = np.exp(scores - peak)
    total = weights.sum(axis=1, keepdims=True) + np.exp(sink - peak)
    # A zero weight would not keep a hidden NaN out of a matrix product.
    finite = np.isfinite(values).all(axis=1)
    sums = weights[:, finite] @ values[finite]
    for key in np.flatnonzero(~finite):
        seen = scores[:, key] != -np.inf
        sums[seen] += weights[seen, key, None] * values[key]
    return np.where(total == 0, 0, sums / total), (peak + np.log(total))[:, 0]
