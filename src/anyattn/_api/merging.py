"""Joins attention over disjoint sets of keys."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anyattn._api.types import AnyArray, Layout, Q
from anyattn._call import host_arrays
from anyattn._call.adapters import Namespace, adapter
from anyattn._core.checks import shown
from anyattn._core.errors import InputError
from anyattn._frameworks import numpy_arrays
from anyattn._frameworks.jax.tracing import has_tracers
from anyattn._frameworks.torch import uncompiled
from anyattn._problem.shapes import lse_shape_of


def merge(
    outs: Sequence[Q] | Q, lses: Sequence[AnyArray] | AnyArray, *, layout: Layout | None = None
) -> tuple[Q, Q]:
    """Attention over all the keys, from `return_lse=True` results over disjoint sets of them.

    A part whose lse is `-inf` adds nothing to that row, whatever its out holds. Give `sinks` to
    one part only, or they count once for each. PyTorch and JAX keep their gradients.

    Args:
        outs, lses: The parts, each as a sequence of arrays or stacked along a new first axis.
        layout: That of the outs: "bhsd", or "bshd", which `varlen_attention`'s results also have.
            None tells them apart by shape. With as many heads as queries both fit, so it must
            be given.

    Returns:
        `(out, lse)`, with the kind, dtype and shape of the first part.
    """
    if sys.modules.get("torch") is not None:
        from anyattn._frameworks.torch import tensors  # Dynamo can follow only a plain import.

        arrays = [x for it in (outs, lses) for x in (it if isinstance(it, (list, tuple)) else [it])]
        if tensors.needs_namespace(arrays):
            return _merge_in(tensors.NAMESPACE, outs, lses, layout)
    if sys.modules.get("jax") is not None and has_tracers((outs, lses)):
        return _merge_in(adapter("jax.arrays").NAMESPACE, outs, lses, layout)
    return _merge_on_host(outs, lses, layout)


class Partial(NamedTuple):
    """Attention over some of the keys. The statistics broadcast against `out`.

    They are kept apart because one log-sum-exp loses the sum when the scores are large.
    """

    out: Any
    row_max: Any
    row_sum: Any = 1.0
    """Of `exp(score - row_max)`. With 1, `row_max` is a log-sum-exp."""

    def lse(self, space: Namespace) -> Any:
        return self.row_max + space.xp.log(self.row_sum)

    def share(self, space: Namespace, lse: Any) -> Any:
        """The weight in `out` of some of its keys, which have this log-sum-exp."""
        shift = space.xp.where(self.row_max == -math.inf, 0, self.row_max)
        # Each `where` keeps a NaN out of the gradients too. A weight of zero would not.
        return space.xp.exp(space.xp.where(lse == -math.inf, -math.inf, lse) - shift) / self.row_sum


def merged(space: Namespace, parts: Sequence[Partial], dtype: Any) -> Partial:
    """Attention over all the parts' keys, with their outs summed in `dtype`."""
    xp, row_max = space.xp, space.stop_gradient(parts[0].row_max)
    for part in parts[1:]:
        row_max = xp.maximum(row_max, space.stop_gradient(part.row_max))
    terms = [Partial(None, row_max).share(space, part.row_max) * part.row_sum for part in parts]
    row_sum = xp.where(row_max == -math.inf, 1, sum(terms))
    out = 0
    for part, term in zip(parts, terms, strict=True):
        has_keys, weight = part.row_max != -math.inf, space.cast(term / row_sum, dtype)
        out = out + space.weigh_rows(space.cast(part.out, dtype), weight, has_keys)
    return Partial(out, row_max, row_sum)


def _merge_in(space: Namespace, outs: Any, lses: Any, layout: str | None) -> tuple[Any, Any]:
    outs, lses = _parts("outs", outs, space.floats), _parts("lses", lses, space.floats)
    if len(outs) != len(lses):
        raise InputError(f"outs and lses must have as many parts, got {len(outs)} and {len(lses)}")
    heads_last = _heads_follow_queries(tuple(outs[0].shape), tuple(lses[0].shape), layout)

    def turned(rows: Any) -> Any:
        return rows.swapaxes(-1, -2) if heads_last else rows

    xp = space.xp
    parts = [
        Partial(out, turned(space.cast(lse, xp.float64))[..., None])
        for out, lse in zip(outs, lses, strict=True)
    ]
    whole = merged(space, parts, xp.float64 if outs[0].dtype == xp.float64 else xp.float32)
    # Flattening makes the memory contiguous, whichever way the rows were turned.
    lse = turned(whole.lse(space)[..., 0]).flatten().reshape(lses[0].shape)
    return space.cast(whole.out, outs[0].dtype), space.cast(lse, lses[0].dtype)


@uncompiled
def _merge_on_host(outs: Any, lses: Any, layout: str | None) -> tuple[Any, Any]:
    with np.errstate(all="ignore"):
        out, lse = _merge_in(numpy_arrays.NAMESPACE, outs, lses, layout)
    first_out, first_lse = (x if host_arrays.is_array(x) else x[0] for x in (outs, lses))
    return host_arrays.result_like(first_out, out), host_arrays.result_like(first_lse, lse)


def _parts(name: str, value: Any, read: Callable[[str, Any], Any]) -> list[Any]:
    if host_arrays.is_array(value):
        stacked = read(name, value)
        parts = list(stacked) if stacked.ndim else []
    elif isinstance(value, Sequence):
        parts = [read(f"{name}[{index}]", part) for index, part in enumerate(value)]
    else:
        raise InputError(
            f"{name} must be a sequence of arrays or one stacked array, got {type(value).__name__}"
        )
    if not parts:
        raise InputError(f"{name} must have at least one part")
    for index, part in enumerate(parts):
        if (part.dtype, part.shape) != (parts[0].dtype, parts[0].shape):
            raise InputError(
                f"{name}[{index}] must be {parts[0].dtype} of shape {parts[0].shape}, as {name}[0] "
                f"is; got {part.dtype} of shape {part.shape}"
            )
    return parts


def _heads_follow_queries(out: tuple[int, ...], lse: tuple[int, ...], layout: Any) -> bool:
    if layout is not None and str(layout) not in ("bhsd", "bshd"):
        raise InputError(f'layout must be "bhsd", "bshd" or None, got {shown(layout)}')
    if not 2 <= len(out) <= 4:
        raise InputError(f"each part of outs must have 2 to 4 axes, got shape {out}")
    rows = out[:-1]
    shapes = {name: lse_shape_of(out, name) for name in ("bhsd", "bshd")}
    allowed = {name: shape for name, shape in shapes.items() if layout in (None, name)}
    if len(rows) > 1 and rows[-1] > 1 and list(allowed.values()) == [lse, lse]:
        raise InputError(
            f"outs of shape {out} have as many heads as queries, so their layout cannot be told; "
            'pass layout="bhsd", or "bshd" if the queries come first, as in packed results'
        )
    for name, shape in allowed.items():
        if lse == shape:
            return name == "bshd" and len(rows) > 1
    wanted = " or ".join(f'{shape} in layout "{name}"' for name, shape in allowed.items())
    raise InputError(f"for outs of shape {out}, each part of lses must be {wanted}; got {lse}")
