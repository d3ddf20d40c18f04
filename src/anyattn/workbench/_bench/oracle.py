"""Holds results against float64: whole where that is quick, otherwise at sampled places."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn.masks import Mask
from anyattn.workbench._bench.workload import SCALES, Runnable, Workload

MOST_SCORES = 1 << 22
MOST_TRAINING_SCORES = 1 << 27

_FLOAT32_BOUND = 3e-6
_FLOAT64_BOUND = 1e-12
_ROWS = 32
_FEWEST_PLACES = 6
_MOST_PLACES = 64
_MOST_HEADS = 1024
_MOST_WIDENED = 1 << 25
"""Elements of K and V that the rows spread over the heads may cost."""
_OPTIONS_OF_ANY_ROW = {"causal", "window", "mask", "kv_indices", "softcap", "alibi_slopes", *SCALES}

_Place = tuple[slice, slice, slice]


def relative_error(result: NDArray[Any], exact: NDArray[np.float64]) -> float:
    """`norm(result - exact) / norm(exact)`; infinite unless NaNs and infinities fall alike."""
    if result.shape != exact.shape:
        return math.inf
    with np.errstate(all="ignore"):
        result = result.astype(np.float64)
        finite = np.isfinite(exact)
        if not np.array_equal(np.isfinite(result), finite):
            return math.inf
        result, exact = result[finite], exact[finite]
        # Squares of very large or very small values would leave float64's range.
        unit = np.abs(exact).max(initial=0)
        if unit == 0:
            return math.inf if result.any() else 0.0
        return math.sqrt(np.square((result - exact) / unit).sum() / np.square(exact / unit).sum())


def error_bound(dtype: np.dtype[Any], exact: NDArray[np.float64]) -> float:
    """The error that anyattn promises not to pass on unit normal inputs."""
    if dtype.itemsize == 8:
        return _FLOAT64_BOUND
    if dtype.itemsize == 4:
        return _FLOAT32_BOUND
    with np.errstate(all="ignore"):
        rounded = exact.astype(dtype).astype(np.float64)
    in_range = np.isfinite(rounded)
    # Sums are kept in float32, so an answer that happens to round well cannot demand more.
    return max(2 * relative_error(rounded[in_range], exact[in_range]), _FLOAT32_BOUND)


def exact_result(workload: Workload, backend: str | None = "reference") -> NDArray[np.float64]:
    """With a training step's gradients, or its tangent, behind it in one flat array."""
    if workload.grad_out is None and not workload.tangents:
        return np.asarray(workload.with_options(backend=backend, out_dtype="float64").call()())
    from anyattn.workbench._bench import tensors

    arrays = (workload.q, workload.k, workload.v, *workload.tangents)
    q, k, v, *tangents = (it.astype(np.float64) for it in arrays)
    wide = replace(workload, q=q, k=k, v=v, tangents=tuple(tangents), device="cpu")
    if workload.grad_out is not None:
        wide = replace(wide, grad_out=workload.grad_out.astype(np.float64))
    step = tensors.ours(wide.with_options(backend=backend))
    return step.read(step.call())


class WrongOutput(Exception):
    def __init__(self, error: float, allowed: float) -> None:
        super().__init__(f"error {error:.1e} against float64, allowed {allowed:.1e}")
        self.error = error


