"""Gradients under `create_graph=True`, which a switch leaves to PyTorch's own operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyattn._frameworks.torch.operands import Operands
from anyattn._problem.dropout import Dropout, kept
from anyattn.integrations.torch._switch import Switch, count_miss


def gradients(
    switch: Switch, operands: Operands, names: Sequence[str], grad_out: Tensor
) -> dict[str, Any]:
    """For a call that `scaled_dot_product_attention` made. It holds all the scores."""
    count_miss(switch, "create_graph=True asks for second derivatives, which anyattn lacks")
    # q, k and v may be one tensor, whose gradient would then be counted three times.
    inputs = {name: operands[name].view_as(operands[name]) for name in names}
    out = _attention(operands | inputs)
    found = torch.autograd.grad(out, [*inputs.values()], grad_out.to(out.dtype), create_graph=True)
    return dict(zip(names, found, strict=True))


def _attention(operands: Operands) -> Tensor:
    dtype = torch.promote_types(operands["q"].dtype, torch.float32)
    heads = 2 if operands.get("layout") == "bshd" else 1
    q, k, v = (operands[name].to(dtype).transpose(1, heads) for name in "qkv")
    k, v = (each.repeat_interleave(q.shape[1] // max(k.shape[1], 1), 1) for each in (k, v))
    scores = q @ k.mT * operands.get("scale", q.shape[-1] ** -0.5)
    if (mask := operands.get("mask")) is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if operands.get("causal"):
        seen = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril(int(operands["q_offset"]))
        scores = scores.where(seen, -torch.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    if operands.get("dropout_p") and weights.numel():
        dropout = Dropout(operands["dropout_p"], int(operands["seed"]))
        i, j = np.ogrid[: q.shape[2], : k.shape[2]]
        keeps = np.stack([kept(dropout, b, h, i, j) for b, h in np.ndindex(*q.shape[:2])])
        weights = weights * torch.from_numpy(keeps).to(q.device).view_as(weights) * dropout.gain
    out: Tensor = weights @ v
    return out.transpose(1, heads)
