"""Brings the forms of a call's arrays to the axes that back ends expect."""

from __future__ import annotations

from collections.abc import Sequence

from anyattn._core.arrays import Form
from anyattn._core.errors import InputError
from anyattn._problem.options import Kind, names_of

RANKS_WITH_BATCH = {
    **dict.fromkeys(names_of(Kind.TENSOR, Kind.SCORES, Kind.SCALE, Kind.INDICES), 4),
    **dict.fromkeys(("out", "stats", "grad_out", "grad_q", "grad_k", "grad_v"), 4),
    **dict.fromkeys(("lse", "grad_lse"), 3),
    **dict.fromkeys(names_of(Kind.PER_HEAD), 2),
    **dict.fromkeys(names_of(Kind.PER_BATCH), 1),
}
"""Of the arrays of a dense call. With this rank, the first axis is the batch."""


def as_bhsd(form: Form, layout: str) -> Form:
    missing = 4 - len(form.shape)
    shape, strides = (1,) * missing + form.shape, (0,) * missing + form.strides
    if layout == "bshd" and missing < 2:
        shape = (shape[0], shape[2], shape[1], shape[3])
        strides = (strides[0], strides[2], strides[1], strides[3])
    return Form(form.dtype, shape, strides, form.device)


def lse_shape_of(q_shape: Sequence[int], layout: object) -> tuple[int, ...]:
    """Heads come before queries in either layout."""
    rows = tuple(q_shape[:-1])
    return (*rows[:-2], *reversed(rows[-2:])) if layout == "bshd" else rows


def broadcast(name: str, form: Form, axes: str, target: tuple[int, ...]) -> Form:
    missing = len(target) - len(form.shape)
    shape, strides = (1,) * missing + form.shape, (0,) * missing + form.strides
    if missing < 0 or any(n not in (1, full) for n, full in zip(shape, target, strict=True)):
        raise InputError(f"{name} must broadcast to {axes} = {target}, got shape {form.shape}")
    strides = tuple(0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True))
    return Form(form.dtype, target, strides, form.device)


def broadcast_to_scores(
    name: str, form: Form, scores: tuple[int, ...], *, cut: bool, axes: str = "(B, H, Sq, Sk)"
) -> Form:
    """With `cut`, the array may have more queries and keys than the scores."""
    if cut:
        last = form.shape[-2:]
        kept = tuple(
            n if n == 1 else min(n, most)
            for n, most in zip(last, scores[4 - len(last) :], strict=True)
        )
        form = form._replace(shape=form.shape[:-2] + kept)
    return broadcast(name, form, axes, scores)