class Check:
    def __init__(self, workload: Workload) -> None:
        self._workload, self._places = workload, _sampled_places(workload)
        self._last_group = _last_group(workload)
        self.is_sampled = bool(self._places or self._last_group)
        if self._places:
            self._exact = _joined([exact_result(_part(workload, it)) for it in self._places])
        elif self._last_group:  # The reference back end would take minutes.
            self._exact = exact_result(self._last_group, None)
        else:
            self._exact = exact_result(workload)
        out = np.dtype(np.float32) if workload.is_quantised else workload.q.dtype
        # Rounding a score moves its weight in proportion to the score's size. In 16 bits, the
        # backward pass starts from a rounded output, and may round the scores' gradients.
        growth = (
            workload.score_deviation if out.itemsize > 2 else 1 + (workload.grad_out is not None)
        )
        self.bound = error_bound(out, self._exact) * growth

    def passed(self, runnable: Runnable, allowance: float = 1.0) -> float:
        """The error of one call. Raises `WrongOutput` past `allowance` times the bound."""
        runnable.before_turn()
        call = runnable.checked[1] if runnable.checked else runnable.call
        error = self.error(runnable.read(call()))
        if not error <= self.bound * allowance:
            raise WrongOutput(error, self.bound * allowance)
        return error

    def error(self, result: NDArray[Any]) -> float:
        if not self.is_sampled:
            return relative_error(result, self._exact)
        if not np.isfinite(result).all():
            return math.inf
        if self._last_group:
            return relative_error(self._of_last_group(result), self._exact)
        if result.shape != (*self._workload.q.shape[:3], self._workload.v.shape[3]):
            return math.inf
        places, exact = self._places, self._exact
        # A row that was never written is likely to be zeros. So is one that sees no key, and
        # those come first.
        if len(blank := np.argwhere(~result.any(axis=3))):
            last = _place(*blank[blank[:, 2].argmax()].tolist())
            places, exact = (
                [*places, last],
                _joined([exact, exact_result(_part(self._workload, last))]),
            )
        return relative_error(_joined([result[place] for place in places]), exact)

    def _of_last_group(self, result: NDArray[Any]) -> NDArray[Any]:
        """It is the end of the output, and of each gradient."""
        q, k, v = self._workload.q, self._workload.k, self._workload.v
        sizes = (q.size // q.shape[3] * v.shape[3], q.size, k.size)
        parts = np.split(result, np.cumsum(sizes))
        return _joined([it.reshape(k.shape[0] * k.shape[1], -1)[-1] for it in parts])


def _last_group(workload: Workload) -> Workload | None:
    """Of a long training step, the last key/value head with its query heads."""
    q, k, v, grad_out = workload.q, workload.k, workload.v, workload.grad_out
    if grad_out is None or workload.options.keys() - {"causal", "window"}:
        return None
    if math.prod(q.shape[:3]) * k.shape[2] <= MOST_TRAINING_SCORES:
        return None
    group, last = np.s_[-1:, -(q.shape[1] // k.shape[1]) :], np.s_[-1:, -1:]
    return replace(workload, q=q[group], k=k[last], v=v[last], grad_out=grad_out[group])


def _sampled_places(workload: Workload) -> list[_Place]:
    """Runs of rows from the very first to the very last, and a row a head; none to check all."""
    others = workload.options.keys() - _OPTIONS_OF_ANY_ROW
    if isinstance(workload.options.get("mask_mod"), Mask):  # It follows a part's positions.
        others.remove("mask_mod")
    if others or workload.grad_out is not None or workload.tangents:
        return []
    (batch, heads, queries, head_size), (keys, value_size) = workload.q.shape, workload.v.shape[2:]
    # Widening a head's K and V costs about as much as a run of rows does.
    if batch * heads * keys * (queries + _ROWS) <= MOST_SCORES:
        return []
    count = min(max(MOST_SCORES // (2 * _ROWS * keys), _FEWEST_PLACES), _MOST_PLACES)
    last = (batch - 1, heads - 1, max(queries - _ROWS, 0))
    random = np.random.default_rng(0)
    drawn = random.integers(0, last, (count - 2, 3), endpoint=True).tolist()
    runs = [_place(b, h, row, _ROWS) for b, h, row in sorted({(0, 0, 0), last, *map(tuple, drawn)})]
    count = min(batch * heads, _MOST_HEADS, _MOST_WIDENED // (keys * (head_size + value_size)))
    return runs + [
        _place(index // heads, index % heads, int(random.integers(queries)))
        for index in (step * batch * heads // count for step in range(count))
    ]


def _place(entry: int, head: int, row: int, rows: int = 1) -> _Place:
    return slice(entry, entry + 1), slice(head, head + 1), slice(row, row + rows)


def _part(workload: Workload, place: _Place) -> Workload:
    (entry, head, rows), q, k, v = place, workload.q, workload.k, workload.v
    kv_head = head.start // (q.shape[1] // k.shape[1])
    kv_place = (entry, slice(kv_head, kv_head + 1))
    options = {**workload.options, "q_offset": k.shape[2] - q.shape[2] + rows.start}
    if "mask" in options:
        options["mask"] = np.broadcast_to(options["mask"], (*q.shape[:3], k.shape[2]))[place]
    if "kv_indices" in options:
        options["kv_indices"] = options["kv_indices"][(*kv_place, rows)]
    if "alibi_slopes" in options:
        options["alibi_slopes"] = options["alibi_slopes"][head]
    for name, where in zip(SCALES, (place, kv_place, kv_place), strict=True):
        if np.ndim(options.get(name, 1)):
            options[name] = options[name][where]
    return replace(workload, q=q[place], k=k[kv_place], v=v[kv_place], options=options)


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate([part.ravel() for part in parts])
