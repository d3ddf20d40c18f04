"""The two halves of a differentiable call, for a framework's autograd to join.

Both are called with the framework's gradient recording off. As in inference, a structure that has
been seen before goes straight to the native entry, and any other call is validated in Python.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from anyattn._backends.cpu.entry import Frame, give_back, raise_any_fault, take_frame
from anyattn._backends.cpu.kernels import Kernels
from anyattn._backends.dispatch import by_structure
from anyattn._backends.protocol import Gradients, Residuals
from anyattn._call.adapters import Framework, framework_of
from anyattn._call.inference import SETTINGS, remember
from anyattn._call.parsing import borrow, parsed
from anyattn._call.preparing import Call, prepare_call
from anyattn._core.arrays import Array
from anyattn._core.dtypes import FLOATING, DType
from anyattn._core.errors import InputError
from anyattn._expr.nodes import table_name
from anyattn._jit.runtime.threads import get_num_threads
from anyattn._problem.model import Problem
from anyattn._problem.options import Arguments
from anyattn._problem.sequences import is_known, rows_of
from anyattn._problem.shapes import as_bhsd, broadcast_to_scores


def forward(given: Arguments, into: tuple[Any, Any, Any] | None = None) -> tuple[Any, Any, Any]:
    """Returns `(out, lse, stats)`, which a caller whose framework allocates them gives as `into`.

    Without `return_lse`, the lse may be None. The stats are `row_max` and `row_sum`, for
    `backward`: one log-sum-exp loses the sum when the scores are large.
    """
    native = _Native(given)
    key = native.key and ("forward", native.key)
    if warm := by_structure.get(key):
        kernels, make_out, make_sums = warm
        shape, rows = native.frame.result_shapes()
        out, lse, stats = into or (make_out(shape), None, make_sums((*rows, 2)))
        if lse is None and given.return_lse:
            lse = make_sums(rows)
        if native.frame.place("stats", stats) and native.run(kernels, out, lse, stats):
            return out, lse, stats
    native.release()

    problem, plan, inputs, _ = call = prepare(native.arguments)
    framework = framework_of("q", given.q)
    if key and (native_plan := call.native_plan):
        makers = map(framework.maker, (problem.out.dtype, problem.sum_dtype))
        remember(key, (native_plan.kernels, *makers))
    if into:
        plan.run(inputs, *map(borrow, ("out", "lse", "stats"), into))
        return into
    out, lse, stats = allocate_results(problem, framework)
    plan.run(inputs, out, lse, stats)
    out, lse, stats = (framework.finish(result, given.q) for result in (out, lse, stats))
    return out, lse, stats


def allocate_results(problem: Problem, framework: Framework) -> tuple[Array, Array, Array]:
    """`(out, lse, stats)` of a training problem."""
    device, rows = problem.q.device, problem.lse_shape
    assert rows
    return (
        framework.allocate(problem.out.dtype, problem.out_shape, device),
        framework.allocate(problem.sum_dtype, rows, device),
        framework.allocate(problem.sum_dtype, (*rows, 2), device),
    )


def backward(
    given: Arguments,
    *,
    out: Any,
    stats: Any,
    grad_out: Any,
    grad_lse: Any = None,
    wanted: Collection[str] = (),
    into: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The gradients of q, k and v, and of the options and `table_name`s that are `wanted`.

    Each is contiguous, shaped like its input, and in the type of the sums. On a GPU those of q, k
    and v are written once, and so have their inputs' types. `into` holds such arrays, zeroed, for a
    caller whose framework allocates them.
    """
    native = _Native(given)
    grad_lse = None if grad_lse is None else grad_lse[..., None]
    # How the gradient of an option is summed depends on its shape, which Python must look at.
    key = None if wanted else native.place_residuals(out, stats, grad_out, grad_lse)
    if warm := by_structure.get(key):
        kernels, zeros = warm
        q, k, v = given[:3]
        gradients = dict(into or {"q": zeros(q.shape), "k": zeros(k.shape), "v": zeros(v.shape)})
        owners = (out, stats, grad_out, grad_lse, gradients)
        if native.place_gradients(gradients) and native.run(kernels, None, None, owners):
            return gradients
    native.release()

    problem, plan, inputs, _ = call = prepare(native.arguments)
    layout, rows = str(given.layout), problem.lse_shape
    assert rows
    residuals = Residuals(
        checked("out", out, problem.out_shape, layout),
        checked("stats", stats, (*rows, 2), "bhsd", call),
        checked("grad_out", grad_out, problem.out_shape, layout),
        None if grad_lse is None else checked("grad_lse", grad_lse, (*rows, 1), "bhsd"),
    )
    sums = _Sums(call, given.q, layout, into or {})
    parts: dict[str, Any] = {name: sums.for_tensor(name) for name in "qkv"}
    parts |= {name: sums.for_mask(name) for name in problem.masks if name in wanted}
    if "sinks" in wanted:
        parts["sinks"] = sums.for_sinks()
    if "alibi_slopes" in wanted:
        parts["alibi_slopes"] = sums.for_slopes()
    if inputs.score_mod:
        parts["tables"] = sums.for_tables(wanted)
    if key and (native_plan := call.native_plan):
        zeros = framework_of("q", given.q).maker(problem.sum_dtype, zeroed=True)
        remember(key, (native_plan.backward_kernels(residuals, Gradients(**parts)), zeros))
    plan.backward(inputs, residuals, Gradients(**parts))
    return sums.finish()


