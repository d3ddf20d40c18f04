"""The fused forward-mode pass: a training call's results, and their tangents."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from anyattn._backends import dispatch
from anyattn._backends.cpu.execution import CpuPlan
from anyattn._backends.protocol import Tangents
from anyattn._call.adapters import framework_of
from anyattn._call.parsing import borrow
from anyattn._call.preparing import prepare_call
from anyattn._core.arrays import Array
from anyattn._core.dtypes import FLOATING
from anyattn._core.errors import InputError
from anyattn._problem.options import Arguments, Kind, names_of
from anyattn._problem.shapes import as_bhsd

_TENSORS = frozenset(names_of(Kind.TENSOR))


def is_fused(names: Collection[str], backend: str | None, device: str) -> bool:
    """Whether `jvp` takes the tangents of these arguments. Any others go block by block."""
    return _TENSORS.issuperset(names) and dispatch.backend_for(backend, device).has_jvp


def jvp(
    given: Arguments, tangents: Mapping[str, Any], into: Mapping[str, Any] | None = None
) -> tuple[Any, ...]:
    """`(out, lse, stats)` as `training.forward` gives them, and the tangents of out and lse.

    The stats are None if the backward pass cannot use them.
    `into` holds the last two, zeroed, for a caller whose framework allocates them.
    """
    problem, plan, inputs, _ = prepare_call(given._replace(return_lse=True), training=True)
    assert isinstance(plan, CpuPlan)
    assert problem.lse_shape
    framework, layout = framework_of("q", given.q), str(given.layout)
    of_out, of_lse = (problem.out.dtype, problem.out_shape), (problem.sum_dtype, problem.lse_shape)
    of_stats = (problem.sum_dtype, (*problem.lse_shape, 2))
    out, lse, stats = (framework.allocate(*form) for form in (of_out, of_lse, of_stats))
    make = framework.allocate if inputs.q_lengths is None else framework.zeros
    out_tangent, lse_tangent = (
        borrow(name, into[name]) if into else make(*form)
        for name, form in (("out", of_out), ("lse", of_lse))
    )

    def borrowed(name: str) -> Array:
        array, shape = borrow(name, tangents[name]), getattr(inputs, name).form.shape
        if array.form.shape != shape or array.form.dtype not in FLOATING:
            raise InputError(
                f"the tangent of {name} must be floating and shaped {shape}, "
                f"got {array.form.dtype} {array.form.shape}"
            )
        return array._replace(form=as_bhsd(array.form, layout))

    q, k, v = (borrowed(name) if name in tangents else None for name in "qkv")
    by_row = lse_tangent.form.contiguous(problem.sum_dtype, (*problem.q.shape[:3], 1))
    results = out_tangent._replace(form=problem.out), lse_tangent._replace(form=by_row)
    kept = stats if plan.jvp(inputs, out, lse, stats, Tangents(q, k, v, *results)) else None
    arrays = (out, lse, kept, out_tangent, lse_tangent)
    return tuple(it and framework.finish(it, given.q) for it in arrays)
