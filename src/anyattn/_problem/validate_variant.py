"""Checks the arrays of a variant against the tensors that they belong to."""

from __future__ import annotations

from anyattn._core.arrays import Form
from anyattn._core.dtypes import FLOATING, FLOATING_NAMES
from anyattn._core.errors import InputError
from anyattn._problem.model import Request, Variant
from anyattn._problem.shapes import as_bhsd, broadcast, broadcast_to_scores


def validate_variant(request: Request, layouts: dict[str, str], scores: tuple[int, ...]) -> Variant:
    variant = request.variant
    assert variant
    for name, form in variant._asdict().items():
        if isinstance(form, Form) and form.dtype not in FLOATING:
            raise InputError(f"{name} must be {FLOATING_NAMES}, got dtype {form.dtype}")

    def scale(tensor: str, form: Form | None) -> Form | None:
        target = (*getattr(request, tensor).shape[:-1], 1)
        axes = f"{tensor}'s shape with a last axis of 1"
        return form and as_bhsd(broadcast(f"{tensor}_scale", form, axes, target), layouts[tensor])

    def per_head(name: str, form: Form | None) -> Form | None:
        if form and form.shape[-1:] != scores[1:2]:
            raise InputError(
                f"{name} must have one number for each of q's {scores[1]} heads, "
                f"shaped (H,) or (B, H); got shape {form.shape}"
            )
        return form and broadcast(name, form, "(B, H)", scores[:2])

    cut = request.ragged is not None
    return variant._replace(
        bias=variant.bias and broadcast_to_scores("bias", variant.bias, scores, cut=cut),
        q_scale=scale("q", variant.q_scale),
        k_scale=scale("k", variant.k_scale),
        v_scale=scale("v", variant.v_scale),
        alibi_slopes=per_head("alibi_slopes", variant.alibi_slopes),
        sinks=per_head("sinks", variant.sinks),
    )