class _Native:
    """A call that has been read into a frame. `key` is None if only Python can take it."""

    __slots__ = ("arguments", "frame", "key", "values")
    frame: Frame

    def __init__(self, given: Arguments) -> None:
        self.frame = frame = take_frame()
        frame.take_gradients(True)
        self.arguments = given
        self.values: list[Any] | None = None
        structure = frame.read(given)
        if type(structure) is int and structure:
            self.arguments = parsed(given, structure)
            structure, self.values = frame.read_parsed(self.arguments)
        # If q had to be borrowed, so would the results, which are of its kind.
        is_read = type(structure) is bytes and type(self.arguments.q) is not Array
        self.key = (structure, self.arguments[SETTINGS]) if is_read else None

    def place_residuals(self, out: Any, stats: Any, grad_out: Any, grad_lse: Any) -> Any:
        """The key of the backward kernels, or None."""
        if self.key is None:
            return None
        place, (shape, rows) = self.frame.place, self.frame.result_shapes()
        is_bshd = self.arguments.layout == "bshd"
        structures = [
            place("out", out, is_bshd) * (out.shape == shape),
            place("stats", stats) * (stats.shape == (*rows, 2)),
            place("grad_out", grad_out, is_bshd) * (grad_out.shape == shape),
        ]
        if grad_lse is not None:
            structures.append(place("grad_lse", grad_lse) * (grad_lse.shape == (*rows, 1)))
        return ("backward", self.key, *structures) if all(structures) else None

    def place_gradients(self, gradients: Mapping[str, Any]) -> bool:
        place, is_bshd = self.frame.place, self.arguments.layout == "bshd"
        return bool(
            place("grad_q", gradients["q"], is_bshd)
            and place("grad_k", gradients["k"], is_bshd)
            and place("grad_v", gradients["v"], is_bshd)
        )

    def run(self, kernels: Kernels, out: Any, lse: Any, placed: object) -> bool:
        """Says whether the call was accepted. If so it has run, and the frame is released."""
        frame, arguments, launch = self.frame, self.arguments, (get_num_threads(), out, lse)
        status = frame.launch(kernels.address, *launch)
        if status and not frame.finish(status, kernels, launch, (self, placed), arguments.q):
            return False
        self.release()
        if self.values:
            raise_any_fault(arguments, self.values)
        return True

    def release(self) -> None:
        self.frame.take_gradients(False)
        give_back(self.frame)


def prepare(arguments: Arguments) -> Call:
    if arguments.out is not None:
        raise InputError("out cannot be given to a call that needs gradients")
    return prepare_call(arguments._replace(return_lse=True), training=True)


def checked(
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
        self._for_the_host: list[str] = []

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
            cut = problem.is_ragged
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

    def for_slopes(self) -> Array:
        shape = self._problem.batch, self._problem.heads
        total = self._learned("alibi_slopes", self._inputs.alibi_slopes)
        if self._problem.q.device == "cpu":
            return self._by_row.setdefault("alibi_slopes", self._zeros(shape))
        strides = tuple(step * total.form.dtype.size for step in total.owner.expand(shape).stride())
        return total._replace(form=total.form._replace(shape=shape, strides=strides))

    def for_tables(self, wanted: Collection[str]) -> tuple[Array | None, ...]:
        tables = self._inputs.score_mod.tables
        named = {table_name("score_mod", slot): table for slot, table in enumerate(tables)}
        totals = {name: self._learned(name, it) for name, it in named.items() if name in wanted}
        return tuple(map(totals.get, named)) if totals else ()

    def _learned(self, name: str, table: Array) -> Array:
        if table.form.device != self._problem.q.device:
            self._for_the_host.append(name)
        return self._total(name, table.form.shape)

    def finish(self) -> dict[str, Any]:
        for name, by_row in self._by_row.items():
            rows, total = _on_host(by_row).astype(np.float64), _on_host(self._totals[name])
            if name == "sinks":
                rows = self._by_sequence(rows[..., 0])
            _sum_into(total, rows)
            if self._problem.q.device != "cpu":
                tensor = self._totals[name].owner
                tensor.copy_(tensor.new_tensor(total))
        found = {name: self._framework.finish(it, self._like) for name, it in self._totals.items()}
        return found | {name: found[name].cpu() for name in self._for_the_host}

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
    if array.form.device == "cpu":
        return array.to_numpy()
    return array.owner.cpu().numpy().reshape(array.form.shape)


def _sum_into(total: Any, terms: Any) -> None:
    """Sums over the axes along which `total` is broadcast. It may be longer along the others."""
    padded = total[(None,) * (terms.ndim - total.ndim)]
    sums = terms.sum(axis=tuple(np.flatnonzero(np.equal(padded.shape, 1))), keepdims=True)
    padded[tuple(map(slice, sums.shape))] = sums
