"""The attention weights, for `output_attentions`. The kernels never hold them."""

from __future__ import annotations

import math

import torch
from transformers.utils import output_capturing

from anyattn.integrations.transformers._visibility import Visibility


def are_collected() -> bool:
    """Some models keep `output_attentions` from their layers, and take the weights by hooks."""
    outputs = output_capturing._active_collector.get()  # type: ignore[no-untyped-call]
    return bool(outputs) and any(name.endswith("attentions") for name in outputs)


def weights(
    query: torch.Tensor,
    key: torch.Tensor,
    visibility: Visibility,
    scale: float | None,
    softcap: float | None,
    bias: torch.Tensor | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """`(B, H, Sq, Sk)`, before dropout. `sinks` broadcasts to `(B, H, Sq, 1)`."""
    dtype = torch.promote_types(query.dtype, torch.float32)
    key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    scores = (query.to(dtype) @ key.to(dtype).mT).to(dtype)
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    for term in (bias, visibility.mask):
        if term is not None and term.dtype != torch.bool:
            scores = scores + term
    scores = torch.where(_visible(visibility, scores), scores, -math.inf)

    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = torch.where(is_empty, 0, scores)
    shares = scores.softmax(-1)
    if sinks is not None:
        shares = shares * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks)
    return torch.where(is_empty, 0, shares).to(query.dtype)


def _visible(visibility: Visibility, scores: torch.Tensor) -> torch.Tensor:
    mask, causal, window, _, mask_mod, *_ = visibility
    b, h, rows, columns = (
        torch.arange(size, device=scores.device).view(-1, *[1] * (3 - axis))
        for axis, size in enumerate(scores.shape)
    )
    behind = rows + visibility.first_position(len(rows), len(columns)) - columns
    left, right = window or (None, None)
    visible = torch.ones_like(behind, dtype=torch.bool)
    if left is not None:
        visible = visible & (behind <= left)
    if right is not None:
        visible = visible & (behind >= -right)
    if causal:
        visible = visible & (behind >= 0)
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    return visible if mask_mod is None else visible & mask_mod(b, h, rows, columns)
