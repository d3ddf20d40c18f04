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
        names = ("q", "k", "v", "mask", "out") if self.problem.mask else ("q", "k", "v", "out")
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
        q = inputs.q.to_numpy(problem.q)
        k = inputs.k.to_numpy(problem.k)
        v = inputs.v.to_numpy(problem.v)
        result = out.to_numpy(problem.out)
        log_sums = lse.to_numpy().reshape(q.shape[:3]) if lse else np.empty(q.shape[:3])
        with np.errstate(all="ignore"):
            for b, h in np.ndindex(problem.batch, problem.heads):
                keys = k[b, h // problem.group].astype(np.float64)
                values = v[b, h // problem.group].astype(np.float64)
                for first in range(0, problem.queries, self.rows_at_once):
                    rows = slice(first, min(first + self.rows_at_once, problem.queries))
                    scores = problem.scale * (q[b, h, rows].astype(np.float64) @ keys.T)
                    scores = self._hide(scores, inputs, b, h, rows)
                    result[b, h, rows], log_sums[b, h, rows] = _weigh(scores, values)

    def _hide(self, scores: Floats, inputs: Inputs, b: int, h: int, rows: slice) -> Floats:
        """The scores with the mask added and -inf for every hidden key."""
        problem = self.problem
        length = problem.keys if inputs.kv_lengths is None else inputs.kv_lengths[b]
        offset = length - problem.queries if inputs.q_offsets is None else inputs.q_offsets[b]
        p = np.arange(rows.start, rows.stop)[:, None] + offset
        j = np.arange(problem.keys)[None, :]
        left, right = problem.window
        visible: NDArray[Any] = j < length
        if problem.causal:
            visible = visible & (j <= p)
        if left is not None:
            visible = visible & (j >= p - left)
        if right is not None:
            visible = visible & (j <= p + right)
        if inputs.mask:
            mask = inputs.mask.to_numpy(problem.mask)[b, h, rows]
            if mask.dtype == np.bool_:
                visible = visible & mask
            else:
                addend = mask.astype(np.float64)
                visible = visible & (addend != -np.inf)
                scores = scores + addend
        return np.where(visible, scores, -np.inf)


def _weigh(scores: Floats, values: Floats) -> tuple[Floats, Floats]:
    """Softmax times values, and the log of the denominator."""
    peak = scores.max(axis=1, keepdims=True, initial=-np.inf)
    peak[peak == -np.inf] = 0
    weights = np.exp(scores - peak)
    total = weights.sum(axis=1, keepdims=True)
    # A zero weight would not keep a hidden NaN out of a matrix product.
    finite = np.isfinite(values).all(axis=1)
    sums = weights[:, finite] @ values[finite]
    for key in np.flatnonzero(~finite):
        seen = scores[:, key] != -np.inf
        sums[seen] += weights[seen, key, None] * values[key]
    return np.where(total == 0, 0, sums / total), (peak + np.log(total))[:, 0]
