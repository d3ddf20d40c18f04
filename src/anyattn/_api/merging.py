"""Joins attention over disjoint sets of keys."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyattn._call import host_arrays
from anyattn._core.checks import shown
from anyattn._core.errors import InputError
from anyattn._frameworks.torch import uncompiled

_Read = Callable[[str, Any], Any]


def merge(outs: Any, lses: Any, *, layout: str | None = None) -> tuple[Any, Any]:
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
        from anyattn._frameworks.torch import merging as in_torch

        if in_torch.is_needed(outs, lses):
            return _merge_in(sys.modules["torch"], in_torch, outs, lses, layout)
    if sys.modules.get("jax") is not None:
        from anyattn._frameworks.jax import merging as in_jax

        if in_jax.is_needed(outs, lses):
            return _merge_in(sys.modules["jax.numpy"], in_jax, outs, lses, layout)
    return _merge_on_host(outs, lses, layout)


def _merge_in(xp: Any, layer: Any, outs: Any, lses: Any, layout: str | None) -> tuple[Any, Any]:
    """In a framework's own operations, `xp`, which its gradients and compilers can follow.

    Each `where` keeps a NaN out of the gradients as well, which a weight of zero would not.
    """
    outs, lses, heads_last = _checked(outs, lses, layout, layer.floats)
    stacked = layer.cast(xp.stack(lses), layer.widest())
    present = stacked != -math.inf
    has_keys = present.any(0)
    peak = xp.where(has_keys, xp.amax(layer.constant(stacked), 0), 0)
    terms = xp.exp(xp.where(present, stacked, -math.inf) - peak[None])
    total = xp.where(has_keys, terms.sum(0), 1)
    lse = xp.where(has_keys, peak + xp.log(total), -math.inf)

    weights = layer.cast(terms / total[None], xp.promote_types(outs[0].dtype, xp.float32))
    if heads_last:
        weights, present = weights.mT, present.mT
    out = 0
    for index, part in enumerate(outs):
        rows, weight = present[index, ..., None], weights[index, ..., None]
        out = out + xp.where(rows, part, 0) * xp.where(rows, weight, 0)
    return layer.cast(out, outs[0].dtype), layer.cast(lse, lses[0].dtype)


@uncompiled
def _merge_on_host(outs: Any, lses: Any, layout: str | None) -> tuple[Any, Any]:
    out_parts, lse_parts, heads_last = _checked(outs, lses, layout, host_arrays.floats)
    first_out, first_lse = (x if host_arrays.is_array(x) else x[0] for x in (outs, lses))
    with np.errstate(all="ignore"):
        stacked = np.array(lse_parts, np.float64)
        weights, lse = _softmax_over_parts(stacked)
        present = stacked != -np.inf
        if heads_last:
            weights, present = weights.swapaxes(-1, -2), present.swapaxes(-1, -2)
        out = _weighted_sum(out_parts, weights, present)
        return (
            host_arrays.result_like(first_out, out, out_parts[0].dtype),
            host_arrays.result_like(first_lse, lse, lse_parts[0].dtype),
        )


def _softmax_over_parts(lses: NDArray[np.float64]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each part's share of the denominator, and the log of that denominator."""
    peak = lses.max(axis=0)
    terms = np.exp(lses - np.where(peak == -np.inf, 0, peak))
    total = terms.sum(axis=0)
    return terms / total, peak + np.log(total)


def _weighted_sum(
    parts: Sequence[NDArray[Any]], weights: NDArray[Any], present: NDArray[np.bool_]
) -> NDArray[Any]:
    dtype = np.float64 if parts[0].dtype == np.float64 else np.float32
    total, term = np.zeros(parts[0].shape, dtype), np.empty(parts[0].shape, dtype)
    for part, weight, rows in zip(parts, weights.astype(dtype), present, strict=True):
        np.multiply(part, weight[..., None], out=term)
        # A weight of zero would not stop a NaN.
        term[~rows] = 0
        total += term
    return total


def _checked(outs: Any, lses: Any, layout: Any, read: _Read) -> tuple[list[Any], list[Any], bool]:
    """The parts of each, and whether the outs have their heads after their queries."""
    outs, lses = _parts("outs", outs, read), _parts("lses", lses, read)
    if len(outs) != len(lses):
        raise InputError(f"outs and lses must have as many parts, got {len(outs)} and {len(lses)}")
    return outs, lses, _heads_follow_queries(tuple(outs[0].shape), tuple(lses[0].shape), layout)


def _parts(name: str, value: Any, read: _Read) -> list[Any]:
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
    shapes = {"bhsd": rows, "bshd": (*rows[:-2], *reversed(rows[-2:]))}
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
