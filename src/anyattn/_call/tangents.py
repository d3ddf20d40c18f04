"""The fused forward-mode pass: a training call's results, and their tangents."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, cast

from anyattn._backends import dispatch
from anyattn._backends.protocol import ForwardModePlan, Tangents
from anyattn._call import training
from anyattn._call.adapters import framework_of
from anyattn._call.parsing import borrow
from anyattn._core.arrays import Array
from anyattn._problem.options import Arguments, Kind, names_of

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
    problem, plan, inputs, _ = training.prepare(given)
    framework, layout = framework_of("q", given.q), str(given.layout)
    out, lse, stats = training.allocate_results(problem, framework)
    make = framework.allocate if inputs.q_lengths is None else framework.zeros
    out_tangent, lse_tangent = (
        borrow(name, into[name]) if into else make(form.dtype, form.shape)
        for name, form in (("out", out.form), ("lse", lse.form))
    )

    def borrowed(name: str) -> Array:
        shape = getattr(inputs, name).form.shape
        return training.checked(f"the tangent of {name}", tangents[name], shape, layout)

    q, k, v = (borrowed(name) if name in tangents else None for name in "qkv")
    by_row = lse_tangent.form.contiguous(problem.sum_dtype, (*problem.q.shape[:3], 1))
    results = out_tangent._replace(form=problem.out), lse_tangent._replace(form=by_row)
    fused = cast(ForwardModePlan, plan).jvp
    kept = stats if fused(inputs, out, lse, stats, Tangents(q, k, v, *results)) else None
    arrays = (out, lse, kept, out_tangent, lse_tangent)
    return tuple(it and framework.finish(it, given.q) for it in arrays)
