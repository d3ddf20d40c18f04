"""Attention in plain float64 NumPy, for checking.

It shares no position, block or softmax logic with the other back ends, so that it can catch them.
It holds the scores of only a few query rows at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from inspect import getsource
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyattn._backends.protocol import (
    COMMON_OPTIONS,
    Backend,
    Explanation,
    Gradients,
    KernelReport,
    Residuals,
    Tiles,
    why_not_differentiable,
)
from anyattn._core.arrays import Array
from anyattn._core.errors import InputError
from anyattn._expr.derive import derive, derive_by_tables
from anyattn._expr.evaluate import evaluate, steps
from anyattn._expr.nodes import Function
from anyattn._problem.dropout import dropout_of, kept
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments

Floats = NDArray[np.float64]

_SCORES_AT_ONCE = 1 << 20


def plan(problem: Problem, tiles: Tiles) -> ReferencePlan:
    return ReferencePlan(problem, tiles.block_q or max(1, _SCORES_AT_ONCE // max(problem.keys, 1)))


def inspect(problem: Problem, tiles: Tiles, target: str | None) -> KernelReport:
    if target is not None:
        raise InputError('the "reference" back end is not compiled, so it takes no target')
    return KernelReport(
        backend="reference",
        target="NumPy",
        kernel="float64",
        plan={"rows at once": str(plan(problem, tiles).rows_at_once)},
        code={"python": getsource(ReferencePlan)},
    )


BACKEND = Backend(
    name="reference",
    options=COMMON_OPTIONS | {"score_mod", "dropout_p", "kv_indices"},
    beyond_limits=why_not_differentiable,
    plan=plan,
    inspect=inspect,
    has_tiles=False,
)


class _Rows(NamedTuple):
    """A few query rows of one head, with all the keys of their sequence."""

    q_place: tuple[Any, ...]
    k_place: tuple[Any, ...]
    score_place: tuple[Any, ...]
    queries: Floats
    keys: Floats
    values: Floats
    scores: Floats
    slopes: list[Any]
    """The derivatives of softcap and of score_mod."""
    leaves: dict[str, Any]
    """What score_mod was given."""
    gains: Any
    """What dropout multiplies the weights by."""
    sink: float

    @property
    def visible(self) -> Any:
        return self.scores != -np.inf


@dataclass(frozen=True)
class ReferencePlan:
    problem: Problem
    rows_at_once: int

    def explain(self, inputs: Arguments) -> Explanation:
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

    def run(
        self, inputs: Arguments, out: Array, lse: Array | None, stats: Array | None = None
    ) -> None:
        result = out.to_numpy(self.problem.out)
        log_sums = lse.to_numpy().reshape(result.shape[:3]) if lse else np.empty(result.shape[:3])
        if stats:  # The backward pass below computes everything again.
            stats.to_numpy()[...] = 0
        if inputs.q_lengths is not None:
            result[...], log_sums[...] = 0, -np.inf
        with np.errstate(all="ignore"):
            for rows in self._runs_of_rows(inputs):
                weights, _, log_sums[rows.q_place] = _softmax(rows.scores, rows.sink)
                result[rows.q_place] = _product(weights * rows.gains, rows.values, rows.visible)

    def backward(self, inputs: Arguments, residuals: Residuals, gradients: Gradients) -> None:
        out, grad_out = residuals.out.to_numpy(), residuals.grad_out.to_numpy()
        named = gradients._replace(tables=())._asdict()
        totals = {name: array.to_numpy() for name, array in named.items() if array}
        learned = {slot: array for slot, array in enumerate(gradients.tables) if array}
        tables = {slot: np.zeros(array.form.shape) for slot, array in learned.items()}
        with np.errstate(all="ignore"):
            for rows in self._runs_of_rows(inputs):
                weights, sink_weights, log_sums = _softmax(rows.scores, rows.sink)
                is_empty, visible = (log_sums == -np.inf)[:, None], rows.visible
                upstream = np.where(is_empty, 0, grad_out[rows.q_place].astype(np.float64))
                delta = (upstream * out[rows.q_place].astype(np.float64)).sum(1, keepdims=True)
                if residuals.grad_lse:
                    grad_lse = residuals.grad_lse.to_numpy()[rows.q_place].astype(np.float64)
                    delta -= np.where(is_empty, 0, grad_lse)
                kept_weights = np.where(visible, weights * rows.gains, 0)
                of_final = weights * (rows.gains * (upstream @ rows.values.T) - delta)
                of_addend = np.where(visible, of_final * rows.slopes[1], 0)
                of_product = np.where(visible, of_addend * rows.slopes[0], 0) * self.problem.scale
                for name, place, real in (
                    ("q", rows.q_place, _product(of_product, rows.keys, visible)),
                    ("k", rows.k_place, _product(of_product.T, rows.queries, visible.T)),
                    ("v", rows.k_place, _product(kept_weights.T, upstream, visible.T)),
                ):
                    scale = self._scale(inputs, name, place)
                    totals[name][place] += np.where(real == 0, 0, real * scale)
                for name in totals.keys() & {"mask", "bias"}:
                    # Unlike +=, this adds once for each of a broadcast element's uses.
                    np.add.at(totals[name], rows.score_place, of_addend)
                if "sinks" in totals:
                    totals["sinks"][rows.q_place] = -sink_weights * delta
                if "alibi_slopes" in totals:
                    b, h, i, j = rows.score_place
                    distances = np.abs(i + rows.leaves["offset"] - j)
                    totals["alibi_slopes"][b, h] -= (of_addend * distances).sum()
                if tables:
                    _add_to_tables(tables, inputs.score_mod, rows, of_final)
        for slot, array in learned.items():
            array.to_numpy()[...] = tables[slot]

    def _runs_of_rows(self, inputs: Arguments) -> Iterator[_Rows]:
        problem, dropout = self.problem, dropout_of(inputs)
        sinks = inputs.sinks and inputs.sinks.to_numpy(problem.options.sinks)
        for b, h in np.ndindex(problem.batch, problem.heads):
            (q_entry, q_rows), (k_entry, k_rows) = self._places(inputs, b)
            k_place = (k_entry, h // problem.group, k_rows)
            keys, values = (self._real_values(inputs, name, k_place) for name in "kv")
            offset = len(k_rows) - len(q_rows) if inputs.q_offset is None else inputs.q_offset[b]
            sink = -np.inf if sinks is None else float(sinks[b, h])
            for first in range(0, len(q_rows), self.rows_at_once):
                i, j = np.ogrid[first : min(first + self.rows_at_once, len(q_rows)), : len(keys)]
                q_place = (q_entry, h, q_rows[i[:, 0]])
                queries = self._real_values(inputs, "q", q_place)
                products = problem.scale * (queries @ keys.T)
                scores, slopes, leaves = self._modify(products, inputs, b, h, i, offset)
                gains = kept(dropout, b, h, i, j) * dropout.gain if dropout else 1
                places = (q_place, k_place, (b, h, i, j))
                yield _Rows(*places, queries, keys, values, scores, slopes, leaves, gains, sink)

    def _places(self, inputs: Arguments, b: int) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
        """The batch and row indices of one sequence's queries, and of its keys."""
        problem, of_q, of_k = self.problem, inputs.cu_seqlens_q, inputs.cu_seqlens_k
        q_entry, q_span = (b, [problem.queries]) if of_q is None else (0, of_q[b : b + 2])
        k_entry, k_span = (b, [problem.keys]) if of_k is None else (0, of_k[b : b + 2])
        rows, keys = np.arange(*q_span), np.arange(*k_span)
        if inputs.q_lengths is not None:
            rows = rows[: inputs.q_lengths[b]]
        if inputs.kv_lengths is not None:
            keys = keys[: inputs.kv_lengths[b]]
        if inputs.block_table is None:
            return (q_entry, rows), (k_entry, keys)
        page, slot = np.divmod(keys, problem.k.shape[2])
        return (q_entry, rows), (inputs.block_table[b, page], slot)

    def _real_values(self, inputs: Arguments, tensor: str, place: tuple[Any, ...]) -> Floats:
        stored = getattr(inputs, tensor).to_numpy(getattr(self.problem, tensor))
        values: Floats = stored[place].astype(np.float64) * self._scale(inputs, tensor, place)
        return values

    def _scale(self, inputs: Arguments, tensor: str, place: tuple[Any, ...]) -> Any:
        scale = getattr(inputs, f"{tensor}_scale")
        form = getattr(self.problem.options, f"{tensor}_scale")
        return scale.to_numpy(form)[place].astype(np.float64) if scale else 1

    def _modify(
        self, scores: Floats, inputs: Arguments, b: int, h: int, i: Any, offset: Any
    ) -> tuple[Floats, list[Any], dict[str, Any]]:
        """The final scores of rows `i`, with -inf for every hidden key; the slopes; the leaves."""
        slopes: list[Any] = [1, 1]
        problem = self.problem
        p, j = i + offset, np.arange(scores.shape[1])[None, :]
        if inputs.softcap is not None:
            scores = inputs.softcap * np.tanh(scores / inputs.softcap)
            slopes[0] = 1 - (scores / inputs.softcap) ** 2
        if inputs.alibi_slopes:
            slope = float(inputs.alibi_slopes.to_numpy(problem.options.alibi_slopes)[b, h])
            scores = scores - slope * np.abs(p - j)
        left, right = problem.window
        visible: NDArray[Any] = np.ones(scores.shape, bool)
        if problem.causal:
            visible &= j <= p
        if left is not None:
            visible &= j >= p - left
        if right is not None:
            visible &= j <= p + right
        if inputs.kv_indices:
            lists = inputs.kv_indices.to_numpy(problem.options.kv_indices)[b, h // problem.group]
            visible &= np.array([np.isin(j[0], lists[row]) for row in i[:, 0]])
        for name, form in problem.masks.items():
            mask = getattr(inputs, name).to_numpy(form)[b, h, i[:, 0], : j.size]
            if mask.dtype == np.bool_:
                visible &= mask
            else:
                addend = mask.astype(np.float64)
                visible &= addend != -np.inf
                total = scores + addend
                # Finite numbers never add up to the -inf that hides a key.
                finite = np.isfinite(scores) & np.isfinite(addend)
                scores = np.where(finite, np.nan_to_num(total), total)
        leaves = {"score": scores, "b": b, "h": h, "q": i, "kv": j, "offset": offset}
        if inputs.mask_mod:
            visible &= evaluate(inputs.mask_mod, leaves, visible)
        if function := inputs.score_mod:
            scores = evaluate(function, leaves, visible)
            if problem.training:
                derivative = function._replace(expression=derive(function.expression))
                slopes[1] = evaluate(derivative, leaves, visible)
        return np.where(visible, scores, -np.inf), slopes, leaves


def _add_to_tables(sums: dict[int, Floats], function: Function, rows: _Rows, upstream: Any) -> None:
    expression, slopes = derive_by_tables(function.expression, tuple(sums))
    values = steps(function._replace(expression=expression), rows.leaves, False)
    counts = rows.visible & (upstream != 0)
    for lookup, slope in slopes.items():
        node = expression.nodes[lookup]
        place = tuple(np.broadcast_to(values[at], counts.shape)[counts] for at in node.arguments)
        np.add.at(sums[node.slot], place, (upstream * values[slope])[counts])


def _softmax(scores: Floats, sink: float) -> tuple[Floats, Floats, Floats]:
    """The weights of the keys and of the sink, and the log of the denominator."""
    row_max = scores.max(axis=1, keepdims=True, initial=sink)
    row_max[row_max == -np.inf] = 0
    weights, sink_weights = np.exp(scores - row_max), np.exp(sink - row_max)
    row_sum = weights.sum(axis=1, keepdims=True) + sink_weights
    divisor = np.where(row_sum == 0, 1, row_sum)
    return weights / divisor, sink_weights / divisor, (row_max + np.log(row_sum))[:, 0]


def _product(weights: Floats, rows: Floats, visible: Any) -> Floats:
    """`weights @ rows` over the visible pairs: a zero weight would not keep out a hidden NaN."""
    finite = np.isfinite(rows).all(axis=1)
    sums: Floats = weights[:, finite] @ rows[finite]
    for row in np.flatnonzero(~finite):
        seen = visible[:, row]
        sums[seen] += weights[seen, row, None] * rows[row]
    return sums
