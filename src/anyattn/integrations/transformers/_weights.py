"""The attention weights, for `output_attentions`. The kernels never hold them."""

from __future__ import annotations

import math

import torch

from anyattn.integrations.transformers._private import collected_outputs
from anyattn.integrations.transformers._visibility import Visibility


def are_collected() -> bool:
    """Some models keep `output_attentions` from their layers, and take the weights by hooks."""
    return any(name.endswith("attentions") for name in collected_outputs())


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
    scores = torch.where(visibility.dense(scores.shape, scores.device), scores, -math.inf)

    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = torch.where(is_empty, 0, scores)
    shares = scores.softmax(-1)
    if sinks is not None:
        shares = shares * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks)
    return torch.where(is_empty, 0, shares).to(query.dtype)
