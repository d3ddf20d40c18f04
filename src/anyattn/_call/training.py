"""The two halves of a differentiable call, for a framework's autograd to join.

Both are called with the framework's gradient recording off.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from anyattn._backends.protocol import Gradients, Results
from anyattn._call.adapters import framework_of
from anyattn._call.parsing import borrow
from anyattn._call.preparing import Call, prepare_call
from anyattn._core.arrays import Array
from anyattn._core.dtypes import FLOATING, DType
from anyattn._core.errors import InputError
from anyattn._problem.options import Arguments
from anyattn._problem.sequences import is_known, rows_of
from anyattn._problem.shapes import as_bhsd, broadcast_to_scores


def forward(arguments: Arguments) -> tuple[Any, Any, Any]:
    """Returns `(out, lse, stats)`. The stats are each row's peak and total, for `backward`.

    They are kept apart because one log-sum-exp loses the total when the scores are large.
    """
    problem, plan, inputs, _ = _prepare(arguments)
    q = arguments.q
    framework, rows = framework_of("q", q), problem.lse_shape
    assert rows
    out = framework.allocate(problem.out.dtype, problem.out_shape, problem.q.device)
    lse = framework.allocate(problem.sum_dtype, rows, problem.q.device)
    stats = framework.allocate(problem.sum_dtype, (*rows, 2), problem.q.device)
    plan.run(inputs, out, lse, stats)
    return framework.finish(out, q), framework.finish(lse, q), framework.finish(stats, q)


def backward(
    arguments: Arguments,
    *,
    out: Any,
    stats: Any,
    grad_out: Any,
    grad_lse: Any = None,
    wanted: Collection[str] = (),
    into: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The gradients of q, k and v, and of those of mask, bias and sinks that are `wanted`.

    Each is contiguous, shaped like its input, and in the type of the sums. On a GPU those of q, k
    and v are written once, and so have their inputs' types. `into` holds such arrays, zeroed, for a
    caller whose framework allocates them.
    """
    call = _prepare(arguments)
    problem, layout, rows = call.problem, str(arguments.layout), call.problem.lse_shape
    assert rows
    results = Results(
        _checked("out", out, problem.out_shape, layout),
        _checked("stats", stats, (*rows, 2), "bhsd", call),
        _checked("grad_out", grad_out, problem.out_shape, layout),
        None if grad_lse is None else _checked("grad_lse", grad_lse[..., None], (*rows, 1), "bhsd"),
    )
    sums = _Sums(call, arguments.q, layout, into or {})
    parts = {name: sums.for_tensor(name) for name in "qkv"}
    for name in wanted:
        parts[name] = sums.for_sinks() if name == "sinks" else sums.for_mask(name)
    call.plan.backward(call.inputs, results, Gradients(**parts))
    return sums.finish()


def _prepare(arguments: Arguments) -> Call:
    if arguments.out is not None:
        raise InputError("out cannot be given to a call that needs gradients")
    return prepare_call(arguments._replace(return_lse=True), training=True)


def _checked(
    name: str, value: Any, shape: tuple[int, ...], layout: str, own: Call | None = None
) -> Array:
    """With `own`, the array must have that call's type of sums, and a contiguous last axis."""
    array = borrow(name, value)
    form = array.form
    is_right = form.dtype in FLOATING
    if own:
        is_right = form.dtype == own.problem.sum_dtype and (
            0 in shape or form.strides[-1] == form.dtype.size
        )
    if form.shape != shape or not is_right:
        raise InputError(
            f"{name} must be floating and shaped {shape}, got {form.dtype} {form.shape}"
        )
    return array._replace(form=as_bhsd(form, layout))


class _Sums:
    """Zeroed arrays for a back end to add gradients to."""

    def __init__(self, call: Call, like: Any, layout: str, given: Mapping[str, Any]) -> None:
        self._problem, self._inputs = call.problem, call.inputs
        self._like, self._layout, self._given = like, layout, given
        self._framework = framework_of("q", like)
        self._totals: dict[str, Array] = {}
        self._by_row: dict[str, Array] = {}

    def for_tensor(self, name: str) -> Array:
        dtype, shape, _, device = getattr(self._inputs, name).form
        total = self._total(name, shape, None if device == "cpu" else dtype)
        return total._replace(form=as_bhsd(total.form, self._layout))

    def for_mask(self, name: str) -> Array:
        """Broadcast like the mask itself, unless it is broadcast along the keys."""
        problem = self._problem
        shape, scores = getattr(self._inputs, name).form.shape, problem.masks[name].shape
        total = self._total(name, shape)
        if shape[-1:] not in ((), (1,)):
            cut = problem.ragged is not None
            return total._replace(form=broadcast_to_scores(name, total.form, scores, cut=cut))
        # Tasks take turns key by key, so here each row needs a sum of its own.
        rows = int(rows_of(problem, self._inputs).max(initial=0))
        by_row = self._by_row[name] = self._zeros((*scores[:2], rows, 1))
        return by_row._replace(
            form=by_row.form._replace(
                shape=(*scores[:2], rows, scores[3]), strides=(*by_row.form.strides[:3], 0)
            )
        )

    def for_sinks(self) -> Array:
        assert self._inputs.sinks
        self._total("sinks", self._inputs.sinks.form.shape)
        assert self._problem.lse_shape
        by_row = self._zeros((*self._problem.lse_shape, 1))
        self._by_row["sinks"] = by_row._replace(form=as_bhsd(by_row.form, "bhsd"))
        return self._by_row["sinks"]

    def finish(self) -> dict[str, Any]:
        for name, by_row in self._by_row.items():
            rows, total = _on_host(by_row).astype(np.float64), _on_host(self._totals[name])
            if name == "sinks":
                rows = self._by_sequence(rows[..., 0])
            _sum_into(total, rows)
            if self._problem.q.device != "cpu":
                tensor = self._totals[name].owner
                tensor.copy_(tensor.new_tensor(total))
        return {
            name: self._framework.finish(total, self._like) for name, total in self._totals.items()
        }

    def _by_sequence(self, rows: Any) -> Any:
        bounds = self._inputs.cu_seqlens_q
        if bounds is None:
            return rows.sum(axis=2)
        bounds = bounds if is_known(bounds) else _on_host(bounds)
        sums = [rows[0, :, start:stop].sum(axis=1) for start, stop in pairwise(bounds)]
        return np.reshape(sums, (len(sums), rows.shape[1]))

    def _total(self, name: str, shape: tuple[int, ...], dtype: DType | None = None) -> Array:
        given = self._given.get(name)
        self._totals[name] = self._zeros(shape, dtype) if given is None else borrow(name, given)
        return self._totals[name]

    def _zeros(self, shape: tuple[int, ...], dtype: DType | None = None) -> Array:
        problem = self._problem
        return self._framework.zeros(dtype or problem.sum_dtype, shape, problem.q.device)


def _on_host(array: Array) -> Any:
    return array.to_numpy() if array.form.device == "cpu" else array.owner.cpu().numpy()


def _sum_into(total: Any, terms: Any) -> None:
    """Sums over the axes along which `total` is broadcast. It may be longer along the others."""
    padded = total[(None,) * (terms.ndim - total.ndim)]
    sums = terms.sum(axis=tuple(np.flatnonzero(np.equal(padded.shape, 1))), keepdims=True)
    padded[tuple(map(slice, sums.shape))] = sums
